"""Follows operands through registers, so that a wrong element shows even where it holds the right value.

Each element has a *mark*, a hash of its place. A value has the greatest mark of the elements that it was made from.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from loopwright_compiler.ir.numeric import Array
from loopwright_compiler.ir.stmt import Store
from loopwright_compiler.simulator.frame import Evaluator, Execute, Frame, Trail, Value


class Sample(NamedTuple):
    """Some values, with their marks, and whether each was made from something unwritten."""

    values: Array
    marks: Array
    is_missing: Array


def sample(frame: Frame, evaluate: Callable[[Frame], list[Value]], is_seen: bool) -> Sample:
    inner, is_missing = frame.speculating()
    inner.trail = trail = Trail(np.zeros(frame.size, np.uint64), is_seen)
    return Sample(frame.spread(evaluate(inner)[0]), trail.marks, is_missing)


def carrying(store: Store, run: Execute, evaluator: Evaluator) -> Execute:
    """Runs a store that fills fragments, and hands each the mark of its value."""
    values = [evaluator([write.value]) for write in store.writes]
    places = [(write.buffer, evaluator(write.indices)) for write in store.writes]

    def carry(frame: Frame) -> None:
        samples = [sample(frame, value, is_seen=False) for value in values]
        run(frame)
        for (buffer, place), carried in zip(places, samples, strict=True):
            memory = frame.memories[buffer]
            if memory.marks is not None:
                memory.marks[memory.locate(frame, place(frame), "written")] = carried.marks

    return carry
