"""Kernels that run from a lock file."""

from typing import Final

from loopwright._client.builder import Builder
from loopwright._client.lock import Entry, Lock, on_hardware_of
from loopwright._client.request import Request
from loopwright._client.supply import Supply
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.cuda.target import ARCHITECTURES, AnyTarget, GpuTarget
from loopwright_runtime.errors import ArtifactError
from loopwright_runtime.host import runnable_instruction_sets
from loopwright_runtime.kernel import Kernel, family_of, load

_MOST_KEYS_SHOWN: Final = 5


class Pinned:
    def __init__(self, lock: Lock, supply: Supply, builder: Builder | None, *, may_download: bool) -> None:
        self._lock = lock
        self._supply = supply
        self._builder = builder
        self._may_download = may_download

    def kernel(self, request: Request, *, any_target: bool, any_threads: bool) -> Kernel:
        """The machine that wrote the lock may have had other hardware. What the caller did not name may differ."""
        targets = _runnable_like(request.target) if any_target else [request.key.target]
        entries = self._lock.choose(request.key, targets, any_threads=any_threads)
        whole = next((entry for entry in entries if entry.key.covers(on_hardware_of(entry, request.key))), None)
        if whole:
            main, hardware = self._artifact(whole), whole.key
        elif self._builder:
            main = self._builder.built_before(request) or self._builder.build(request)
            hardware = entries[0].key if entries else request.key
        else:
            request.problem()  # A mistake in the request is the likelier cause.
            raise self._absence(request)
        kernel = load(main, request.key.spans)
        parts = [
            (self._artifact(entry), entry.key.spans)
            for entry in entries
            if (entry.key.target, entry.key.threads) == (hardware.target, hardware.threads)
            and not entry.key.covers(on_hardware_of(entry, request.key))
        ]
        if parts:
            family_of(kernel).swap(main, parts)
        return kernel

    def _artifact(self, entry: Entry) -> Artifact:
        supply, beside = self._supply, self._lock.path.parent
        if self._may_download:
            return supply.get(entry.pin, entry.key, beside)
        if artifact := supply.stored(entry.pin, entry.key, beside):
            return artifact
        raise ArtifactError(
            f"the artifact {entry.pin.artifact[:12]} of {entry.name} is neither beside the lock file nor in "
            f"{supply.cache.folder}; run: loopwright fetch --lock {self._lock.path}"
        )

    def _absence(self, request: Request) -> ArtifactError:
        keys = [f"({entry.key})" for entry in self._lock.entries if entry.key.operator == request.key.operator]
        near = f"for this operator it has {', '.join(keys[:_MOST_KEYS_SHOWN])}" if keys else "it lacks this operator"
        remedy = f"give {', '.join(request.symbolic)} a range" if request.symbolic else "add it with `loopwright lock`"
        return ArtifactError(
            f"{self._lock.path} pins no kernel for {request}: {near}; {remedy}, or pass local_builds=True to lw.Client"
        )


def _runnable_like(target: AnyTarget) -> list[str]:
    """The targets whose kernels run on this one, best first."""
    if isinstance(target, GpuTarget):
        return [name for name, other in reversed(ARCHITECTURES.items()) if other.capability <= target.isa.capability]
    return [isa.name for isa in sorted(runnable_instruction_sets(), key=lambda isa: -isa.vector_bytes)]
