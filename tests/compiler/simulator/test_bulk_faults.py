"""Each change to a right program's bulk copies, or to the waits for them, is caught."""

from dataclasses import replace

import pytest

from loopwright_compiler.ir.bulk import AwaitPhase, BulkLoad, InitializeBarriers, Release
from loopwright_compiler.ir.expr import Const, Load
from loopwright_compiler.ir.matrix import FenceShared, WaitForProducts
from loopwright_compiler.ir.stmt import NOTHING, THREAD_INDICES, Barrier, Block, For, If, Produce, block
from loopwright_compiler.simulator.errors import SimulationError
from tests.compiler.lower.bulk_schedules import HALVES, both_filled, on_tensor_cores
from tests.compiler.lower.tiles import PRODUCT, found
from tests.compiler.simulator.support import run_doctored

SIZES = {"M": 16, "N": 20, "K": 60}


def at(kind, barrier, change):
    return lambda s: change(s) if isinstance(s, kind) and s.barrier.buffer.name == barrier else s


def dropped(_):
    return NOTHING


def flipped(wait):
    return replace(wait, parity=wait.parity ^ 1)


def each_copy(change):
    return at(BulkLoad, "AS.full", lambda load: replace(load, copies=tuple(map(change, load.copies))))


def shifted(load, steps):
    return Load(load.buffer, (*load.children[:-1], load.children[-1] + steps))


def remapped(**changes):
    return each_copy(lambda copy: replace(copy, map=replace(copy.map, **changes)))


def counted(change):
    return lambda s: replace(s, arrivals=tuple(map(change, s.arrivals))) if isinstance(s, InitializeBarriers) else s


def releasing_before_reading(loop):
    if not isinstance(loop, For) or not found(loop, Release):
        return loop
    parts = loop.body.statements
    last_wait = max(n for n, part in enumerate(parts) if isinstance(part, AwaitPhase))
    rest = sorted(parts[last_wait + 1 :], key=lambda part: not isinstance(part, Release))
    return replace(loop, body=block([*parts[: last_wait + 1], *rest]))


def without_barriers_in_loops(loop):
    is_steady = isinstance(loop, For) and found(loop, Barrier)
    return replace(loop, body=block([p for p in loop.body.statements if p != Barrier()])) if is_steady else loop


def fencing_one_statement_later(part):
    if not isinstance(part, Block) or FenceShared() not in part.statements:
        return part
    parts, place = list(part.statements), part.statements.index(FenceShared())
    parts.insert(place + 1, parts.pop(place))
    return block(parts)


def unfenced(part):
    return NOTHING if part == FenceShared() else part


def producing_for(change):
    def doctor(part):
        is_producer = isinstance(part, For) and found(part, BulkLoad)
        return replace(part, stop=change(part.stop)) if is_producer else part

    return doctor


FAULTS = {
    "no wait for a full slot": ("bulk", at(AwaitPhase, "AS.full", dropped), "is read before the wait for its copy"),
    "no wait for the producer": ("producer", at(AwaitPhase, "BS.full", dropped), "is read before the wait"),
    "no wait for an empty slot": ("producer", at(AwaitPhase, "AS.empty", dropped), "more than 1 arrivals"),
    "no release": ("producer", at(Release, "BS.empty", dropped), "deadlock.*the producer waits for BS.empty"),
    "no load": ("bulk", at(BulkLoad, "AS.full", dropped), "holds the block for ever: a deadlock"),
    "the other parity": ("bulk", at(AwaitPhase, "AS.full", flipped), "wrong parity"),
    "the producer's other parity": ("producer", at(AwaitPhase, "AS.empty", flipped), "deadlock"),
    "a parity that never changes": (
        "producer",
        at(AwaitPhase, "AS.full", lambda wait: replace(wait, parity=Const(0))),
        "wrong parity",
    ),
    "too many bytes": ("bulk", at(BulkLoad, "AS.full", lambda s: replace(s, size=528)), "bring 512: a deadlock"),
    "too few bytes": ("producer", at(BulkLoad, "AS.full", lambda s: replace(s, size=496)), "may end too early"),
    "too many arrivals": ("producer", counted(lambda count: count + 1), "lacks 1 of its 2 arrivals"),
    "a release twice": ("producer", at(Release, "AS.empty", lambda s: block([s, s])), "gets more than 1 arrivals"),
    "a release by some": (
        "producer",
        at(Release, "AS.empty", lambda release: If(THREAD_INDICES[1] < 4, release)),
        "only 16 of the 32 threads",
    ),
    "a release before the reads": ("producer", releasing_before_reading, "is read before the wait for its copy"),
    "a release with no fence": ("producer", unfenced, "no fence since a thread read it"),
    "a fence after the release": ("producer", fencing_one_statement_later, "no fence since a thread read it"),
    "a refill with no fence": ("bulk", unfenced, "no fence since a thread read it"),
    "a fence after the barrier": ("bulk", fencing_one_statement_later, "a race between threads"),
    "a refill with no barrier": ("bulk", without_barriers_in_loops, "a race between threads"),
    "no barrier after the setup": ("producer", lambda s: NOTHING if s == Barrier() else s, "full.* a race between"),
    "no setup": (
        "bulk",
        lambda s: NOTHING if isinstance(s, Produce) and s.stage == "barriers" else s,
        "read before it is written",
    ),
    "a producer that stops short": ("producer", producing_for(lambda stop: stop - 1), "holds the block for ever"),
    "a producer that goes too far": ("producer", producing_for(lambda stop: stop + 1), "freed with no wait"),
    "a misaligned source": ("bulk", each_copy(lambda c: replace(c, source=shifted(c.source, 1))), "element 1 of a row"),
    "a misaligned target": ("bulk", each_copy(lambda c: replace(c, target=shifted(c.target, 4))), "not aligned to 128"),
    "a swizzle wider than the rows": ("bulk", remapped(swizzle_bytes=64), "swizzles rows of 32 bytes by 64"),
    "a map larger than its tensor": ("bulk", remapped(extents=(Const(16), Const(64))), "may read outside"),
    "a box too long": ("bulk", remapped(sides=(257, 8)), r"has a box of \[257, 8\]"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught(name):
    fill, change, words = FAULTS[name]
    with pytest.raises(SimulationError, match=words):
        run_doctored(PRODUCT, both_filled(fill), SIZES, change)()


def test_the_swizzle_is_the_hardwares_and_not_the_layouts():
    right, unswizzled = [
        run_doctored(PRODUCT, both_filled("bulk"), SIZES, change)()
        for change in (lambda s: s, remapped(swizzle_bytes=0))
    ]
    assert (right[:4] == unswizzled[:4]).all()
    assert (right[4:8] != unswizzled[4:8]).any()


@pytest.mark.parametrize("fill", ["bulk", "producer"])
def test_a_slot_is_not_refilled_while_a_product_may_read_it(fill):
    def later(wait):
        return replace(wait, pending=2) if isinstance(wait, WaitForProducts) and wait.pending else wait

    with pytest.raises(SimulationError, match="is written before the wait for a product that reads it"):
        run_doctored(HALVES, on_tensor_cores(fill, 3, 64), {"M": 8, "N": 8, "K": 256}, later)()
