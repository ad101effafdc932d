"""Writes the loops of an operand's copy, which is laid out so that a tile reads it from front to back."""

from typing import Final

from loopwright_compiler.ir.expr import Buffer
from loopwright_compiler.schedule.tensorize import DOT_TERMS
from loopwright_runtime.dtypes import F32, I8, I16, U8, DType
from loopwright_tuner.draft import Draft
from loopwright_tuner.reads import Packing
from loopwright_tuner.structure import Profile
from loopwright_tuner.tiles import Tile

_COLUMNS_PACKED_AT_ONCE: Final = 8


def working_type(buffer: Buffer, tile: Tile) -> DType | None:
    """The wider type to which a tile converts the operand, if there is one."""
    dtype = buffer.dtype
    return I16 if tile.is_paired and dtype in (I8, U8) else F32 if dtype.is_float and dtype.bits == 16 else None


def write_panels(
    draft: Draft, name: str, packing: Packing, reader: Profile, tile: Tile, *, is_parallel: bool, is_once: bool
) -> None:
    """A copy that is made only once is not worth the time to compile a fast one."""
    access = next(access for access in reader.accesses if access.buffer is packing.buffer)
    labels = [axis.label for axis in draft.stage(name).axes]
    others = dict(zip(labels, access.indices, strict=True))
    del others[labels[packing.dimension]]
    panel, lane = draft.split(name, labels[packing.dimension], tile.length(packing.axis), "panel", "lane")
    outside = [label for label, index in others.items() if reader.lengths.keys().isdisjoint(index.slopes)]
    inside, lanes = [label for label in others if label not in outside], [lane]
    last_step = reader.stage.reduction_variables[-1]
    for label in [label for label in inside if tile.is_paired and others[label].expr is last_step][:1]:
        inside[inside.index(label)], half = draft.split(name, label, DOT_TERMS, "pair", "half")
        lanes.append(half)
    draft.write(f"{name}.layout({', '.join([*outside, panel, *inside, *lanes])})")
    is_vector, columns = packing.axis is tile.vector, list[str]()
    if is_vector and not is_once and inside[-1:] == labels[-1:]:
        inside[-1], *columns = draft.split(name, inside[-1], _COLUMNS_PACKED_AT_ONCE, "square", "column")
    # A source whose rows run along the panels is read row by row, and any other panel by panel.
    order = [*outside, *inside, panel] if packing.dimension == len(labels) - 1 else [*outside, panel, *inside]
    draft.write(f"{name}.reorder({', '.join([*order, *lanes, *columns])})")
    draft.write(f"{name}.{'vectorize' if is_vector else 'unroll'}({draft.fuse(name, lanes, 'lanes')})")
    for column in columns:
        draft.write(f"{name}.unroll({column})")
    if is_parallel:
        draft.write(f"{name}.parallel({draft.fuse(name, order[: len(outside) + 1], 'task')})")


def write_rows(draft: Draft, name: str, *, is_parallel: bool) -> None:
    """A copy that differs only in its type."""
    *outer, last = [axis.label for axis in draft.stage(name).axes]
    draft.write(f"{name}.vectorize({last})")
    if is_parallel and outer:
        draft.write(f"{name}.parallel({draft.fuse(name, outer, 'task')})")
