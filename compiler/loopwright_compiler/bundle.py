"""The variants of a kernel as one unit, with one block of prepared constants that they share where they can."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from typing import Final

from loopwright_compiler.codegen.statements import aligned_bytes
from loopwright_compiler.ir import build, stmt
from loopwright_compiler.ir.expr import ZERO, Buffer, Expr, Load, Var
from loopwright_compiler.ir.stmt import Block, For, Lanes, Let, Produce, Stmt
from loopwright_compiler.ir.walk import rewriter
from loopwright_compiler.lower.program import Program, Routine
from loopwright_compiler.pipeline.stage import Pipeline, Requirement
from loopwright_compiler.problem import Problem
from loopwright_compiler.schedule.state import Schedule
from loopwright_compiler.schedule.variants import Box
from loopwright_compiler.variants import condition_of, lower_variants
from loopwright_runtime.dtypes import DType

_FIRST_NAMELESS_ID: Final = 1 << 50


@dataclass(frozen=True, slots=True, eq=False)
class Member:
    """A variant. `prepare` fills those of its prepared tensors that no earlier one has, and checks nothing."""

    bounds: Box
    program: Program
    prepare: Routine
    offsets: Mapping[Buffer, Expr]
    """Where each of its prepared tensors starts in the block."""


@dataclass(frozen=True, slots=True, eq=False)
class Bundle:
    """`pipeline` has the shapes for all sizes, and every member's faults and requirements.

    A call runs the first member whose bounds hold. Preparing meets `prepare_requirements`, then prepares for them all.
    """

    pipeline: Pipeline
    members: Sequence[Member]
    prepare_sizes: tuple[Var, ...]
    prepare_requirements: tuple[Requirement, ...]
    prepared_bytes: Expr

    @staticmethod
    def of(program: Program) -> "Bundle":
        block = _PreparedBlock()
        member = block.add({}, program, program.prepare.has_work)
        return Bundle(program.pipeline, [member], program.prepare_sizes, program.prepare.requirements, block.size)

    @property
    def is_plain(self) -> bool:
        """Whether it is just one program, which makes all its own checks."""
        return self.members[0].program.pipeline is self.pipeline

    @property
    def requirements(self) -> tuple[Requirement, ...]:
        return self.members[0].program.run.requirements if self.is_plain else self.pipeline.requirements


def lower_bundle(problem: Problem, text: str, lower: Callable[[Schedule], Program]) -> Bundle:
    whole, variants = lower_variants(problem, text, lower)
    if variants[0].program.pipeline is whole:
        return Bundle.of(variants[0].program)
    sizes = {size for variant in variants for size in variant.program.prepare_sizes}
    if any(variant.program.prepared for variant in variants):
        sizes |= whole.sizes_of_constants  # A variant for one value no longer shows that it depends on it.
    block, members, labels = _PreparedBlock(), list[Member](), {size.label for size in sizes}
    for variant in variants:
        early = variant.program.prepare
        bounds = {name: ends for name, ends in variant.bounds.items() if name in labels}
        # Where a variant could not be called, it must not be prepared, and must not keep the others from it.
        conditions = [condition_of(bounds, whole), *[need.condition for need in early.requirements], early.has_work]
        members.append(block.add(variant.bounds, variant.program, build.all_of(conditions)))
    # Whether a proof of bounds applies depends on the other sizes too, so those are left to the conditions above.
    needs = [
        need for need in problem.pipeline.requirements if need.buffer is None and need.condition.variables <= sizes
    ]
    return Bundle(whole, members, tuple([size for size in whole.sizes if size in sizes]), tuple(needs), block.size)


class _PreparedBlock:
    """Two tensors are one if the same code fills them, under the same condition, whatever things are called."""

    def __init__(self) -> None:
        self.size: Expr = ZERO
        self._filled: dict[Hashable, list[Expr]] = {}

    def add(self, bounds: Box, program: Program, condition: Expr) -> Member:
        shapes = {tensor.buffer: tensor.shape for tensor in program.prepared}
        offsets: dict[Buffer, Expr] = {}
        own: list[Stmt] = []
        end = self.size

        def place(buffer: Buffer) -> Expr:
            nonlocal end
            start, end = end, end + aligned_bytes(buffer.dtype, shapes[buffer])
            return start

        for part in _parts(program.prepare.body, frozenset(shapes)):
            nameless = _Nameless(program.pipeline)
            code, used = nameless.of(part), [buffer for buffer in nameless.buffers if buffer in shapes]
            key = condition, code, tuple([(shapes[buffer], offsets.get(buffer)) for buffer in used])
            new = [buffer for buffer in used if buffer not in offsets]
            if key not in self._filled:
                self._filled[key] = list(map(place, new))
                own.append(part)
            offsets.update(zip(new, self._filled[key], strict=True))
        offsets |= {buffer: place(buffer) for buffer in shapes if buffer not in offsets}
        self.size += build.select(condition, end - self.size, ZERO)
        return Member(bounds, program, Routine(stmt.block(own), condition, ()), offsets)


def _parts(body: Stmt, prepared: frozenset[Buffer]) -> Iterator[Stmt]:
    """The body in pieces, none of which writes a prepared tensor that another does."""
    parts = body.statements if isinstance(body, Block) else (body,)
    written = [{b for inner in stmt.statements(part) for b in stmt.buffers_written(inner)} & prepared for part in parts]
    start = 0
    for stop in range(1, len(parts) + 1):
        before, after = set().union(*written[start:stop]), set().union(*written[stop:])
        if stop == len(parts) or (before and before.isdisjoint(after)):
            yield stmt.block(parts[start:stop])
            start = stop


@cache
def _numbered(number: int, dtype: DType) -> Buffer:
    """A buffer equals only itself."""
    return Buffer(_FIRST_NAMELESS_ID + number, "", dtype)


class _Nameless:
    """Numbers a statement's loops, and its `buffers` other than inputs, in the order in which they appear."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._inputs = {tensor.buffer: -1 - place for place, tensor in enumerate(pipeline.inputs)}
        self._loops: dict[Expr, Var] = {}
        self.buffers: dict[Buffer, int] = {}

    def of(self, value: object) -> Hashable:
        match value:
            case Expr():
                return rewriter(self._renamed)(value)
            case Buffer():
                return self._buffer(value)
            case Produce(_, body, timing):
                return timing, self.of(body)
            case For(variable) | Lanes(variable) | Let(variable):
                self._loops.setdefault(variable, Var(_FIRST_NAMELESS_ID + len(self._loops), "", variable.dtype))
            case tuple() | list():
                return tuple(map(self.of, value))
            case Mapping():
                return self.of(list(value.items()))
        if is_dataclass(value):
            return type(value).__name__, *[self.of(getattr(value, field.name)) for field in fields(value)]
        return value

    def _buffer(self, buffer: Buffer) -> Buffer:
        return _numbered(self._inputs.get(buffer) or self.buffers.setdefault(buffer, len(self.buffers)), buffer.dtype)

    def _renamed(self, node: Expr) -> Expr:
        return Load(self._buffer(node.buffer), node.children) if isinstance(node, Load) else self._loops.get(node, node)
