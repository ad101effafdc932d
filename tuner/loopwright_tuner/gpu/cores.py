"""Writes a launch that runs a product on tensor cores, with its epilogue."""

from collections.abc import Container, Sequence
from contextlib import suppress

from loopwright_compiler.ir.expr import Var
from loopwright_compiler.ir.matrix import TERMS, Instruction
from loopwright_runtime.cuda.target import GpuTarget
from loopwright_runtime.errors import ScheduleError
from loopwright_tuner.draft import Draft
from loopwright_tuner.gpu import core_model, operands
from loopwright_tuner.gpu.core_model import Block, Shape, Steps
from loopwright_tuner.gpu.loops import Loops
from loopwright_tuner.gpu.products import Product, narrowing_stages, product_of
from loopwright_tuner.structure import Graph, instructions


def sums_of_products(draft: Draft, target: GpuTarget) -> list[str]:
    """Those that are worth a closer look, if the target has tensor cores."""
    graph = Graph(draft.stages, draft.pipeline)
    profiles = graph.profiles.items() if core_model.forms(target, boxes=0, operands=2) else ()
    return [name for name, profile in profiles if narrowing_stages(graph, profile) is not None]


def find_products(draft: Draft, target: GpuTarget, apart: Container[str]) -> list[str]:
    """The reductions for tensor cores. The stages that hid their factors' types are inlined."""
    found: list[str] = []
    for name in sums_of_products(draft, target):
        graph = Graph(draft.stages, draft.pipeline)
        if name in apart or name not in graph.profiles:
            continue
        if (hiding := narrowing_stages(graph, graph.profiles[name])) is None:
            continue
        for stage in hiding:
            draft.apply(f"{stage}.inline()")
        graph = Graph(draft.stages, draft.pipeline)
        if product := product_of(graph, graph.profiles[name]):
            least = min(map(product.count, (product.left.side, product.right.side, product.terms)))
            if least >= TERMS or draft.choose(name, "tensorize", [True, False], 0.7):
                found.append(name)
    return found


def absorb_epilogue(draft: Draft, name: str, apart: Container[str]) -> str:
    """Gives the stage that has the reduction in the end."""
    while True:
        graph = Graph(draft.stages, draft.pipeline)
        readers = [reader.stage.name for reader in graph.readers(graph.profiles[name])]
        if len(readers) != 1 or readers[0] in apart:
            return name
        with suppress(ScheduleError):  # The step knows best what counts as an epilogue.
            draft.apply(f"{readers[0]}.absorb({name})")
            name = readers[0]
            continue
        return name


def multiply(loops: Loops, outside: Sequence[str], tile: Sequence[str], instruction: Instruction) -> None:
    """Covers a team's `tile`, which is its loops over rows, columns and terms, with unrolled instructions."""
    sides = zip(tile, (instruction.rows, instruction.columns, TERMS), ("row", "column", "term"), strict=True)
    (down, rows), (across, columns), (deep, terms) = [loops.split(*side[:2], f"{side[2]}s", side[2]) for side in sides]
    loops.arrange([*outside, deep, down, across, rows, columns, terms])
    for loop in (deep, down, across):
        loops.step(f"unroll({loop})")
    loops.step(f'tensorize({rows}, "{instruction.name}")')


class Cores:
    """Each block takes a tile of the product, and its teams share the operands that a pipeline brings."""

    def __init__(self, draft: Draft, graph: Graph, product: Product, target: GpuTarget) -> None:
        self._draft, self._graph, self._product = draft, graph, product
        stage = product.profile.stage
        self._name = name = stage.name
        self._routes = [operands.choose_route(draft, graph, product, factor) for factor in product.factors]
        forms = core_model.forms(target, boxes=sum(route.is_box for route in self._routes), operands=2)
        assert stage.reduction is not None
        self._shape = Shape(
            batch=product.count(product.batch),
            rows=product.count(product.left.side),
            columns=product.count(product.right.side),
            terms=product.count(product.terms),
            gathered=(self._routes[0].is_gathered, self._routes[1].is_gathered),
            epilogue=1 + round(instructions(stage.values, (*stage.axes, *stage.reduction.reducer.left))),
            # The search tries the runners-up of its weightiest knob first.
            form=draft.choose(name, "cores", forms, 2 + product.profile.points * product.profile.terms / self._work()),
            target=target,
        )

    def _work(self) -> int:
        return sum(profile.points * profile.terms for profile in self._graph.profiles.values())

    def write(self) -> list[str]:
        """Gives the stages that it has scheduled."""
        draft, product, name = self._draft, self._product, self._name
        written, sources = [name], [operands.source_of(self._graph, factor) for factor in product.factors]
        for n, route in enumerate(self._routes):
            if route.turned is not None:
                sources[n] = operands.turn(draft, name, sources[n], str(n), route.turned)
                written.append(sources[n])
        loops, batch = Loops(draft, name, is_applied=True), [axis.label for axis in product.batch]
        groups = {"i": product.left.side, "j": product.right.side, "k": product.terms}
        loops.arrange([*batch, *[loop.label for group in groups.values() for loop in group]])
        rows, columns, terms = [loops.fuse([loop.label for loop in group], label) for label, group in groups.items()]
        tiles: list[str] = []
        for n, (factor, route, side) in enumerate(zip(product.factors, self._routes, (rows, columns), strict=True)):
            matrix = [side, terms] if route.has_terms_last else [terms, side]
            tiles.append(operands.cache(draft, name, sources[n], str(n), [*_labels(factor.batch), *matrix], route))
        shape, parts = self._shape, self._choose_parts()
        if parts > 1:
            part, terms = loops.split(terms, shape.part_length(parts), "part", f"{terms}_part")
            partial = draft.new_stage(f"{name}_partial", name, "partial")
            draft.apply(f"{partial} = {name}.rfactor({part})")
            self._write_merge(batch, rows, columns, part)
            name, batch, shape = partial, [part, *batch], shape.in_parts(parts)
            written.append(partial)
        block = draft.choose(self._name, "block", core_model.blocks(shape), 1.0)
        steps = draft.choose(self._name, "steps", core_model.steps(shape, block), 0.7)
        band = draft.choose(self._name, "band", core_model.bands(shape, block), 0.3)
        step = self._write_loops(Loops(draft, name), batch, (rows, columns, terms), block, steps, band)
        for tile, route, length in zip(tiles, self._routes, (block.rows, block.columns), strict=True):
            width, site = steps.terms if route.has_terms_last else length, f"{name}, {step}"
            operands.write_tile(draft, tile, site, width=width, stages=steps.stages, form=shape.form, route=route)
        return [*written, *tiles]

    def _choose_parts(self) -> int:
        is_open = any(length.variables for length in self._product.profile.lengths.values())
        return 1 if is_open else self._draft.choose(self._name, "parts", core_model.part_counts(self._shape), 0.8)

    def _write_merge(self, batch: list[str], rows: str, columns: str, part: str) -> None:
        loops = Loops(self._draft, self._name)
        outer, run = loops.split(columns, 4, f"{columns}_run", f"{columns}_in")
        loops.spread([*batch, rows, outer], run, 4, between=[part])

    def _write_loops(
        self, loops: Loops, batch: list[str], matrix: tuple[str, str, str], block: Block, steps: Steps, band: int
    ) -> str:
        """Gives the loop in whose steps the operands are staged."""
        grid, teams, tile = list[str](), list[str](), list[str]()
        sides = (block.rows, block.team_rows), (block.columns, block.team_columns)
        for loop, (whole, each) in zip(matrix, sides, strict=False):
            outer, inner = loops.split(loop, whole, f"{loop}_block", f"{loop}_tile")
            team, own = loops.split(inner, each, f"{loop}_team", f"{loop}_in")
            grid, teams, tile = [*grid, outer], [*teams, team], [*tile, own]
        if band > 1:
            grid[0], within = loops.split(grid[0], band, "band", f"{matrix[0]}_band")
            grid.append(within)
        step, terms = loops.split(matrix[2], steps.terms, "step", f"{matrix[2]}_in")
        loops.arrange([*batch, *grid, *teams, step, *tile, terms])
        outside = [loops.fuse([*batch, *grid], "block"), loops.fuse(teams, "team"), step]
        loops.bind(outside[0], "blockIdx.x")
        loops.bind(outside[1], "threadIdx.y")
        multiply(loops, outside, [*tile, terms], self._shape.form.of_width(block.team_columns))
        return step


def _labels(loops: Sequence[Var]) -> list[str]:
    return [loop.label for loop in loops]
