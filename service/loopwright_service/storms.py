"""Turning a storm of misses on distinct sizes into a few jobs for ranges."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Final

from loopwright_compiler.language.tree import Operator
from loopwright_compiler.problem import MOST_RANGES
from loopwright_runtime.errors import OperatorError
from loopwright_runtime.sizes import SizeRange
from loopwright_service import limits, reading, sources
from loopwright_service.problems import Refusal
from loopwright_store import EarlierMiss, JobRequest, Key
from loopwright_store.key import bounds

PRIORITY: Final = -100

_STORM: Final = 3
"""This many earlier misses make a storm in one size, and a size must have had this many values to be given a range."""

_STORM_IN_CONSTANTS: Final = 16
"""A model has a few shapes of weights, and each is better off with kernels that pack them for its exact sizes."""

_ROOM_ABOVE: Final = 4
_ROOM_BELOW: Final = 8
_HALVINGS: Final = 8

# Room in several sizes multiplies, and each trial runs at the top. So unless that is cheap, it is held to this many
# times the cost of the miss.
_MOST_GROWTH: Final = 16
_CHEAP_BYTES: Final = 256 << 20
_CHEAP_OPERATIONS: Final = 10**10


def widen(request: JobRequest, earlier: Sequence[EarlierMiss]) -> JobRequest:
    """The job for a miss: the request itself, unless the earlier misses show that some of its sizes keep changing."""
    if request.inputs is not None:  # Samples fit one shape.
        return request
    key = request.key
    names, storm = _storm(
        key, list({miss.key.problem: miss for miss in earlier}.values()), sources.parse(request.source)
    )
    with reading.limited():
        box = _largest_admissible(request, {name: _roomy(key, name, storm) for name in names}) if names else None
    if box is None:
        return request
    # The sizes seen so far are no weights: they are the first few, and often just the smallest.
    return replace(request, key=_with_ranges(key, box), priority=min(request.priority, PRIORITY))


def _storm(key: Key, earlier: list[EarlierMiss], operator: Operator) -> tuple[list[str], list[EarlierMiss]]:
    """The fewest sizes whose changes explain enough of the earlier misses, and those misses."""
    of_constants = sources.sizes_in(operator, key.constant)
    changes = [frozenset(name for name in key.sizes if miss.key.sizes[name] != key.sizes[name]) for miss in earlier]
    everything = frozenset[str]().union(*changes)
    choices = {*changes, everything, everything - of_constants}
    for free in sorted(choices, key=lambda names: (len(names & of_constants), len(names), sorted(names))):
        storm = [miss for miss, changed in zip(earlier, changes, strict=True) if changed <= free]
        widened = {name for miss in storm for name in miss.widened}
        values = {name: {key.sizes[name], *(miss.key.sizes[name] for miss in storm)} for name in sorted(free)}
        names = [name for name in values if name in widened or len(values[name]) >= _STORM]
        if not names or len({*names, *key.ranged}) > MOST_RANGES:
            continue
        if of_constants.intersection(names) - widened:
            shapes = {tuple(miss.key.sizes[name] for name in sorted(of_constants)) for miss in storm}
            is_storm = len(shapes) >= _STORM_IN_CONSTANTS
        else:
            # Each further range makes the kernel slower to tune and to run, so it takes more evidence.
            evidence = sum(_STORM if miss.widened else 1 for miss in storm)
            is_storm = evidence >= _STORM + 2 * (len(names) - 1)
        if is_storm:
            return names, storm
    return [], []


def _roomy(key: Key, name: str, storm: Sequence[EarlierMiss]) -> SizeRange:
    """All values so far, with a multiple of them to spare, so that rising sizes make ranges that grow geometrically."""
    ends = [end for miss in storm if name in miss.widened for end in bounds(miss.key.sizes[name])]
    asked = [key, *(miss.key for miss in storm if name not in miss.widened)]
    for value in (end for each in asked for end in bounds(each.sizes[name])):
        if not min(ends, default=value + 1) <= value <= max(ends, default=-1):
            # Powers of two, which tiles divide and which other storms will choose too.
            below = 1 << max((value // _ROOM_BELOW).bit_length() - 1, 0)
            ends += [min(value, below), 1 << max(value * _ROOM_ABOVE - 1, 1).bit_length()]
    return SizeRange(min(ends), min(max(ends), (1 << 63) - 1))


def _largest_admissible(request: JobRequest, box: Mapping[str, SizeRange]) -> dict[str, SizeRange] | None:
    """The box, with its upper ends brought down toward the miss until the job is within the limits.

    If that takes too long, what has been found so far will do.
    """

    def shrunk(share: float) -> dict[str, SizeRange]:
        tops = {name: max(bounds(request.key.sizes[name])[1], 1) for name in box}
        highs = {name: int(top * (box[name].max / top) ** share) for name, top in tops.items()}
        return {name: SizeRange(box[name].min, min(max(highs[name], tops[name]), box[name].max)) for name in box}

    if _is_admissible(request, box):
        return dict(box)
    if not _is_admissible(request, shrunk(0)):
        return None
    good, bad = 0.0, 1.0
    for _ in range(_HALVINGS):
        middle = (good + bad) / 2
        good, bad = (middle, bad) if _is_admissible(request, shrunk(middle)) else (good, middle)
    return shrunk(good)


def _is_admissible(request: JobRequest, box: Mapping[str, SizeRange]) -> bool:
    try:
        missed = sources.specialized(request.source, request.key)
        widened = sources.specialized(request.source, _with_ranges(request.key, box))
        limits.check_job(widened)
        most_bytes = max(_CHEAP_BYTES, _MOST_GROWTH * missed.bytes_moved)
        most_operations = max(_CHEAP_OPERATIONS, _MOST_GROWTH * missed.operations)
        return widened.bytes_moved <= most_bytes and widened.operations <= most_operations
    except (OperatorError, Refusal):
        return False


def _with_ranges(key: Key, box: Mapping[str, SizeRange]) -> Key:
    return replace(key, sizes={**key.sizes, **{name: (span.min, span.max) for name, span in box.items()}})
