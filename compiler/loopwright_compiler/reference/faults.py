"""Bad reads and overlong loops, packed into integers so that they can travel in arrays beside the values."""

from typing import Final

import numpy as np

from loopwright_compiler.language.tree import Position
from loopwright_compiler.reference.values import Array

_DETAIL_BITS: Final = 44
_BIAS: Final = 1 << _DETAIL_BITS - 1


class Faults:
    def __init__(self) -> None:
        self._sites: dict[tuple[str, str], int] = {}

    def mark(self, bad: Array, position: Position, before: str, detail: Array, after: str) -> Array:
        """Codes that are 0 where all is well. The message is `before`, a number from `detail`, and `after`."""
        site = (f"line {position.line}, column {position.column}: {before}", after)
        number = self._sites.setdefault(site, len(self._sites) + 1)
        return np.where(bad, (number << _DETAIL_BITS) + _BIAS + np.clip(detail, -_BIAS, _BIAS - 1), 0)

    def raise_first(self, codes: Array | None) -> None:
        if codes is not None and codes.any():
            number, detail = divmod(int(np.ravel(codes)[np.flatnonzero(codes)[0]]), 1 << _DETAIL_BITS)
            before, after = list(self._sites)[number - 1]
            raise IndexError(f"{before} {detail - _BIAS}{after}")
