"""Each test breaks a program that lowering made, and that ran rightly before."""

from dataclasses import replace

import pytest

from loopwright_compiler.ir.expr import Const, Load
from loopwright_compiler.ir.stmt import (
    NOTHING,
    THREAD_INDICES,
    Allocate,
    AllReduce,
    Barrier,
    For,
    If,
    Lanes,
    Launch,
    Let,
    Store,
    statements,
)
from loopwright_compiler.simulator import SimulationError
from tests.compiler.simulator.support import assert_right, example, run_doctored

DOUBLE = "def f(A: f32[M, N]) -> f32[M, N]:\n    Y[i, j] = A[i, j] * 2\n    return Y"
ROW_SUMS = "def f(A: f32[M, N]) -> f32[M]:\n    Y[i] = sum(A[i, k] for k in range(N))\n    return Y"
BLUR = """
def f(A: f32[M, N + 1]) -> f32[M, N]:
    T[a, b] = A[a, b] * 2
    Y[i, j] = T[i, j] + T[i, j + 1]
    return Y
"""
SIZES = {"M": 3, "N": 10}

ON_GPU = 'jo, ji = Y.split(j, 4)\nY.bind(i, "blockIdx.x")\nY.bind(ji, "threadIdx.x")\n'
STAGED = ON_GPU + "T.compute_at(Y, jo)\nT.cooperate(b)\n"
ACROSS = 'ko, ki = Y.split(k, 4)\nY.bind(i, "blockIdx.x")\nY.bind(ki, "threadIdx.x")'


def assert_caught(message, source, schedule, kind, change, sizes=SIZES):
    run = run_doctored(source, schedule, sizes, lambda s: change(s) if isinstance(s, kind) else s)
    with pytest.raises(SimulationError, match=message):
        run()


def writing_at(store, indices):
    return Store(tuple(replace(write, indices=indices(*write.indices)) for write in store.writes))


def test_a_missing_guard():
    assert_caught(
        r"A\[0, 10\] is read out of bounds: the shape is \[3, 10\] \(while computing Y\)",
        DOUBLE,
        ON_GPU,
        If,
        lambda guard: guard.then,
    )


@pytest.mark.parametrize(("shift", "element"), [(1, r"Y\[0, 10\]"), (-1, r"Y\[0, -1\]")])
@pytest.mark.parametrize("schedule", ["", "Y.vectorize(j)"])
def test_an_index_outside_one_dimension(schedule, shift, element):
    assert_caught(
        f"{element} is written out of bounds",
        DOUBLE,
        schedule,
        Store,
        lambda store: writing_at(store, lambda i, j: (i, j + shift)),
    )


def test_a_missing_initialisation():
    assert_caught(
        r"Y.acc\[\(\)\] is read before it is written",
        ROW_SUMS,
        "",
        Store,
        lambda store: NOTHING if isinstance(store.writes[0].value, Const) else store,
    )


@pytest.mark.parametrize("schedule", ["T.compute_at(Y, i)", 'Y.bind(j, "threadIdx.x")\nT.compute_at(Y, i)'])
def test_each_entry_to_an_allocation_is_fresh(schedule):
    def only_in_the_first_row(store):
        (write,) = store.writes
        return If(write.value.children[0].children[0] <= 0, store) if write.buffer.name == "T" else store

    assert_caught(r"T\[0, 0\] is read before it is written", BLUR, schedule, Store, only_in_the_first_row)


def test_a_result_left_unwritten():
    assert_caught(
        r"Y\[0, 9\] is part of a result, but is never written",
        DOUBLE,
        "",
        For,
        lambda loop: replace(loop, stop=loop.stop - 1),
    )


def test_a_write_to_an_input():
    def into_the_input(store):
        (write,) = store.writes
        return Store((replace(write, buffer=next(iter(write.value.buffers))),))

    assert_caught(r"A\[0, 0\] is written, but belongs to an input", DOUBLE, "", Store, into_the_input)


def test_a_parallel_reduction_loop():
    assert_caught(
        "written by k=0 and read by k=1: a race between the steps of a parallel loop",
        ROW_SUMS,
        "",
        For,
        lambda loop: replace(loop, kind="parallel") if loop.reduces else loop,
    )


def test_an_allocation_moved_out_of_a_parallel_loop():
    def hoist(loop):
        if loop.kind != "parallel":
            return loop
        return replace(loop.body, body=replace(loop, body=loop.body.body))

    assert_caught(
        r"T\[0, 0\] is written by i=0 and written by i=1", BLUR, "Y.parallel(i)\nT.compute_at(Y, i)", For, hoist
    )


def test_a_write_to_what_earlier_parallel_steps_read():
    def overwrite_first(loop):
        if loop.kind != "parallel":
            return loop
        load = next(s for s in statements(loop) if isinstance(s, Store)).writes[0]
        shared = next(iter(load.value.buffers))
        first = (Const(0), Const(0))
        read = replace(load, indices=(loop.variable, Const(0)), value=Load(shared, first))
        write = replace(read, buffer=shared, indices=first)
        return replace(loop, body=If(loop.variable < 2, Store((read,)), Store((write,))))

    assert_caught(r"T\[0, 0\] is read by several and written by i=2", BLUR, "Y.parallel(i)", For, overwrite_first)


@pytest.mark.parametrize(
    ("schedule", "indices", "actors"),
    [
        (ON_GPU, lambda i, j: (Const(0), j), "blocks"),
        (ON_GPU, lambda i, j: (i, j // 2), "threads"),
        ("Y.vectorize(j)", lambda i, j: (i, j // 2), "vector lanes"),
        ("Y.vectorize(j)", lambda i, j: (i, Const(0)), "vector lanes"),
    ],
)
def test_two_writes_of_one_element(schedule, indices, actors):
    assert_caught(
        f"Y.* is written by .* and written by .*: a race between {actors}",
        DOUBLE,
        schedule,
        Store,
        lambda store: writing_at(store, indices),
    )


def test_a_lane_that_reads_what_another_writes():
    def overlap(lanes):
        write = lanes.body.writes[0]
        if lanes.width != 4:
            return lanes
        return replace(lanes, body=Store((replace(write, value=Load(write.buffer, (lanes.variable + 1,))),)))

    assert_caught(
        "is read by .* and written by .*: a race between vector lanes",
        ROW_SUMS,
        "Y.vectorize(k, 8)",
        Lanes,
        overlap,
        {"M": 2, "N": 16},
    )


@pytest.mark.parametrize(
    ("source", "schedule", "sizes"),
    [
        (BLUR, STAGED, {"M": 3, "N": 12}),
        (example("matmul.op"), example("matmul.cuda.schedule"), {"M": 128, "N": 128, "K": 16}),
    ],
    ids=["blur", "matmul"],
)
@pytest.mark.parametrize("which", [0, 1], ids=["before-refilling", "after-filling"])
def test_a_missing_barrier(source, schedule, sizes, which):
    numbers = iter(range(100))
    assert_caught(
        "a race between threads, with no barrier in between",
        source,
        schedule,
        Barrier,
        lambda barrier: NOTHING if next(numbers) == which else barrier,
        sizes,
    )


@pytest.mark.parametrize(
    ("source", "schedule", "kind", "meeting"),
    [(BLUR, STAGED, Barrier, "a barrier"), (ROW_SUMS, ACROSS, AllReduce, "the reduction of Y.acc")],
)
def test_a_meeting_that_some_threads_miss(source, schedule, kind, meeting):
    assert_caught(
        rf"only 3 of the 4 threads of block \(0, 0, 0\) reach {meeting}",
        source,
        schedule,
        kind,
        lambda statement: If(THREAD_INDICES[0] < 3, statement),
    )


def test_a_name_outside_its_range():
    assert_caught(
        r"A is accessed while i is 2, outside its promised range\(2\)",
        DOUBLE,
        ON_GPU,
        Let,
        lambda let: replace(let, stop=Const(2)) if let.variable.label == "i" else let,
    )


def test_more_steps_than_lanes():
    assert_caught(
        "has 8 steps, but only 4 lanes", DOUBLE, "Y.vectorize(j, 8)", Lanes, lambda lanes: replace(lanes, width=4)
    )


@pytest.mark.parametrize("schedule", ["Y.vectorize(k, 8)", 'Y.bind(i, "threadIdx.x")\nY.vectorize(k, 8)'])
def test_registers_past_a_count_are_lost(schedule):
    def shorten(lanes):
        reads_input = any(
            b.name == "A" for s in statements(lanes) if isinstance(s, Store) for b in s.writes[0].value.buffers
        )
        return replace(lanes, count=Const(7)) if reads_input else lanes

    assert_caught(r"Y.acc\[7\] is read before it is written", ROW_SUMS, schedule, Lanes, shorten, {"M": 2, "N": 16})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block": (64, 32, 1)}, "2,048 threads in a block .* limit is 1,024"),
        ({"block": (4, 1, 65)}, "65 threads along threadIdx.z"),
        ({"grid": (2**31, 1, 1)}, "blocks along blockIdx.x"),
        ({"grid": (0, 1, 1)}, "is empty"),
    ],
)
def test_a_launch_past_the_limits(change, message):
    shapes = {name: tuple(map(Const, shape)) for name, shape in change.items()}
    assert_caught(message, DOUBLE, ON_GPU, Launch, lambda launch: replace(launch, **shapes))


@pytest.mark.parametrize(
    ("schedule", "message"),
    [(STAGED, "shared memory in a block, for T"), (ON_GPU + "T.compute_at(Y, ji)", "local memory in a thread")],
)
def test_memory_past_the_limits(schedule, message):
    assert_caught(
        f"640,000 bytes of {message}",
        BLUR,
        schedule,
        Allocate,
        lambda allocate: replace(allocate, shape=(Const(400), Const(400))),
    )


def test_a_grid_may_be_tall():
    assert_right(DOUBLE, 'Y.bind(i, "blockIdx.y")', {"M": 70_000, "N": 1})
