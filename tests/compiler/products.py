"""Matrix products, and schedules for the tensor cores with any tiles and layouts."""

import re

import ml_dtypes
import numpy as np

from tests.compiler.support import whole_numbers

MMA = "mma_m16n8k16"
ORDERS = [("ik", "kj"), ("ik", "jk"), ("ki", "kj"), ("ki", "jk")]
"""The axes of the two factors. Each may have its terms side by side, or not."""

_SIZES = {"i": "M", "j": "N", "k": "K"}
_TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}


class Matmul:
    """A block takes `tile`, whose rows `teams` share. `storage` are the steps that both shared operands get."""

    def __init__(self, instruction, tile, order=ORDERS[0], dtype="f16", teams=2, result="f32", storage=("swizzle()",)):
        self.order, self.dtype = order, dtype
        self.instruction, self.tile, self.teams = instruction, dict(zip("ijk", tile, strict=True)), teams
        a, b = [", ".join(axes) for axes in order]
        shapes = [", ".join([_SIZES[axis] for axis in axes]) for axes in order]
        self.source = f"""
def product(A: {dtype}[{shapes[0]}], B: {dtype}[{shapes[1]}]) -> {result}[M, N]:
    C[i, j] = sum(A[{a}] * B[{b}] for k in range(K))
    return C
"""
        cached = f"AS = C.cache_operand(A, {a})\nBS = C.cache_operand(B, {b})\n"
        fills = [self._fill(name, *axes, storage) for name, axes in zip(("AS", "BS"), order, strict=True)]
        self.schedule = cached + self.loops + "".join(fills)

    @property
    def loops(self):
        """Alone, they read both factors from global memory."""
        rows, columns, _ = map(int, re.findall(r"\d+", self.instruction))
        return f"""
io, i1 = C.split(i, {self.tile["i"]})
iw, i2 = C.split(i1, {self.tile["i"] // self.teams})
im, ii = C.split(i2, {rows})
jo, j1 = C.split(j, {self.tile["j"]})
jm, ji = C.split(j1, {columns})
ko, k1 = C.split(k, {self.tile["k"]})
km, ki = C.split(k1, 16)
C.reorder(io, jo, iw, ko, km, im, jm, ii, ji, ki)
block = C.fuse(io, jo)
C.bind(block, "blockIdx.x")
C.bind(iw, "threadIdx.y")
C.unroll(km)
C.unroll(im)
C.unroll(jm)
C.tensorize(ii, "{self.instruction}")
"""

    def _fill(self, name, down, across, storage):
        steps = [f"{name}.compute_at(C, ko)", f"e = {name}.fuse({down}, {across})"]
        if self.instruction != MMA and self.tile[across] > 64:
            panels = [f"panel, inner = {name}.split({across}, 64)", f"{name}.layout(panel, {down}, inner)"]
            steps[1:] = [*panels, f"rows = {name}.fuse({down}, panel)", f"e = {name}.fuse(rows, inner)"]
        steps += [f"{name}.{step.format(axes=f'{down}, {across}')}" for step in ("cooperate(e, vector=8)", *storage)]
        return "\n".join([*steps, ""])

    def case(self, **sizes):
        """The arguments, and their exact product."""
        a, b = [
            whole_numbers([sizes[_SIZES[axis]] for axis in axes], _TYPES[self.dtype], -4, 5, seed)
            for seed, axes in enumerate(self.order)
        ]
        return (a, b), np.einsum(f"{self.order[0]},{self.order[1]}->ij", a.astype(np.float32), b.astype(np.float32))


PIPELINED = ("swizzle()", "pipeline(3)")
RAGGED = {"M": 72, "N": 40, "K": 136}

CASES = {
    **{
        f"mma {a} {b}": Matmul(MMA, (64, 24, 32), (a, b), dtype, storage=PIPELINED)
        for (a, b), dtype in zip(ORDERS, ["f16", "bf16", "bf16", "f16"], strict=True)
    },
    **{
        f"wgmma {a} {b} in rows of {row}": Matmul(
            f"wgmma_m64n{row}k16", (64, row, row), (a, b), dtype, teams=1, storage=PIPELINED
        )
        for row, dtype in ((16, "f16"), (32, "bf16"), (64, "f16"))
        for a, b in ORDERS[row % 3 :: 2] + ORDERS[:1] * (row == 32)
    },
    "wgmma on panels": Matmul("wgmma_m64n128k16", (128, 128, 128), ("ki", "kj")),
    "wgmma on panels of terms": Matmul("wgmma_m64n16k16", (128, 32, 128), ("ik", "jk"), "bf16"),
    "wgmma within a row": Matmul("wgmma_m64n16k16", (64, 64, 16), teams=1),
    "wgmma without a swizzle": Matmul("wgmma_m64n8k16", (64, 8, 32), teams=1, storage=()),
}
