"""Writes attention as one launch on tensor cores. Scores and weights stay in registers, and keys and values stream."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil
from typing import Final

from loopwright_compiler.ir.matrix import TERMS
from loopwright_runtime.cuda.target import GpuTarget
from loopwright_tuner.draft import Draft
from loopwright_tuner.gpu import core_model, fused_model, operands
from loopwright_tuner.gpu.chains import Chain, chain_ending_in
from loopwright_tuner.gpu.core_model import Form
from loopwright_tuner.gpu.cores import multiply, sums_of_products
from loopwright_tuner.gpu.fused_model import Heads, Pass
from loopwright_tuner.gpu.loops import Loops
from loopwright_tuner.gpu.products import is_rectangular
from loopwright_tuner.gpu.reads import bound_of
from loopwright_tuner.structure import instructions

_DEEPEST: Final = 256
_PIECE: Final = 64
"""A head that is deeper than registers can hold, or has no bound, is taken in pieces of this length."""


def find_chains(draft: Draft, target: GpuTarget) -> Iterator[Chain]:
    for name in sums_of_products(draft, target):
        if name in draft.schedule.plans and (chain := fitting_chain(draft, name, target, may_decline=True)):
            yield chain


def fitting_chain(draft: Draft, name: str, target: GpuTarget, *, may_decline: bool = False) -> Chain | None:
    """The chain that ends in this sum, with its steps applied, if a team's registers can hold its tiles."""
    chain = chain_ending_in(draft.schedule, name)
    if chain is None or not fused_model.passes(_heads(chain, target)):
        return None
    # Each piece of the values' columns computes the scores again, which may cost more than storing them.
    if may_decline and _depths(chain)[1] > _DEEPEST and not draft.choose(name, "chained", [True, False], 3):
        return None
    for step in chain.steps:
        draft.apply(step)
    return chain


def _depths(chain: Chain) -> tuple[float, float]:
    """The most elements in a key and in a value."""
    scores, stage = chain.scores, chain.mixing.profile.stage
    span = stage.domain[stage.axes.index(chain.mixing.right.side[0])]
    return bound_of(scores.profile, scores.terms[0]), chain.graph.pipeline.facts.upper(span.extent)


def _heads(chain: Chain, target: GpuTarget) -> Heads:
    """In the plainest form, with nothing packed."""
    scores, mixing, stage = chain.scores, chain.mixing, chain.scores.profile.stage
    depth, width = [_PIECE if most > _DEEPEST else max(ceil(most / TERMS), 1) * TERMS for most in _depths(chain)]
    assert stage.reduction is not None
    pair, lengths = {*scores.left.side, *scores.right.side}, scores.profile.lengths.values()
    heads = Heads(
        batch=mixing.count(mixing.batch),
        queries=mixing.count(mixing.left.side),
        keys=scores.count(scores.right.side),
        depths=(depth, width),
        is_gathered=not all(product.is_copied(chain.graph, product.right) for product in (scores, mixing)),
        is_ragged=not is_rectangular(mixing.profile),
        is_deep=_depths(chain)[0] > _DEEPEST,
        open_sizes=len(pair - scores.profile.fixed) + sum(bool(length.variables) for length in lengths),
        biases=sum(access.variables >= pair for access in scores.profile.accesses),
        scoring=round(instructions(stage.values, (*stage.axes, *stage.reduction.reducer.left))),
        form=Form("mma", "threads"),
        target=target,
    )
    return heads if fused_model.passes(heads) else replace(heads, depths=(depth, min(width, _PIECE)))


class Fused:
    """Each team keeps the totals of some queries, and all of a block's teams go through the keys together."""

    def __init__(self, draft: Draft, chain: Chain, target: GpuTarget) -> None:
        self._draft, self._chain = draft, chain
        self._host, self._first = [product.profile.stage.name for product in (chain.mixing, chain.scores)]
        self._factors = [(chain.scores, chain.scores.left), (chain.scores, chain.scores.right)]
        self._factors.append((chain.mixing, chain.mixing.right))
        self._routes = [operands.choose_route(draft, chain.graph, *pair) for pair in self._factors]
        heads = replace(_heads(chain, target), is_gathered=any(route.is_gathered for route in self._routes[1:]))
        boxes = 0 if heads.is_deep else sum(route.is_box for route in self._routes[1:])
        forms = core_model.forms(target, boxes=boxes, operands=2)
        if not chain.scores.starts_at_zero(chain.scores.right):  # No descriptor could point at the first keys' tile.
            forms = [form for form in forms if not form.is_asynchronous]
        forms = [form for form in forms if fused_model.passes(replace(heads, form=form))]
        self._heads = replace(heads, form=draft.choose(self._host, "cores", forms, 3))

    def write(self) -> list[str]:
        """Gives the stages that it has scheduled."""
        draft, chain, heads = self._draft, self._chain, self._heads
        option = draft.choose(self._host, "pass", fused_model.passes(heads), 1.0)
        stages = draft.choose(self._host, "stages", fused_model.stages(heads, option), 0.6)
        loops = Loops(draft, self._host, is_applied=True)
        step, keys = loops.split(chain.mixing.terms[0].label, option.keys, "step", "key")
        loops.step(f"online({chain.top}, {step})")
        tiles = [self._cache(role) for role in range(3)]
        team = self._write_mixing(step, keys, option)
        for name, roles in chain.members.items():
            draft.write(f"{name}.compute_at({self._host}, {step})")
            if name != self._first:
                draft.write(f"{name}.distribute({', '.join([loop.label for loop in roles.values()])})")
        piece = self._write_scores(option)
        sides = (option.teams * option.queries, heads.depths[0]), (option.keys, heads.depths[0])
        for role, (side, terms) in enumerate((*sides, (heads.depths[1], option.keys))):
            route, site = self._routes[role], f"{self._host}, {step if role else team}"
            width, ahead = terms if route.has_terms_last else side, stages if role else 1
            if heads.is_deep and role < 2:
                site, ahead = f"{self._first}, {piece}", 1
            operands.write_tile(draft, tiles[role], site, width=width, stages=ahead, form=heads.form, route=route)
        return [self._host, *chain.members, *tiles]

    def _cache(self, role: int) -> str:
        (product, factor), route = self._factors[role], self._routes[role]
        matrix = (*factor.side, *product.terms) if route.has_terms_last else (*product.terms, *factor.side)
        source, labels = (
            operands.source_of(self._chain.graph, factor),
            [loop.label for loop in (*factor.batch, *matrix)],
        )
        return operands.cache(self._draft, product.profile.stage.name, source, str(role), labels, route)

    def _write_mixing(self, step: str, keys: str, option: Pass) -> str:
        """Gives the loop over teams."""
        loops, mixing, width = Loops(self._draft, self._host), self._chain.mixing, self._heads.depths[1]
        rows, columns = mixing.left.side[0].label, mixing.right.side[0].label
        outer, inner = loops.split(rows, option.teams * option.queries, f"{rows}_block", f"{rows}_tile")
        team, rows = loops.split(inner, option.queries, "team", f"{rows}_in")
        whole, columns = loops.split(columns, width, f"{columns}_whole", f"{columns}_in")
        grid = [*[axis.label for axis in mixing.batch], outer, whole]
        loops.arrange([*grid, team, step, rows, columns, keys])
        block = loops.fuse(grid, "block")
        loops.bind(block, "blockIdx.x")
        loops.bind(team, "threadIdx.y")
        multiply(loops, [block, team, step], [rows, columns, keys], self._heads.form.of_width(width))
        return team

    def _write_scores(self, option: Pass) -> str:
        """Gives the loop over a key's pieces. Splits that leave one step make the operands' tiles whole."""
        loops, scores = Loops(self._draft, self._first), self._chain.scores
        labels = [loop.label for loop in (*scores.left.side, *scores.right.side, *scores.terms)]
        lengths = option.queries, option.keys, self._heads.depths[0]
        parts = [loops.split(a, n, f"{a}_whole", f"{a}_in") for a, n in zip(labels, lengths, strict=True)]
        for whole, _ in parts[:2] if self._heads.is_deep else parts:
            loops.step(f"unroll({whole})")
        outside = [*[axis.label for axis in scores.batch], *[whole for whole, _ in parts]]
        multiply(loops, outside, [inner for _, inner in parts], self._heads.form.of_width(option.keys))
        return outside[-1]
