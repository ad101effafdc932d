"""What a run measures, the figures that follow from it, and the JSON file that holds it."""

import json
import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Final, Self

from benchmarks.suite import BenchmarkError
from loopwright_runtime.files import write_atomically

FORMAT: Final = 1
EARLY_SECONDS: Final = 15


@dataclass(frozen=True)
class Tuning:
    seconds: float
    trials: int
    median_trial_seconds: float | None


@dataclass(frozen=True)
class Row:
    """One case. Times are the seconds of a call, in each round."""

    group: str
    sizes: Mapping[str, int]
    schedule: str
    ours: Mapping[str, list[float]]
    """`final` and `default`; `early`, the winner after EARLY_SECONDS; and `tvm`, which is no peer."""
    peers: Mapping[str, list[float]]
    left_out: Mapping[str, str]
    """Why each of the other peers did not race."""
    operations: int
    bytes_moved: int
    operations_per_second: float
    bytes_per_second: float
    """This and the last are the machine's limits, measured in the same race."""
    build_seconds: float
    tuning: Tuning | None

    @property
    def seconds(self) -> float:
        return statistics.median(self.ours["final"])

    @property
    def best_peer(self) -> str:
        return min(self.peers, key=lambda name: statistics.median(self.peers[name]))

    @property
    def peer_seconds(self) -> float:
        return statistics.median(self.peers[self.best_peer])

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds

    def share(self, kernel: str) -> float | None:
        """Another kernel's speed, as a share of the final one's."""
        return self.seconds / statistics.median(self.ours[kernel]) if kernel in self.ours else None

    @property
    def limit(self) -> tuple[str, float]:
        """The limit that binds, and the share of it that the final kernel reaches."""
        floors = {
            "compute": self.operations / self.operations_per_second,
            "memory": self.bytes_moved / self.bytes_per_second,
        }
        kind = max(floors, key=floors.__getitem__)
        return kind, floors[kind] / self.seconds


@dataclass(frozen=True)
class Setting:
    """What the parts of one run must share. With no budget, nothing is tuned."""

    target: str
    device: str
    threads: int
    budget: float | None
    compiled: bool
    versions: Mapping[str, str]


@dataclass
class Results:
    setting: Setting
    call_seconds: float | None = None
    rows: dict[str, Row] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode())

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            saved = json.loads(path.read_bytes())
            if saved["format"] != FORMAT:
                raise BenchmarkError(f"{path} has format {saved['format']}, and this release reads {FORMAT}")
            rows = {
                name: Row(**row | {"tuning": row["tuning"] and Tuning(**row["tuning"])})
                for name, row in saved["rows"].items()
            }
            return cls(Setting(**saved["setting"]), saved["call_seconds"], rows)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BenchmarkError(f"{path} is not a file of results ({error!r}); name another with --results") from None

    @classmethod
    def continuing(cls, path: Path | None, setting: Setting) -> Self:
        """What the file holds, if it exists and was measured in the same way."""
        if path is None or not path.exists():
            return cls(setting)
        results = cls.load(path)
        before, now = asdict(results.setting), asdict(setting)
        if changes := [f"{name} was {before[name]}, and is {now[name]}" for name in now if before[name] != now[name]]:
            raise BenchmarkError(f"{path} is of another run: {'; '.join(changes)}; name another with --results")
        return results
