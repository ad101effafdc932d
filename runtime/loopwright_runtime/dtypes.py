"""Element types."""

from dataclasses import dataclass
from typing import Any, Final, Literal

import numpy as np


@dataclass(frozen=True, slots=True)
class DType:
    name: str
    kind: Literal["bool", "signed", "unsigned", "float"]
    bits: int

    def __repr__(self) -> str:
        return self.name

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def lowest(self) -> int:
        """The least value of an integer type or of `bool`."""
        return -(1 << self.bits - 1) if self.kind == "signed" else 0

    @property
    def highest(self) -> int:
        """The greatest value of an integer type or of `bool`."""
        return 1 if self.kind == "bool" else self.lowest + (1 << self.bits) - 1

    @property
    def numpy(self) -> np.dtype[Any]:
        kind: Any = {"bool": "b", "signed": "i", "unsigned": "u", "float": "f"}[self.kind] + str(self.bytes)
        if self.name == "bf16":
            import ml_dtypes  # Slow to import, and most kernels never need it.

            kind = ml_dtypes.bfloat16
        dtype: np.dtype[Any] = np.dtype(kind)
        return dtype


BOOL: Final = DType("bool", "bool", 8)
I8: Final = DType("i8", "signed", 8)
U8: Final = DType("u8", "unsigned", 8)
I16: Final = DType("i16", "signed", 16)
U16: Final = DType("u16", "unsigned", 16)
I32: Final = DType("i32", "signed", 32)
U32: Final = DType("u32", "unsigned", 32)
I64: Final = DType("i64", "signed", 64)
F16: Final = DType("f16", "float", 16)
BF16: Final = DType("bf16", "float", 16)
F32: Final = DType("f32", "float", 32)
F64: Final = DType("f64", "float", 64)

DTYPES: Final = {dtype.name: dtype for dtype in (BOOL, I8, U8, I16, U16, I32, U32, I64, F16, BF16, F32, F64)}
