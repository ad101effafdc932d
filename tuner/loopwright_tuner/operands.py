"""The rules for a tile's operands: which are copied into panels or widened, and where."""

from dataclasses import dataclass
from typing import Final

from loopwright_compiler.ir.expr import Buffer
from loopwright_runtime.dtypes import DType
from loopwright_runtime.target import Target
from loopwright_tuner.costs import Costs
from loopwright_tuner.draft import Draft
from loopwright_tuner.nests import Site
from loopwright_tuner.packing import working_type, write_panels, write_rows
from loopwright_tuner.placing import Placer
from loopwright_tuner.reads import Packing
from loopwright_tuner.structure import Access, Graph, Profile
from loopwright_tuner.tiles import Tile

_REUSE_WORTH_WIDENING: Final = 24
_CYCLES_TO_WIDEN: Final = 0.2


@dataclass(frozen=True, slots=True)
class Panels:
    """How a stage is to be laid out for its one reader."""

    packing: Packing
    reader: Profile
    tile: Tile


class Operands:
    def __init__(self, draft: Draft, graph: Graph, costs: Costs, placer: Placer, target: Target) -> None:
        self._draft, self._graph, self._costs, self._placer, self._target = draft, graph, costs, placer, target
        self.panels: dict[str, Panels] = {}
        """The stages that need no copy, since they can be computed straight into panels."""

    def write(self, reader: Profile, tile: Tile) -> list[Buffer]:
        """Returns the inputs that the stage still reads directly."""
        draft, name, weight = self._draft, reader.stage.name, self._costs.weight(reader)
        model = self._costs.models[name].reads
        # An operand that moves with both axes of the tile is packed along the vector.
        offered = [*model.packings(tile.row_axis, is_vector=False), *model.packings(tile.vector, is_vector=True)]
        packings = {packing.buffer: packing for packing in offered}
        direct: list[Buffer] = []
        for buffer, access in {access.buffer: access for access in reversed(reader.accesses)}.items():
            role, packing = f"pack{reader.accesses.index(access)}", packings.get(buffer)
            if packing and not draft.choose(name, role, [packing.is_wanted, not packing.is_wanted], weight):
                packing = None
            if maker := self._graph.makers.get(buffer):
                self.panels |= {maker.stage.name: Panels(packing, reader, tile)} if packing else {}
            elif (dtype := self._widening(reader, access, tile)) or packing:
                self._copy(reader, access, tile, packing, dtype, role)
            else:
                direct.append(buffer)
        return direct

    def _widening(self, reader: Profile, access: Access, tile: Tile) -> DType | None:
        """A broadcast value takes longer to convert than a vector does, and has less use."""
        dtype, buffer = working_type(access.buffer, tile), access.buffer
        is_alone = sum(other.buffer is buffer for other in reader.accesses) == 1
        is_plain = is_alone and access.indices and not access.is_gathered
        if dtype is None or reader.reuse(access) < _REUSE_WORTH_WIDENING or not (is_plain and reader.lengths):
            return None
        options = [False, True] if tile.vector in access.variables and tile.is_paired else [True, False]
        role = f"widen{reader.accesses.index(access)}"
        return dtype if self._draft.choose(reader.stage.name, role, options, self._costs.weight(reader)) else None

    def _copy(
        self, reader: Profile, access: Access, tile: Tile, packing: Packing | None, dtype: DType | None, role: str
    ) -> None:
        draft, buffer, name = self._draft, access.buffer, reader.stage.name
        copy = draft.new_stage(f"{buffer.name}_{'packed' if packing else 'wide'}", name, role)
        widening = f', dtype="{dtype.name}"' if dtype else ""
        draft.apply(f'{copy} = {buffer.name}.cache_read("global", readers=[{name}]{widening})')
        site: Site | None = None
        if is_once := buffer in draft.pipeline.constants:
            draft.write(f"{copy}.precompute()")
        elif site := self._placer.place_copy(
            copy, reader, access, packing.cycles_per_element if packing else _CYCLES_TO_WIDEN
        ):
            draft.write(f"{copy}.compute_at({site.stage}, {site.loop})")
        is_parallel = site is None and self._target.threads > 1
        if packing:
            write_panels(draft, copy, packing, reader, tile, is_parallel=is_parallel, is_once=is_once)
        else:
            write_rows(draft, copy, is_parallel=is_parallel)
