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


def find_chains(draft: Draft, target: GpuTarget) -> Iterator[Chain]:
    for name in sums_of_products(draft, target):
        if name in draft.schedule.plans and (chain := fitting_chain(draft, name, target)):
            yield chain


def fitting_chain(draft: Draft, name: str, target: GpuTarget) -> Chain | None:
    """The chain that ends in this sum, with its steps applied, if a team's registers can hold its heads."""
    chain = chain_ending_in(draft.schedule, name)
    if chain is None or (heads := _heads(chain, target)) is None or not fused_model.passes(heads):
        return None
    for step in chain.steps:
        draft.apply(step)
    return chain


def _heads(chain: Chain, target: GpuTarget) -> Heads | None:
    """In the plainest form, with nothing packed. None if a head's depth has no modest bound."""
    scores, mixing, stage = chain.scores, chain.mixing, chain.scores.profile.stage
    span = mixing.profile.stage.domain[mixing.profile.stage.axes.index(mixing.right.side[0])]
    depths = [bound_of(scores.profile, scores.terms[0]), chain.graph.pipeline.facts.upper(span.extent)]
    if max(depths) > _DEEPEST:
        return None
    depth, width = [max(ceil(length / TERMS), 1) * TERMS for length in depths]
    assert stage.reduction is not None
    return Heads(
        batch=mixing.count(mixing.batch),
        queries=mixing.count(mixing.left.side),
        keys=scores.count(scores.right.side),
        depths=(depth, width),
        is_gathered=not all(product.is_copied(chain.graph, product.right) for product in (scores, mixing)),
        is_ragged=not is_rectangular(mixing.profile),
        scoring=round(instructions(stage.values, (*stage.axes, *stage.reduction.reducer.left))),
        form=Form("mma", "threads"),
        target=target,
    )


class Fused:
    """Each team keeps the totals of some queries, and all of a block's teams go through the keys together."""

    def __init__(self, draft: Draft, chain: Chain, target: GpuTarget) -> None:
        self._draft, self._chain = draft, chain
        self._host, self._first = [product.profile.stage.name for product in (chain.mixing, chain.scores)]
        self._factors = [(chain.scores, chain.scores.left), (chain.scores, chain.scores.right)]
        self._factors.append((chain.mixing, chain.mixing.right))
        self._routes = [operands.choose_route(draft, chain.graph, *pair) for pair in self._factors]
        heads = _heads(chain, target)
        assert heads is not None
        heads = replace(heads, is_gathered=any(route.is_gathered for route in self._routes[1:]))
        forms = core_model.forms(target, boxes=sum(route.is_box for route in self._routes[1:]), operands=2)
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
        self._write_scores(option)
        sides = (option.teams * option.queries, heads.depths[0]), (option.keys, heads.depths[0])
        for role, (side, terms) in enumerate((*sides, (heads.depths[1], option.keys))):
            route, site = self._routes[role], f"{self._host}, {step if role else team}"
            width, ahead = terms if route.has_terms_last else side, stages if role else 1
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

    def _write_scores(self, option: Pass) -> None:
        """Splits that leave one step make the operands' tiles whole, however short the real loops are."""
        loops, scores = Loops(self._draft, self._first), self._chain.scores
        labels = [loop.label for loop in (*scores.left.side, *scores.right.side, *scores.terms)]
        lengths = option.queries, option.keys, self._heads.depths[0]
        parts = [loops.split(a, n, f"{a}_whole", f"{a}_in") for a, n in zip(labels, lengths, strict=True)]
        for whole, _ in parts:
            loops.step(f"unroll({whole})")
        outside = [*[axis.label for axis in scores.batch], *[whole for whole, _ in parts]]
        multiply(loops, outside, [inner for _, inner in parts], self._heads.form.of_width(option.keys))
