"""What the evaluator needs to know about an operator's tree, whatever the data. No walk here is recursive."""

from collections.abc import Callable, Iterable, Sequence
from typing import Final

from loopwright_compiler.language import tree, walk
from loopwright_compiler.language.tree import Expr
from loopwright_compiler.reference.rescaling import Rescaling
from loopwright_compiler.reference.weights import Finder

_LARGEST_INLINED: Final = 32
_DEEPEST_LAZY: Final = 100
"""Lazy branches are evaluated by recursion, so in a longer chain the first ones are evaluated everywhere."""


def post_order(roots: Iterable[Expr], children: Callable[[Expr], Sequence[Expr]] = walk.children) -> list[Expr]:
    """Each node once, after its children."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(child, False) for child in reversed(children(node))]
    return order


class Structure:
    def __init__(self, stages: Sequence[tree.Stage]) -> None:
        self.places = {name: (at, item) for at, stage in enumerate(stages) for item, name in enumerate(stage.names)}
        """For each name of a stage's value: the stage's number, and the value's."""
        self.variables: dict[Expr, frozenset[tree.Variable]] = {}
        self.from_data: set[Expr] = set()
        """The nodes whose values depend on the arguments."""
        self.costly: set[Expr] = set()
        """The nodes whose cost depends on the arguments. In a branch that is not taken it could be without limit."""
        self._heights: dict[Expr, int] = {}
        self._programs: dict[tuple[Expr, ...], list[tuple[Expr, list[Expr]]]] = {}
        self.rescalings: dict[tree.Reduction, list[Rescaling]] = {}
        """For each sum that an online softmax could rescale, what that may cost."""
        finder = Finder(stages)
        nodes = [post_order([*stage.values, *self._rescalings_in(stage, finder)]) for stage in stages]
        for node in (node for stage_nodes in nodes for node in stage_nodes):
            self._describe(node)
        reads = [[n for n in stage if isinstance(n, tree.Read) and n.tensor in self.places] for stage in nodes]

        # Small stages that are read point by point are evaluated where they are read, and so take no memory.
        shifted = {
            self.places[read.tensor][0]
            for stage_reads in reads
            for read in stage_reads
            if not all(isinstance(index, tree.Variable) for index in read.indices)
        }
        self.inlined: dict[int, int] = {}
        """For each such stage, its number of nodes with those of the stages inlined into it."""
        self.sources: list[set[int]] = []
        """For each stage, the stored stages that it reads."""
        for at, (stage_nodes, stage_reads) in enumerate(zip(nodes, reads, strict=True)):
            producers = [self.places[read.tensor][0] for read in stage_reads]
            self.sources.append({s for p in producers for s in (self.sources[p] if p in self.inlined else (p,))})
            size = len(stage_nodes) + sum(self.inlined.get(producer, 0) for producer in producers)
            reduces = any(isinstance(node, tree.Reduce) for node in stage_nodes)
            if size <= _LARGEST_INLINED and not reduces and at not in shifted:
                self.inlined[at] = size

    def _rescalings_in(self, stage: tree.Stage, finder: Finder) -> list[Expr]:
        """Notes them, and gives what must be evaluated for them."""
        roots: list[Expr] = []
        for reduction in [node.reduction for node in post_order(stage.values) if isinstance(node, tree.Reduce)]:
            if found := [Rescaling.of(reduction, weights) for weights in finder.weights_of(reduction)]:
                self.rescalings[reduction] = found
                roots += [root for rescaling in found for root in rescaling.roots]
        return roots

    def _describe(self, node: Expr) -> None:
        inner = walk.children(node)
        own = [node] if isinstance(node, tree.Variable) else []
        self.variables[node] = frozenset(own).union(*(self.variables[part] for part in inner))
        self._heights[node] = isinstance(node, tree.Conditional) + max(map(self._heights.__getitem__, inner), default=0)
        from_data = any(part in self.from_data for part in inner)
        if from_data or isinstance(node, tree.Read | tree.Scalar):
            self.from_data.add(node)
        gathers = from_data and isinstance(node, tree.Read) and node.tensor in self.places
        ragged = isinstance(node, tree.Reduce) and any(map(self.is_bounded_by_data, node.reduction.loops))
        if gathers or ragged or any(part in self.costly for part in inner):
            self.costly.add(node)

    def is_bounded_by_data(self, loop: tree.Loop) -> bool:
        return loop.start in self.from_data or loop.stop in self.from_data

    def is_lazy(self, node: tree.Conditional) -> bool:
        """Whether the branches must be kept from the points that do not take them. Elsewhere both are evaluated."""
        return (node.then in self.costly or node.otherwise in self.costly) and self._heights[node] <= _DEEPEST_LAZY

    def factors(self, reduction: tree.Reduction) -> tuple[Expr, ...] | None:
        """The two factors of a sum of products over plain loops."""
        term = reduction.terms[0]
        if reduction.kind != "sum" or not isinstance(term, tree.Apply) or term.operation != "mul":
            return None
        for loop in reduction.loops:
            if loop.condition or self.variables[loop.start] or self.variables[loop.stop]:
                return None
        return None if any(map(self.is_bounded_by_data, reduction.loops)) else term.operands

    def program(self, roots: tuple[Expr, ...]) -> list[tuple[Expr, list[Expr]]]:
        """The nodes to evaluate in one scope, in order, each with those that are not needed after it."""
        if roots not in self._programs:
            order = post_order(roots, self.operands)
            last_user = {operand: node for node in order for operand in self.operands(node)}
            finished: dict[Expr, list[Expr]] = {node: [] for node in order}
            for operand, node in last_user.items():
                if operand not in roots:
                    finished[node].append(operand)
            self._programs[roots] = list(finished.items())
        return self._programs[roots]

    def operands(self, node: Expr) -> tuple[Expr, ...]:
        """The parts of `node` that are evaluated before it, in its own scope."""
        if isinstance(node, tree.Conditional) and self.is_lazy(node):
            return (node.condition,)
        return () if isinstance(node, tree.Reduce) else walk.children(node)
