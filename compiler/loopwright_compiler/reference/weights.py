"""Finds the sums whose terms are linear in `exp(score - maximum)`, which a kernel may rescale as the maximum grows.

Only the form is judged here. Whether the maximum is that of the sum's own scores shows in their values.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from math import inf
from typing import Final

from loopwright_compiler.language import tree, walk
from loopwright_compiler.language.tree import Apply, Cast, Conditional, Constant, Expr

_DEEPEST: Final = 100
_MOST_STEPS: Final = 2000
_ROUNDINGS: Final = {"f16": (2.0**-11, 2.0**-25), "bf16": (2.0**-8, 2.0**-126), "f32": (2.0**-24, 2.0**-126)}
"""The most that a cast may be off: relatively, and for a subnormal result."""


@dataclass(frozen=True, slots=True)
class Weights:
    """`score` is -inf where the term is 0 by a conditional. The term is a weight, rounded by some casts, times factors.

    For each such cast, `deviations` has the term with the cast's result replaced by how far a kernel's may be from it.
    """

    score: Expr
    shift: Expr
    deviations: tuple[Expr, ...] = ()
    is_normalised: bool = False
    has_factor: bool = False


class Finder:
    def __init__(self, stages: Sequence[tree.Stage]) -> None:
        self._values = {name: (s, value) for s in stages for name, value in zip(s.names, s.values, strict=True)}
        self._after_maximum: set[Expr] = set()
        self._from_data: set[Expr] = set()
        self._noted: set[Expr] = set()
        self._steps = 0
        for stage in stages:
            self._note(stage.values)

    def weights_of(self, reduction: tree.Reduction) -> list[Weights]:
        """Seldom more than one: a term may be the product of two softmaxes' weights."""
        if reduction.kind != "sum" or len(reduction.loops) != 1 or not reduction.terms[0].dtype.is_float:
            return []
        self._steps, variable = 0, reduction.loops[0].variable
        found = islice(self._within(reduction.terms[0], 0), 4)
        return [weights for weights in found if variable not in walk.post_order([weights.shift])]

    def _note(self, roots: Sequence[Expr]) -> None:
        for node in walk.post_order(roots, self._noted):
            self._noted.add(node)
            sources = [*walk.children(node)]
            if isinstance(node, tree.Read) and node.tensor in self._values:
                sources.append(self._values[node.tensor][1])
            is_maximum = isinstance(node, tree.Reduce) and node.reduction.kind == "max"
            if is_maximum or not self._after_maximum.isdisjoint(sources):
                self._after_maximum.add(node)
            if isinstance(node, tree.Read | tree.Scalar | tree.Variable) or not self._from_data.isdisjoint(sources):
                self._from_data.add(node)

    def _opened(self, node: Expr) -> Expr:
        """The definition, if this reads a stage that is not a reduction."""
        while isinstance(node, tree.Read) and node.tensor in self._values and self._steps < _MOST_STEPS:
            stage, value = self._values[node.tensor]
            if isinstance(value, tree.Reduce):
                break
            self._steps += 1
            node = _substituted(value, dict(zip(stage.variables, node.indices, strict=True)))
            self._note([node])
        return node

    def _within(self, node: Expr, depth: int) -> Iterator[Weights]:
        self._steps += 1
        if node not in self._after_maximum or depth > _DEEPEST or self._steps > _MOST_STEPS:
            return
        match node := self._opened(node):
            case Apply("exp", (exponent,)):
                match self._opened(exponent):
                    case Apply("sub", (score, shift)) if shift in self._after_maximum:
                        yield Weights(score, shift)
            case Apply("neg", (operand,)):
                yield from self._within(operand, depth + 1)
            case Apply("mul" | "div" as operation, operands):
                for side in (0, 1) if operation == "mul" else (0,):
                    for inner in self._within(operands[side], depth + 1):
                        yield self._scaled(inner, node, side)
            case Cast(operand) if node.dtype.is_float and operand.dtype.is_float:
                for inner in self._within(operand, depth + 1):
                    if node.dtype.bits > operand.dtype.bits or node.dtype == operand.dtype:
                        yield inner
                    elif not inner.has_factor:
                        yield replace(inner, deviations=(*inner.deviations, _deviation(node)))
            case Conditional(_, then, otherwise):
                for is_then, branch in ((True, then), (False, otherwise)):
                    for inner in self._within(branch, depth + 1):
                        deviations = tuple([_masked(node, is_then, part, 0) for part in inner.deviations])
                        yield replace(inner, score=_masked(node, is_then, inner.score, -inf), deviations=deviations)

    def _scaled(self, inner: Weights, product: Apply, side: int) -> Weights:
        other = product.operands[1 - side]
        pairs = [(other, part) if side else (part, other) for part in inner.deviations]
        inner = replace(inner, deviations=tuple([replace(product, operands=pair) for pair in pairs]))
        if other in self._after_maximum:
            return replace(inner, is_normalised=True)
        return replace(inner, has_factor=inner.has_factor or other in self._from_data)


def _masked(choice: Conditional, is_then: bool, value: Expr, otherwise: float) -> Expr:
    rest = Constant(otherwise, value.dtype)
    return Conditional(choice.condition, value if is_then else rest, rest if is_then else value, value.dtype)


def _deviation(cast: Cast) -> Expr:
    """A kernel rounds a larger number and then scales it down, so it is off from the *unrounded* one by a rounding."""
    exact, dtype, (roundoff, subnormal) = cast.operand, cast.operand.dtype, _ROUNDINGS[cast.dtype.name]

    def apply(operation: tree.Operation, *operands: Expr | float) -> Expr:
        return Apply(operation, tuple([Constant(x, dtype) if isinstance(x, float) else x for x in operands]), dtype)

    size = apply("abs", exact)
    rounding = apply("max", apply("mul", size, 1.01 * roundoff), apply("min", size, subnormal))
    return apply("add", apply("abs", apply("sub", Cast(cast, dtype), exact)), rounding)


def _substituted(root: Expr, values: Mapping[tree.Variable, Expr]) -> Expr:
    new: dict[Expr, Expr] = {variable: value for variable, value in values.items()}  # noqa: C416

    def all_of(parts: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple([new[part] for part in parts])

    for node in walk.post_order([root], values):
        match node:
            case tree.Read():
                new[node] = replace(node, indices=all_of(node.indices))
            case Apply():
                new[node] = replace(node, operands=all_of(node.operands))
            case Cast():
                new[node] = replace(node, operand=new[node.operand])
            case Conditional():
                new[node] = Conditional(new[node.condition], new[node.then], new[node.otherwise], node.dtype)
            case tree.Reduce(reduction):
                loops = [replace(loop, start=new[loop.start], stop=new[loop.stop]) for loop in reduction.loops]
                loops = [replace(loop, condition=loop.condition and new[loop.condition]) for loop in loops]
                reducer = reduction.reducer
                reducer = reducer and replace(reducer, init=reducer.init and all_of(reducer.init))
                copy = replace(reduction, loops=tuple(loops), terms=all_of(reduction.terms), reducer=reducer)
                new[node] = replace(node, reduction=copy)
            case _:
                new[node] = node
    return new[root]
