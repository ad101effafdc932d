"""What identifies a kernel."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Final

DEFAULT_NUMERICS: Final = "default"


def digest(*parts: object) -> str:
    """A hash of JSON values. Digests are stored, so this encoding may never change."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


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
    sizes: Mapping[str, int] = field(hash=False)
    isa: str
    threads: int | None
    constant: tuple[str, ...] = ()
    numerics: str = DEFAULT_NUMERICS
    chip: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "sizes", dict(self.sizes))
        object.__setattr__(self, "constant", tuple(sorted(set(self.constant))))

    @property
    def is_settled(self) -> bool:
        return ":" in self.isa and self.threads is not None

    @property
    def problem(self) -> str:
        """A digest of all but the hardware."""
        return digest(self.operator, self.sizes, self.constant, self.numerics)

    def fits(self, hardware: Hardware) -> bool:
        """Whether a worker on this hardware can tune it."""
        return self.isa in (hardware.isa, hardware.family) and (self.threads or 0) <= hardware.threads

    def settled_by(self, hardware: Hardware) -> "Key":
        return replace(self, isa=hardware.isa, threads=self.threads or hardware.threads, chip=hardware.chip)
