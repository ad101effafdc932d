"""Lowered programs for the tensor cores, with one statement at a time removed or altered. All inputs are ones."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import count, takewhile

import numpy as np
import pytest

from loopwright_compiler.ir.bulk import AwaitPhase, Release
from loopwright_compiler.ir.expr import Load
from loopwright_compiler.ir.matrix import (
    CommitProducts,
    Descriptor,
    FenceRegisters,
    FenceShared,
    LoadMatrices,
    Product,
    WaitForProducts,
)
from loopwright_compiler.ir.stmt import NOTHING, Commit, Wait, children, map_children, statements
from loopwright_compiler.reference import find_mismatch, size_value
from loopwright_compiler.simulator import SimulationError
from tests.compiler.lower.tiles import Lowered, found
from tests.compiler.products import MMA, Matmul
from tests.fuzz.contractions import attention_schedule, attention_source

WGMMA = "wgmma_m64n32k16"


def matmul(instruction, pipeline="pipeline(3)"):
    made = Matmul(instruction, (64, 32, 32), teams=1 if instruction == WGMMA else 2, storage=("swizzle()", pipeline))
    steps = [step for step in made.schedule.splitlines() if "fill" not in pipeline or not re.search(r"\be\b", step)]
    return made.source, "\n".join(steps), {"M": 56, "N": 24, "K": 168}


def attention(rows, **fill):
    return attention_source(), attention_schedule(rows, 16, 16, **fill), {"T": 1, "M": rows - 3, "L": 72, "D": 16}


PROGRAMS = {
    "mma matmul": matmul(MMA),
    "mma matmul with a producer": matmul(MMA, 'pipeline(3, fill="producer")'),
    "wgmma matmul": matmul(WGMMA),
    "wgmma matmul with a producer": matmul(WGMMA, 'pipeline(3, fill="producer")'),
    "mma attention": attention(16),
    "wgmma attention": attention(64),
    "wgmma attention with bulk copies": attention(64, fill="bulk"),
}
SAFEGUARDS = Wait | Commit | FenceRegisters | FenceShared | CommitProducts | WaitForProducts | AwaitPhase | Release


@cache
def lowered(name):
    source, schedule, sizes = PROGRAMS[name]
    kernel = Lowered(source, schedule, sizes)
    operator = kernel.problem.operator
    ones = {one.name: np.ones([size_value(n, sizes) for n in one.shape], np.float16) for one in operator.inputs}
    assert find_mismatch(operator, sizes, ones, kernel(*ones.values())) is None
    return kernel, list(ones.values())


def replaced(root, kind, number, new):
    numbers = count()

    def visit(statement):
        if children(statement):
            return map_children(statement, visit)
        return new if isinstance(statement, kind) and next(numbers) == number else statement

    return visit(root)


def survivors(name, kind, changes, is_chosen):
    """The changes that the simulator lets pass. `changes` gives those of one statement, each with a label."""
    kernel, arguments = lowered(name)
    chosen = [(number, part) for number, part in enumerate(found(kernel.body, kind)) if is_chosen(number, part)]
    assert chosen
    missed = []
    for number, part in chosen:
        for label, new in changes(part):
            with suppress(SimulationError):
                kernel(*arguments, body=replaced(kernel.body, kind, number, new))
                missed.append(f"{type(part).__name__} {number}: {label}")
    return missed


def weakened(part):
    yield "removed", NOTHING
    if isinstance(part, Wait | WaitForProducts):
        yield "leaves one more", replace(part, pending=part.pending + 1)
    if isinstance(part, AwaitPhase):
        yield "the other parity", replace(part, parity=1 - part.parity)


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_wait_and_fence_is_missed(name):
    kernel, _ = lowered(name)
    parts, steady = list(statements(kernel.body)), kernel.loop("ko")
    first = sum(isinstance(part, SAFEGUARDS) for part in takewhile(lambda part: part is not steady, parts))

    def is_needed(number, part):
        """Outside the main loop, a later fence covers an earlier one, and nobody awaits the last releases."""
        return not isinstance(part, FenceShared | Release) or 0 <= number - first < len(found(steady, SAFEGUARDS))

    assert survivors(name, SAFEGUARDS, weakened, is_needed) == []


def moved(load, axis):
    """To the next 16 bytes, or the next row."""
    indices = list(load.children)
    indices[axis] ^= 8 if axis == -1 else 1
    return Load(load.buffer, tuple(indices))


def other_feeds(feed, lines):
    if not isinstance(feed, Descriptor):
        yield "neighbours swapped", (feed[1], feed[0], *feed[2:])
        yield "registers swapped", (*feed[:-4], *feed[-2:], *feed[-4:-2])
        return
    yield "start", replace(feed, start=moved(feed.start, -1))
    yield "stride", replace(feed, stride_bytes=feed.stride_bytes + 16)
    yield "swizzle", replace(feed, swizzle_bytes=feed.swizzle_bytes // 2 & ~16)
    yield "transposition", replace(feed, is_transposed=not feed.is_transposed)
    # The hardware ignores this step unless the operand is wider than its swizzle.
    if feed.swizzle_bytes < 2 * (lines if feed.is_transposed else 16):
        yield "leading step", replace(feed, leading_bytes=feed.leading_bytes + 16)


def misindexed(part):
    if isinstance(part, LoadMatrices):
        changes = {
            "column": replace(part, row=moved(part.row, -1)),
            "row": replace(part, row=moved(part.row, -2)),
            "targets": replace(part, targets=part.targets[::-1]),
            "transposition": replace(part, is_transposed=not part.is_transposed),
        }
    else:
        changes = {
            f"{role}: {label}": replace(part, feeds=replace(part.feeds, **{role: feed}))
            for role, lines in (("total", 0), ("left", part.instruction.rows), ("right", part.instruction.columns))
            for label, feed in other_feeds(getattr(part.feeds, role), lines)
        }
    return changes.items()


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_kind_of_fragment_index_is_checked(name, thorough):
    for kind in (Product, LoadMatrices) if name.startswith("mma") else (Product,):
        ends = (0, len(found(lowered(name)[0].body, kind)) - 1)
        assert survivors(name, kind, misindexed, lambda number, _, ends=ends: thorough or number in ends) == []
