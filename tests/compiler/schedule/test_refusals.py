"""A step that cannot take effect is refused with its line, the cause and what would work."""

import pytest

from loopwright_runtime.errors import ScheduleError
from tests.compiler.support import nest, simulated

SOURCE = """def layer(X: f32[M, K], W: f32[K, N], Lengths: i32[M], scale: f32) -> (f32[M, N], f32[M]):
    Scaled[k, n] = W[k, n] * scale
    Dot[m, n] = sum(X[m, k] * Scaled[k, n] for k in range(K))
    Plus[m, n], Minus[m, n] = Dot[m, n] + 1, Dot[m, n] - 1
    Out[row, column] = Plus[row, column] * Minus[row, column] + Dot[row, 0]
    Ragged[m] = sum(X[m, t] for t in range(Lengths[m]))
    return Out, Ragged
"""

# Steps are parted by semicolons. The one at fault is the last, unless it is marked with `!`.
ON_CPUS = [
    ("for i in range(3): pass", "a line of a schedule is one step", "C.split(i, 8)"),
    ("Out.split(row, 2 + 2)", "an argument is", "a whole number"),
    ("a, a = Out.split(row, 2)", "each name on the left", "different"),
    ("Out.split(row, 2)", "split is written like this", "outer, inner = Out.split(i, 8)"),
    ("Out.parallel(3)", "a loop must stand here", "parallel(i)"),
    ("Out.vectorise(row)", "there is no step vectorise", "did you mean vectorize?"),
    ("Result.parallel(row)", "there is no stage Result", "Scaled, Dot, Plus, Out, Ragged"),
    ("X.parallel(i0)", "X is an input", "X.cache_read"),
    ("Minus.parallel(m)", "Minus is computed with Plus", "call the stage by that name"),
    ("Out.parallel(q)", "Out has no loop q", "row, column"),
    ("Dot.parallel(row)", "row is a loop of Out, not of Dot", "m, n, k"),
    ("a, b = Out.split(row, 2); Out.parallel(row)", "line 2 turned row into a, b", "a, b, column"),
    ("a, b = Out.split(row, 0)", "cannot be split by 0", "from 1 to"),
    ("a, b = Out.split(row, 2, nparts=2)", "a factor or nparts", "Out.split(row, 8)"),
    ("a, column = Out.split(row, 2)", "column already names a loop", "choose another name"),
    ("Out.parallel(row); a, b = Out.split(row, 2)", "line 2 applies parallel to row", "before that step"),
    ("f = Out.fuse(column, row)", "only adjacent loops", "reorder"),
    ("f = Dot.fuse(n, k)", "cannot be fused with a reduction loop", "rfactor"),
    ("Out.reorder(row, row)", "reorder takes", "each once"),
    ("a, = Out.axes", "Out has 2 spatial loops", "name each once"),
    ("Dot.parallel(k)", "threads would race", "Dot.rfactor(k)"),
    ("Out.parallel(row); Out.unroll(row)", "line 2 already applies parallel", "split the loop first"),
    ("Out.vectorize(row); Out.vectorize(column)", "one vector loop", "fuse the two"),
    ("Out.vectorize(row, 1000)", "cannot have 1000 lanes", "from 1 to"),
    ("Out.unroll(row)", "has no constant bound", "split it"),
    (
        "a, b = Out.split(row, 1000); c, d = Out.split(column, 1000); Out.unroll(b); Out.unroll(d)",
        "operations, and the limit is",
        "unroll fewer",
    ),
    ('Out.bind(row, "threadIdx.x")', "bind is for GPUs", "use parallel and vectorize"),
    ("Plus.compute_at(Out, row); Plus.pipeline(2)", "pipeline is for GPUs", "remove this step"),
    ("Plus.swizzle()", "swizzle is for GPUs", "remove this step"),
    ("Out.inline()", "Out is a result", "cache_write"),
    ("Out.layout(column, row)", "Out is a result", "cache_write"),
    ("Dot.inline(); Dot.parallel(m)", "line 2 inlined Dot", "remove that step"),
    ("Dot.parallel(m); Dot.inline()", "an inlined stage has no loops", "remove the earlier steps"),
    ("Scaled.compute_at(Dot, m); Dot.inline()", "Scaled is placed in a loop of Dot", "move it first"),
    ("Dot.compute_at(Scaled, k)", "Scaled does not use Dot", "Plus, Out"),
    ("!Dot.compute_at(Out, row); Out.parallel(row)", "its reader Plus is computed outside", "compute Plus inside"),
    ("Plus.compute_at(Out, row); Plus.store_at(Out, column)", "cannot be stored in", "a loop around it"),
    ("Plus.compute_at(Out, row); Plus.hoist_storage(Out, column)", "cannot be allocated in", "a loop around it"),
    ("Plus.compute_at(Out, row); !Plus.store_root(); Out.parallel(row)", "would all write that one", "hoist_storage"),
    ('Plus.store_in("cache")', "there is no memory 'cache'", '"local"'),
    ("Dot.layout(n)", "cover each axis of Dot once", "such as m, n"),
    ("Dot.layout(n, m, pad=-1)", "cannot be padded by -1", "from 0 to"),
    ('Dot = X.cache_read("local")', "Dot already names a stage", "choose another name"),
    ('Copy = X.cache_read("local", readers=[Out])', "Out does not read X", "Dot, Ragged"),
    ("Part = Dot.rfactor(m)", "rfactor takes a reduction loop", "are: k"),
    ("Part = Dot.rfactor(k, factor_axis=3)", "factor_axis must be", "from 0 to 2"),
    ("Dot.vectorize(k); Part = Dot.rfactor(k)", "line 2 applies vectorize", "rfactor before"),
    ("Part = Ragged.rfactor(t)", "comes from tensor values", "rfactor the inner loop"),
    ("Ragged.reorder(t, m)", "is read from a tensor", "keep those loops outside"),
    ('Copy = Lengths.cache_read("local"); Copy.compute_at(Ragged, t)', "in a loop bound", "a loop outside t"),
    ("Dot.precompute()", "reads X, which is not constant", "declare it constant"),
    ("Scaled.precompute()", "uses scale", "remove this step"),
    ('A = W.cache_read("global"); B = A.cache_read("global"); B.precompute()', "at each call", "precompute or inline"),
    ('A = W.cache_read("global"); A.precompute(); A.compute_at(Scaled, k)', "precomputed whole", "remove one"),
]

BLOCKS = 'Out.bind(row, "blockIdx.x"); '
THREADS = BLOCKS + 'a, b = Out.split(column, 32); Out.bind(b, "threadIdx.x"); '
SHARED = THREADS + "Plus.compute_at(Out, a); "
ON_GPUS = [
    ("Out.pipeline(2)", "Out is a result", "cache_write"),
    ("Plus.pipeline(0)", "cannot have 0 stages", "from 1 to 16"),
    ("Plus.pipeline(2)", "Plus is in no launch", 'store_in("shared")'),
    ("Plus.pipeline(2); Plus.inline()", "an inlined stage has no loops or storage", "remove the earlier steps"),
    (SHARED + "Plus.pipeline(2); Plus.pipeline(3)", "line 6 already applies pipeline", "remove one"),
    (THREADS + "Plus.compute_at(Out, b); Plus.pipeline(2)", "Plus is in local memory", 'store_in("shared")'),
    (THREADS + "Plus.compute_at(Out, row); Plus.pipeline(2)", "whose steps all run at once", "a serial loop"),
    (SHARED + "Plus.store_at(Out, row); Plus.pipeline(2)", "cannot be stored further out", "remove this step"),
    (SHARED + "Dot.compute_at(Out, a); Plus.pipeline(2)", "needs Dot, which is computed only", "inline Dot"),
    (SHARED + "Plus.swizzle(rows=0)", "cannot change every 0 rows", "from 1 to"),
    (SHARED + "f = Plus.fuse(m, n); Plus.layout(f); Plus.swizzle()", "stored as one row", "split its loop"),
    (THREADS + "Plus.compute_at(Out, b); Plus.swizzle()", "Plus is in local memory", 'store_in("shared")'),
    ('a, b = Out.split(row, 65); Out.bind(b, "threadIdx.z")', "65 threads along threadIdx.z", "threadIdx.x"),
    ('a, b = Out.split(row, 2); Out.bind(a, "vthread")', "has no constant bound", "split it"),
    ('Out.bind(row, "thread.x")', "there is no index 'thread.x'", "threadIdx.x"),
    ('Out.bind(row, "threadIdx.y"); Out.bind(column, "threadIdx.y")', "cannot share an index", "use another index"),
    ('Dot.bind(k, "blockIdx.x")', "cannot be bound to blockIdx.x", "rfactor"),
    ("Dot.cooperate(k)", "cooperate takes a spatial loop", "bind k to a thread index"),
    ('a, b = Out.split(row, 2048); Out.bind(b, "threadIdx.x")', "2048 threads", "split the loop"),
    ('Ragged.bind(t, "threadIdx.x")', "and the limit is 1024", "bind the inner one"),
    (BLOCKS + "Out.parallel(column)", "parallel is for CPU threads", "use bind"),
    (BLOCKS + 'Plus.store_in("shared")', "lasts only as long as one launch", "compute it at a loop"),
    (BLOCKS + "Plus.compute_at(Out, row); Plus.store_root()", "one buffer at the root", "inside the block loops"),
    (BLOCKS + 'Plus.compute_at(Out, row); Plus.store_in("global")', "needs its own copy", '"shared" or "local"'),
    (BLOCKS + 'Plus.compute_at(Out, row); Plus.bind(n, "blockIdx.y")', "only a stage at the root", "compute_root"),
    (THREADS + 'Plus.compute_at(Out, b); Plus.bind(n, "threadIdx.x")', "cannot share an index", "use another index"),
    (THREADS + 'Plus.compute_at(Out, b); Plus.bind(n, "threadIdx.y")', "cannot divide the work", 'store_in("shared")'),
    (THREADS + "Plus.compute_at(Out, b); Plus.cooperate(n)", "cooperate fills shared memory", 'store_in("shared")'),
]


@pytest.mark.parametrize(
    ("build", "steps", "cause", "remedy"),
    [(nest, *case) for case in ON_CPUS] + [(simulated, *case) for case in ON_GPUS],
)
def test_a_refusal_has_its_line_its_cause_and_what_would_work(build, steps, cause, remedy):
    lines = ["# A comment counts as a line.", *steps.split("; ")]
    at_fault = next((number for number, line in enumerate(lines, 1) if line.startswith("!")), len(lines))
    with pytest.raises(ScheduleError) as refusal:
        build(SOURCE, "\n".join(line.removeprefix("!") for line in lines), constant=["W"])
    assert refusal.value.line == at_fault
    assert cause in refusal.value.cause
    assert remedy in refusal.value.cause


def test_a_refusal_points_at_the_name_that_is_wrong():
    with pytest.raises(ScheduleError, match=r"^line 1, column 21: Out has no loop rows"):
        nest(SOURCE, "Out.reorder(column, rows)")
