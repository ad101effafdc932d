"""Writes how a product's factors reach the tensor cores: in order in global memory, then by tiles in shared memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from typing import Final

from loopwright_tuner.draft import Draft
from loopwright_tuner.gpu.core_model import Form
from loopwright_tuner.gpu.loops import Loops
from loopwright_tuner.gpu.products import RUN, Factor, Product
from loopwright_tuner.structure import Graph

_PANEL: Final = 64
"""The elements in the longest row that the hardware can swizzle."""
_REUSE_WORTH_A_LAUNCH: Final = 256
_PRODUCTS_WORTH_A_LAUNCH: Final = 1 << 27


@dataclass(frozen=True, slots=True)
class Route:
    """How a factor is read. It is `packed` into a matrix beforehand, or its source is `turned` to put a dimension last.

    A tile's rows are runs of terms, or else of the factor's side. Tiles that are `gathered` pass through registers.
    """

    has_terms_last: bool
    is_gathered: bool = False
    is_box: bool = False
    is_packed: bool = False
    is_constant: bool = False
    turned: int | None = None


def direct_route(graph: Graph, product: Product, factor: Factor) -> Route:
    is_copied = product.is_copied(graph, factor)
    return Route(factor.along not in factor.side, not is_copied, is_copied and product.is_box(factor))


def choose_route(draft: Draft, graph: Graph, product: Product, factor: Factor) -> Route:
    """What no copy can fetch is worth putting in order first, if it is constant or is read many times."""
    direct, buffers = direct_route(graph, product, factor), factor.value.buffers
    is_constant = buffers <= graph.pipeline.constants and factor.value.variables.isdisjoint(graph.pipeline.scalars)
    dimension = product.dimension(factor, product.terms[-1])
    if not factor.is_window and (direct.is_gathered or (is_constant and not direct.is_box)):
        ordered = Route(direct.has_terms_last or is_constant, is_box=True, is_packed=True, is_constant=is_constant)
    elif direct.is_gathered and dimension is not None and factor.source.children[dimension] is product.terms[-1]:
        ordered = Route(True, turned=dimension)
    else:
        return direct
    other = product.right if factor is product.left else product.left
    reuse = product.count([*other.side, *[axis for axis in product.batch if axis not in factor.batch]])
    is_large = product.count(list(product.profile.extents)) >= _PRODUCTS_WORTH_A_LAUNCH
    pays = is_constant or (is_large and (factor.is_window or reuse >= _REUSE_WORTH_A_LAUNCH))
    knob = f"order{product.factors.index(factor)}"
    return ordered if draft.choose(product.profile.stage.name, knob, [pays, not pays], 0.6) else direct


def source_of(graph: Graph, factor: Factor) -> str:
    maker = graph.makers.get(factor.source.buffer)
    return maker.stage.name if maker else factor.source.buffer.name


def turn(draft: Draft, host: str, source: str, role: str, dimension: int) -> str:
    """Copies a tensor with one dimension moved last. Neighbouring threads read side by side, and each writes a run."""
    name = draft.new_stage(f"{source}_turned", host, f"turned{role}")
    draft.apply(f'{name} = {source}.cache_read("global", readers=[{host}])')
    loops, labels = Loops(draft, name), [axis.label for axis in draft.stage(name).axes]
    last = labels.pop(dimension)
    loops.step(f"layout({', '.join([*labels, last])})")
    outer, run = loops.split(last, 2 * RUN, f"{last}_run", f"{last}_in")
    loops.spread([*labels[:dimension], outer, *labels[dimension:]], run, RUN)
    return name


def cache(draft: Draft, host: str, source: str, role: str, loops: Sequence[str], route: Route) -> str:
    """The factor's stage in shared memory."""
    indices = ", ".join(loops)
    if route.is_packed:
        packed = draft.new_stage(f"{source}_packed", host, f"packed{role}")
        draft.apply(f"{packed} = {host}.cache_operand({source}, {indices})")
        draft.apply(f'{packed}.store_in("global")')
        if route.is_constant:
            draft.apply(f"{packed}.precompute()")
        source = packed
    name = draft.new_stage(f"{source}_tile", host, f"tile{role}")
    draft.apply(f"{name} = {host}.cache_operand({source}, {indices})")
    return name


def write_tile(draft: Draft, name: str, site: str, *, width: int, stages: int, form: Form, route: Route) -> None:
    """Places an operand whose rows have `width` elements, free of bank conflicts, and has it filled ahead."""
    loops, labels = Loops(draft, name), [axis.label for axis in draft.stage(name).axes]
    is_bulk = form.fill != "threads" and route.is_box and stages > 1
    loops.step(f"compute_at({site})")
    if _PANEL % width and (is_bulk or form.is_asynchronous):
        panel, within = loops.split(labels[-1], gcd(width, _PANEL), "panel", "within")
        loops.step(f"layout({', '.join([*labels[:-2], panel, labels[-2], within])})")
        labels[-1:] = panel, within
    loops.step("swizzle()")
    if is_bulk:
        loops.step(f'pipeline({stages}, fill="{form.fill}")')
        return
    loops.step(f"cooperate({loops.fuse(labels, 'element')}, vector={RUN})")
    if stages > 1:
        # What must pass through registers is fetched one step ahead, however many copies there are.
        loops.step(f"pipeline({2 if route.is_gathered else stages})")
