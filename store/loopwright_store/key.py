"""What identifies a kernel."""

import hashlib
import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Final, TypeAlias

DEFAULT_NUMERICS: Final = "default"

KeySize: TypeAlias = int | tuple[int, int]
"""A number, or a range with both ends included."""


def digest(*parts: object) -> str:
    """A hash of JSON values. Digests are stored, so this encoding may never change."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def bounds(size: int | Sequence[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _simplest(size: int | Sequence[int]) -> KeySize:
    low, high = bounds(size)
    return low if low == high else (low, high)


@dataclass(frozen=True, slots=True)
class Hardware:
    """What a worker tunes on: an instruction set such as `cpu:x86-64-v3`, a chip model, and its most threads."""

    isa: str
    chip: str
    threads: int

    @property
    def family(self) -> str:
        return self.isa.partition(":")[0]


@dataclass(frozen=True, slots=True)
class Key:
    """One key serves jobs, trials and winners. The chip is only a preference, and takes no part in equality.

    A key is *open* while `isa` is just a family (`cpu`) or `threads` is None. The first worker that fits settles it.
    """

    operator: str
    sizes: Mapping[str, KeySize] = field(hash=False)
    isa: str
    threads: int | None
    constant: tuple[str, ...] = ()
    numerics: str = DEFAULT_NUMERICS
    chip: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "sizes", {name: _simplest(size) for name, size in self.sizes.items()})
        object.__setattr__(self, "constant", tuple(sorted(set(self.constant))))

    @property
    def is_settled(self) -> bool:
        return ":" in self.isa and self.threads is not None

    @property
    def problem(self) -> str:
        """A digest of all but the hardware."""
        return digest(self.operator, self.sizes, self.constant, self.numerics)

    @property
    def kin(self) -> str:
        """A digest of all but the sizes and the hardware."""
        return digest(self.operator, self.constant, self.numerics)

    @property
    def ranged(self) -> tuple[str, ...]:
        """The names of the sizes that are ranges."""
        return tuple(sorted(name for name, size in self.sizes.items() if not isinstance(size, int)))

    @property
    def breadth(self) -> int:
        """How many combinations of sizes it serves."""
        return math.prod(high - low + 1 for low, high in map(bounds, self.sizes.values()))

    def outline(self, ranged: Collection[str]) -> str:
        """As `problem`, with these sizes left blank. A key that ranges over them covers this one only if they agree."""
        sizes = {name: None if name in ranged else size for name, size in self.sizes.items()}
        return digest(self.operator, sizes, self.constant, self.numerics)

    def covers(self, other: "Key") -> bool:
        """Whether it serves every size that another key of its kin does."""
        pairs = ((bounds(size), bounds(other.sizes[name])) for name, size in self.sizes.items())
        return all(ours[0] <= theirs[0] and theirs[1] <= ours[1] for ours, theirs in pairs)

    def could_become(self, other: "Key") -> bool:
        """Whether the other's hardware is this one's, or what some worker would settle it to."""
        return self.isa in (other.isa, other.isa.partition(":")[0]) and self.threads in (None, other.threads)

    def fits(self, hardware: Hardware) -> bool:
        """Whether a worker on this hardware can tune it."""
        return self.isa in (hardware.isa, hardware.family) and (self.threads or 0) <= hardware.threads

    def settled_by(self, hardware: Hardware) -> "Key":
        return replace(self, isa=hardware.isa, threads=self.threads or hardware.threads, chip=hardware.chip)
