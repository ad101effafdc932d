"""What identifies a kernel."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self, TypeAlias

from loopwright_runtime.manifest import Manifest
from loopwright_runtime.signing import key_of
from loopwright_runtime.sizes import ends, read_size

Span: TypeAlias = int | tuple[int, int]
"""A size, or the lowest and highest of a range."""


@dataclass(frozen=True, slots=True)
class Key:
    """Symbolic sizes are absent. The service knows only keys that have none."""

    operator: str
    sizes: tuple[tuple[str, tuple[int, int]], ...]
    """The ends of each, in the order of their names."""
    target: str
    threads: int
    constant: tuple[str, ...]
    numerics: str

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Raises ValueError. Other members are ignored."""
        match fields:
            case {
                "operator": str(operator),
                "sizes": {**sizes},
                "target": str(target),
                "threads": int(threads),
                "constant": [*constant],
                "numerics": str(numerics),
            } if all(isinstance(name, str) for name in constant):
                return cls(operator, _ends(sizes), target, threads, tuple(sorted(set(constant))), numerics)
        raise ValueError("a key has an operator, sizes, a target, threads, a list of constants, and numerics")

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        return cls.from_json(key_of(manifest))

    def to_json(self) -> dict[str, Any]:
        return {
            "operator": self.operator,
            "sizes": {name: low if low == high else {"min": low, "max": high} for name, (low, high) in self.sizes},
            "target": self.target,
            "threads": self.threads,
            "constant": list(self.constant),
            "numerics": self.numerics,
        }

    @property
    def spans(self) -> dict[str, Span]:
        return {name: low if low == high else (low, high) for name, (low, high) in self.sizes}

    @property
    def shapes(self) -> int:
        """How many combinations of sizes it stands for."""
        return prod(high - low + 1 for _, (low, high) in self.sizes)

    def at(self, sizes: Mapping[str, Any]) -> Self:
        return replace(self, sizes=_ends(sizes))

    def covers(self, other: "Key") -> bool:
        """Whether a kernel for this key serves every call that one for the other does."""
        theirs = dict(other.sizes)
        return replace(self, sizes=other.sizes) == other and all(
            name in theirs and low <= theirs[name][0] and theirs[name][1] <= high for name, (low, high) in self.sizes
        )

    def __str__(self) -> str:
        sizes = " ".join(f"{name}={low}" + (f"..{high}" if high > low else "") for name, (low, high) in self.sizes)
        threads = "" if self.target.startswith("cuda") else f"threads {self.threads}"
        constant = f"constant {','.join(self.constant)}" if self.constant else ""
        return ", ".join(filter(None, [sizes, self.target, threads, constant, f"numerics {self.numerics}"]))


def _ends(sizes: Mapping[Any, Any]) -> tuple[tuple[str, tuple[int, int]], ...]:
    try:
        return tuple(sorted((name, ends(read_size(value))) for name, value in sizes.items()))
    except ValueError as error:
        raise ValueError(f"a size {error}") from None
