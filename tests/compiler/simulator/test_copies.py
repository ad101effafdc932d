"""Each test takes one safeguard out of a pipeline that ran rightly before."""

from dataclasses import replace

import pytest

from loopwright_compiler.ir.expr import TRUE
from loopwright_compiler.ir.stmt import NOTHING, Barrier, Block, Commit, Copy, If, Store, Wait, map_children
from loopwright_compiler.simulator import SimulationError
from tests.compiler.lower.tiles import PRODUCT, STAGED, TILES, Lowered, found, staging

PIPELINED = TILES + staging("B") + "BS.pipeline(3)"


def assert_caught(message, kind, change, schedule=PIPELINED, sizes=(8, 24, 8)):
    def visit(statement):
        statement = map_children(statement, visit)
        return change(statement) if isinstance(statement, kind) else statement

    product = Lowered(PRODUCT, schedule, dict(zip("MKN", sizes, strict=True)))
    product.assert_multiplies(*sizes)
    with pytest.raises(SimulationError, match=message):
        product.assert_multiplies(*sizes, body=visit(product.body))


@pytest.mark.parametrize(
    ("kind", "change"),
    [(Wait, lambda _: NOTHING), (Commit, lambda _: NOTHING), (Wait, lambda wait: Wait(wait.pending + 1))],
)
def test_a_read_before_the_copy_has_landed(kind, change):
    assert_caught(r"BS\[0, 0, 0\] is read before the wait for its copy", kind, change)


def test_no_barrier_after_the_wait():
    assert_caught("is written by thread .* and read by .* no barrier in between", Barrier, lambda _: NOTHING)


def test_a_barrier_before_the_wait_will_not_do():
    def swap(statement):
        return Barrier() if isinstance(statement, Wait) else Wait(1)

    assert_caught("is written by thread .* and read by .* no barrier in between", Wait | Barrier, swap)


def test_a_fill_while_slow_threads_still_read_that_copy():
    def fill_first(step):
        if Wait(1) not in step.statements:
            return step
        wait, barrier, fill, commit, *work = step.statements
        return Block((fill, commit, Wait(wait.pending + 1), barrier, *work))

    assert_caught("is read by several and written by thread .* no barrier in between", Block, fill_first)


def test_a_pipeline_that_starts_again_while_slow_threads_are_in_its_last_step():
    def without_first_barrier(body):
        return Block(body.statements[1:]) if body.statements[:1] == (Barrier(),) else body

    schedule = TILES + "far, near = C.split(ko, 4)" + staging("B", "near") + "BS.pipeline(3)"
    assert_caught("is read by several and written by thread", Block, without_first_barrier, schedule, (8, 32, 8))


def test_two_copies_in_flight_to_one_place():
    assert_caught("is written before the wait for its copy", Copy, lambda copy: Block((copy, copy)))


def test_a_copy_that_nobody_waits_for():
    def past_the_end(guard):
        (copy,) = found(guard, Copy)
        source = replace(copy.source, indices=(copy.source.indices[0] % 24, copy.source.indices[1]))
        return map_children(guard.then, lambda let: replace(let, body=replace(copy, source=source)))

    assert_caught("is freed with no wait for its copy", If, past_the_end)


def test_a_copy_from_beyond_the_end():
    assert_caught(r"B\[24, 0\] is read out of bounds", If, lambda guard: guard.then)


def test_what_a_speculative_store_made_of_nothing_cannot_be_used():
    def unguarded(choice):
        stores_result = any(store.writes[0].buffer.name == "C" for store in found(choice, Store))
        return replace(choice, condition=TRUE) if stores_result else choice

    assert_caught(r"C.acc\[.*\] is read before it is written", If, unguarded, STAGED, (9, 4, 8))


def test_only_a_speculative_store_may_read_what_nobody_filled():
    def plain(store):
        return replace(store, is_speculative=False)

    assert_caught(r"AS\[[12], 0\] is read before it is written", Store, plain, STAGED, (9, 4, 8))
