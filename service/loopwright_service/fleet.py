"""What a request leaves unsaid about hardware, filled in from the workers that have registered."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from loopwright_service.problems import Refusal
from loopwright_service.requests import GPU_TARGETS
from loopwright_store import Hardware, Job, Key, Store, Winner


@dataclass(frozen=True, slots=True)
class Fleet:
    living: Mapping[Hardware, int]
    """With the most memory that a worker of each kind offers."""
    gone: tuple[Hardware, ...]
    """The one heard from last comes first."""

    @staticmethod
    def read(store: Store) -> "Fleet":
        workers = sorted(store.workers.all(), key=lambda worker: worker.heartbeat_at, reverse=True)
        living: dict[Hardware, int] = {}
        for worker in workers:
            if worker.alive:
                living[worker.hardware] = max(living.get(worker.hardware, 0), worker.memory_bytes)
        gone = dict.fromkeys(worker.hardware for worker in workers if not worker.alive)
        return Fleet(living, tuple(gone))

    @staticmethod
    def recent(store: Store) -> "Fleet":
        """As it was up to a second ago."""
        return _read_once(store, int(time.monotonic()))

    def place(self, key: Key) -> Key:
        """Settle a key by the living workers. It stays open if none is of its kind."""
        suitable = [hardware for hardware in self.living if key.isa in (hardware.isa, hardware.family)]
        if not suitable:
            return key
        isa = _only_kind("workers have registered", (hardware.isa for hardware in suitable))
        # The fewest, so that any of them can take the job.
        return replace(key, isa=isa, threads=key.threads or min(hardware.threads for hardware in suitable))

    def choose(self, key: Key, winners: Sequence[Winner]) -> Winner | None:
        """The winner to serve, of those that cover a key. With no living worker, those that are gone decide."""
        known = {hardware.isa for hardware in self.gone}
        winners = [winner for winner in winners if winner.key.isa in known] or winners
        if not winners:
            return None
        isa = _only_kind("kernels are stored for", (winner.key.isa for winner in winners))
        threads = next((hardware.threads for hardware in self.gone if hardware.isa == isa), None)

        def merit(each: Winner) -> tuple[int, ...]:
            fit = each.key.threads == threads, each.held, -each.key.breadth
            return *fit, self.is_exact(key, each), each.key.threads or 0

        return max(winners, key=merit)

    def is_exact(self, key: Key, winner: Winner) -> bool:
        """Whether the winner was tuned on the chip that the key names, or else on one of the workers'."""
        if key.chip is not None:
            return winner.key.chip == key.chip
        return any(winner.key.chip == hardware.chip for hardware in self.living or self.gone)

    def obstacle(self, job: Job) -> str | None:
        """Why a queued job cannot start, however long it waits."""
        key = job.key
        able = (hardware for hardware, memory in self.living.items() if memory >= job.memory_bytes)
        if job.state != "queued" or any(map(key.fits, able)):
            return None
        wanted = _describe(key.isa, key.threads, " or more")
        if job.memory_bytes:
            wanted += f" that can give a job {job.memory_bytes / 2**30:,.1f} GiB of memory"
        present = sorted({_describe(hardware.isa, hardware.threads) for hardware in self.living})
        return f"waiting for a worker for {wanted}; registered: {', '.join(present) or 'none'}"


@lru_cache(maxsize=1)
def _read_once(store: Store, second: int) -> Fleet:
    return Fleet.read(store)


def _describe(isa: str, threads: int | None, or_more: str = "") -> str:
    unit = "thread" if threads == 1 and not or_more else "threads"
    return isa if threads is None or isa in GPU_TARGETS else f"{isa} with {threads}{or_more} {unit}"


def _only_kind(subject: str, instruction_sets: Iterable[str]) -> str:
    kinds = sorted(set(instruction_sets))
    if len(kinds) > 1:
        detail = f"{subject} several kinds of hardware; set target to one of {', '.join(kinds)}"
        raise Refusal(422, detail, targets=kinds)
    return kinds[0]
