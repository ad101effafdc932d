"""Cuts a shared stage's tile into the boxes that bulk copies can bring, or says why there are none."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import gcd, prod
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bulk import LONGEST_SIDE, MOST_DIMENSIONS, ROW_ALIGNMENT, BoxCopy, TensorMap
from loopwright_compiler.ir.expr import FALSE, ZERO, Buffer, Const, Expr, Load, Op, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.intrinsic import Intrinsic
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.walk import substitute, substituter
from loopwright_compiler.lower.gpu.copies import load_or_zero
from loopwright_compiler.lower.program import Machine
from loopwright_compiler.lower.storage import View
from loopwright_compiler.lower.tidy import facts_inside
from loopwright_compiler.pipeline.stage import Numbering
from loopwright_compiler.schedule.state import Plan, refusal

MOST_BOXES: Final = 32

_SWIZZLED_ROW_BYTES: Final = (32, 64, 128)
_OTHERWISE: Final = 'or fill it by "threads"'


@dataclass(frozen=True, slots=True)
class Tile(Intrinsic):
    """Stands for a fill until its source's indices are located: the `value` at each position of one copy's storage."""

    buffer: Buffer
    shape: Mapping[Var, int]
    value: Expr

    @property
    def written(self) -> tuple[Buffer, ...]:
        return (self.buffer,)

    @property
    def own_variables(self) -> Mapping[Var, int]:
        return self.shape

    def describe(self, text: Callable[[Expr], str]) -> str:
        return f"{self.buffer.name}[{', '.join(map(text, self.shape))}] = {text(self.value)}"


def _refusal(plan: Plan, cause: str, advice: str) -> Exception:
    assert plan.pipeline is not None
    return refusal(f"bulk copies cannot fill {plan.name}: {cause}; {advice}, {_OTHERWISE}", plan.pipeline.at)


def _no_copy(plan: Plan) -> Exception:
    cause = "it is more than a copy of one tensor in global memory, with or without zeros around it"
    return _refusal(plan, cause, "compute it at the root and pipeline a cache_read of that")


def tile_of(plan: Plan, view: View, numbering: Numbering, machine: Machine) -> Tile:
    stage, extents = plan.stage, view.shape[1:]
    if not machine.has_bulk_copies:
        raise _refusal(plan, f"{machine.name} has none", "build for sm_90 or later")
    if stage.reduction or len(stage.buffers) > 1 or not stage.axes:
        raise _no_copy(plan)
    for mark in plan.marks.values():
        raise _refusal(plan, "it has no loops then", f"remove the {mark.step} of line {mark.at.line}")
    lengths = [extent.value for extent in extents if isinstance(extent, Const)]
    if len(lengths) < len(extents):
        raise _refusal(plan, "its tile has no constant shape", "split the loops that read it, and compute it between")
    positions = {loop: numbering.variable(loop.label) for loop in view.layout.loops}
    point = {axis: span.first for axis, span in view.unfolding.ranges(positions, Facts()).items()}
    shape = dict(zip(positions.values(), lengths, strict=True))
    return Tile(stage.buffers[0], shape, substitute(stage.values[0], point))


class Boxes:
    """`shapes` are those of the tensors in global memory.

    A box may reach past the region that the stage needs. It then brings values or zeros that nobody reads.
    """

    def __init__(self, tile: Tile, plan: Plan, shapes: Mapping[Buffer, tuple[Expr, ...]], facts: Facts) -> None:
        self._tile, self._plan, self._facts = tile, plan, facts_inside(tile, facts)
        load, self._condition = load_or_zero(tile.value)
        if load is None or load.buffer not in shapes:
            raise _no_copy(plan)
        self._tensor, self._shape = load.buffer, shapes[load.buffer]
        self._indices = [simplify(index, self._facts) for index in load.children]
        self._element_bytes = load.dtype.bytes

    def copies(self, sizes: Sequence[Var]) -> tuple[BoxCopy, ...]:
        self._check_source()
        swizzle, dimensions = self._swizzle_bytes(), self._dimensions()
        taken = self._taken(dimensions)
        sides = [1] * len(self._shape)
        for position, length in taken.items():
            sides[dimensions[position]] = length
        tensor_map = TensorMap(self._tensor, self._extents(frozenset(sizes)), tuple(sides), swizzle)
        corners = [range(0, length, taken.get(position, 1)) for position, length in self._tile.shape.items()]
        self._check_boxes(tensor_map, prod(map(len, corners)))
        return tuple([self._copy(tuple(map(Const, corner)), tensor_map) for corner in product(*corners)])

    def _copy(self, corner: tuple[Expr, ...], tensor_map: TensorMap) -> BoxCopy:
        at_corner = substituter(dict(zip(self._tile.shape, corner, strict=True)))
        source = Load(self._tensor, tuple([simplify(at_corner(index), self._facts) for index in self._indices]))
        if not _is_multiple(source.children[-1], ROW_ALIGNMENT // self._element_bytes):
            cause = f"its rows may start at any element of {self._tensor.name}'s, not only at every 16 bytes"
            raise _refusal(self._plan, cause, "choose tiles that start there")
        return BoxCopy(Load(self._tile.buffer, corner), source, tensor_map)

    def _check_source(self) -> None:
        name, rank = self._tensor.name, len(self._shape)
        at_the_root = "copy it at the root first"
        if not 1 <= rank <= MOST_DIMENSIONS:
            cause = f"{name} has {rank} dimensions, and they take 1 to {MOST_DIMENSIONS}"
            raise _refusal(self._plan, cause, f"{at_the_root}, with a layout of fused loops")
        if any(index.from_data for index in self._indices):
            raise _refusal(self._plan, f"it reads {name} at indices that come from tensor values", at_the_root)
        row = self._shape[-1] * self._element_bytes
        if rank > 1 and simplify(build.apply("eq", row % ROW_ALIGNMENT, 0), self._facts) is FALSE:
            cause = f"the rows of {name} have {row} bytes, which is no multiple of {ROW_ALIGNMENT}"
            raise _refusal(self._plan, cause, f"{at_the_root}, with a padded layout")

    def _dimensions(self) -> dict[Var, int]:
        """The dimension that each position walks along, if it takes single steps along one and changes nothing else."""
        dimensions: dict[Var, int] = {}
        for position in self._tile.shape:
            moved = [n for n, index in enumerate(self._indices) if position in index.variables]
            if len(moved) == 1 and position not in (self._indices[moved[0]] - position).variables:
                dimensions[position] = moved[0]
        return dimensions

    def _taken(self, dimensions: Mapping[Var, int]) -> dict[Var, int]:
        """How much of each position one box covers: the innermost, while they keep the tensor's order."""
        *outer, row = self._tile.shape
        if dimensions.get(row) != len(self._shape) - 1:
            cause = f"its rows, along {row.label}, are no runs of neighbours in a row of {self._tensor.name}"
            raise _refusal(self._plan, cause, "end its layout with the loop that runs along those")
        taken: dict[Var, int] = {}
        for position in (row, *reversed(outer)):
            length, inner = self._tile.shape[position], [dimensions[other] for other in taken]
            if length == 1 and taken:
                continue
            if position not in dimensions or (inner and dimensions[position] >= inner[-1]):
                break
            # The next box must start where the hardware can put one, so sides with many factors of 2 come first.
            sides = [side for side in range(1, LONGEST_SIDE + 1) if length % side == 0]
            taken[position] = max(sides, key=lambda side: (gcd(side, 128), side))
            if taken[position] < length:
                break
        # Whatever mixes with a position that a box covers makes it no box.
        for index in self._indices:
            if any(not atom.variables.isdisjoint(taken) and atom not in taken for atom, _ in _terms(index)):
                raise _refusal(self._plan, f"it is no box of {self._tensor.name}", "give each dimension its own loop")
        return taken

    def _swizzle_bytes(self) -> int:
        row, swizzle = [*self._tile.shape.values()][-1] * self._element_bytes, self._plan.swizzle
        if row % ROW_ALIGNMENT:
            cause = f"its rows have {row} bytes, which is no multiple of {ROW_ALIGNMENT}"
            raise _refusal(self._plan, cause, "choose another tile, or pad its layout")
        if swizzle is None or row // ROW_ALIGNMENT % 2:  # An odd number of chunks stays as it is.
            return 0
        if row not in _SWIZZLED_ROW_BYTES:
            cause = f"they swizzle only rows of 32, 64 or 128 bytes, and its rows have {row}"
            raise _refusal(self._plan, cause, "split its last loop, and begin its layout with the outer part")
        if swizzle.count * row > max(_SWIZZLED_ROW_BYTES):
            raise _refusal(self._plan, f"their swizzle does not wait for {swizzle.count} rows", "use swizzle()")
        return row

    def _extents(self, sizes: frozenset[Var]) -> tuple[Expr, ...]:
        """The hardware gives 0 where an index is negative or has reached its extent, and the stage must agree."""
        extents = list(self._shape)
        for condition in build.conjuncts(self._condition):
            for part in build.conjuncts(simplify(condition, self._facts)):
                for dimension, end in self._ends(part, sizes).items():
                    extents[dimension] = build.minimum(extents[dimension], end)
        return tuple(extents)

    def _ends(self, condition: Expr, sizes: frozenset[Var]) -> dict[int, Expr]:
        """The dimension that a condition cuts short, and where. Empty if it holds throughout the tensor."""
        if build.is_op(condition, "nonneg") and not condition.from_data:
            slack = condition.children[0]
            if any(_is_natural(slack - index) for index in self._indices):
                return {}
            if any(times == -1 and _is_below(atom, slack + atom + 1, self._facts) for atom, times in _terms(slack)):
                return {}
            for dimension, index in enumerate(self._indices):
                if (end := _end(index, slack, sizes)) is not None:
                    return {dimension: end}
        cause = f"it has zeros elsewhere than past the ends of {self._tensor.name}'s dimensions"
        raise _refusal(self._plan, cause, "compute it at the root and pipeline a cache_read of that")

    def _check_boxes(self, tensor_map: TensorMap, count: int) -> None:
        advice = f"lay it out in the order of {self._tensor.name}'s dimensions"
        if count > MOST_BOXES:
            cause = f"it would take {count} of them, and the limit is {MOST_BOXES}"
            raise _refusal(self._plan, cause, f"{advice}, with rows of at most {LONGEST_SIDE} elements")
        if tensor_map.box_bytes % tensor_map.target_alignment:
            cause = f"each would bring {tensor_map.box_bytes} bytes, no multiple of {tensor_map.target_alignment}"
            raise _refusal(self._plan, cause, f"use a larger tile, and {advice}")


def _terms(index: Expr) -> Sequence[tuple[Expr, int]]:
    return build.linear_parts(index)[0]


def _is_below(index: Expr, end: Expr, facts: Facts) -> bool:
    """Also for the outer part of a fused loop whose inner parts have open lengths."""
    match index:
        case Op("floordiv", (whole, inner)) if facts.at_most(ZERO, whole) and facts.at_most(ZERO, inner):
            return facts.at_most(whole + 1, end * inner) or _is_below(whole, end * inner, facts)
    return False


def _end(index: Expr, slack: Expr, sizes: frozenset[Var]) -> Expr | None:
    """The first index at which `slack` is negative, if only sizes decide that. `k < K // 2` comes as a bound on 2k."""
    for times in 1, *[-times for _, times in _terms(slack) if times < -1]:
        if (rest := slack + index * times).variables <= sizes:
            return rest // times + 1
    return None


def _is_natural(index: Expr) -> bool:
    return isinstance(index, Const) and index.value >= 0


def _is_multiple(index: Expr, factor: int) -> bool:
    def has(atom: Expr, lacking: int) -> bool:
        is_choice = isinstance(atom, Op) and atom.name in ("min", "max")
        return lacking == 1 or (is_choice and all(_is_multiple(operand, lacking) for operand in atom.children))

    terms, offset = build.linear_parts(index)
    return offset % factor == 0 and all(has(atom, factor // gcd(factor, times)) for atom, times in terms)
