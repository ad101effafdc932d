"""Schedules whose shared stages are filled by bulk copies."""

from tests.compiler.lower.tiles import TILES
from tests.compiler.support import example

FILLS = ("bulk", "producer")

# 16 by 16 a block of one warp, and 8 terms a step.
WARP_TILES = TILES.replace("(i, 8)", "(i, 16)").replace("(j, 8)", "(j, 16)").replace("(k, 4)", "(k, 8)")

HALVES = """def product(A: f16[M, K], B: f16[K, N]) -> f32[M, N]:
    C[i, j] = sum(A[i, k] * B[k, j] for k in range(K))
    return C
"""


def filled(name, fill, depth=3, site="ko", host="C", more=""):
    return f"""
{name}S = {name}.cache_read("shared")
{name}S.compute_at({host}, {site})
{name}S.pipeline({depth}, fill="{fill}")
{more}
"""


def both_filled(fill, depths=(3, 3)):
    return WARP_TILES + filled("A", fill, depths[0], more="AS.swizzle()") + filled("B", fill, depths[1])


def on_tensor_cores(fill, depth=3, columns=128, instruction="wgmma"):
    """Two teams, 64 terms a step, and the right operand in panels of 64 columns."""
    rows, width = (64, columns) if instruction == "wgmma" else (16, 8)
    by_threads = "e = AS.fuse(i, k)\nAS.cooperate(e, vector=8)\ne = BS.fuse(panel, column)\nBS.cooperate(e, vector=8)"
    return f"""
AS = C.cache_operand(A, i, k)
BS = C.cache_operand(B, k, j)
io, i1 = C.split(i, {2 * rows})
iw, ii = C.split(i1, {rows})
jo, j1 = C.split(j, {columns})
jm, ji = C.split(j1, {width})
ko, k1 = C.split(k, 64)
km, ki = C.split(k1, 16)
C.reorder(io, jo, iw, ko, km, jm, ii, ji, ki)
block = C.fuse(io, jo)
C.bind(block, "blockIdx.x")
C.bind(iw, "threadIdx.y")
C.unroll(km)
C.unroll(jm)
C.tensorize(ii, "{instruction}_m{rows}n{width}k16")
AS.compute_at(C, ko)
BS.compute_at(C, ko)
panel, column = BS.split(j, 64)
BS.layout(panel, k, column)
AS.swizzle()
BS.swizzle()
AS.pipeline({depth}, fill="{fill}")
BS.pipeline({depth}, fill="{fill}")
{by_threads if fill == "threads" else ""}
"""


def attention(*, is_causal):
    return example(f"{'causal_' * is_causal}attention_f16.op")


def flash(fill, keys=32, width=32):
    """For heads of this `width`."""
    panels = "".join(
        f"panel, column = {name}.split(d, {min(width, 64)})\n{name}.layout(b, panel, {row}, column)\n{name}.swizzle()\n"
        for name, row in (("QS", "i"), ("KS", "j"), ("VS", "k"))
    )
    return f"""
O.absorb(O_0)
VS = O.cache_operand(V, b, k, d)
QS = S_0.cache_operand(Q, b, i, d)
KS = S_0.cache_operand(K, b, j, d)
S.inline()
ko, k1 = O.split(k, {keys})
O.online(Top, ko)
io, i1 = O.split(i, 128)
iw, ii = O.split(i1, 64)
km, ki = O.split(k1, 16)
O.reorder(b, io, iw, ko, km, ii, d, ki)
O.bind(b, "blockIdx.y")
O.bind(io, "blockIdx.x")
O.bind(iw, "threadIdx.y")
O.unroll(km)
O.tensorize(ii, "wgmma_m64n{width}k16")
S_0.compute_at(O, ko)
dm, di = S_0.split(d, 16)
jm, ji = S_0.split(j, {keys})
S_0.reorder(dm, jm, i, ji, di)
S_0.unroll(dm)
S_0.unroll(jm)
S_0.tensorize(i, "wgmma_m64n{keys}k16")
Top.distribute(i, k)
E.distribute(i, j)
Total.distribute(i, k)
QS.compute_at(O, io)
KS.compute_at(O, ko)
VS.compute_at(O, ko)
{panels}
e = QS.fuse(i, panel, column)
QS.cooperate(e, vector=8)
KS.pipeline(2, fill="{fill}")
VS.pipeline(2, fill="{fill}")
"""
