"""Which element of a matrix the tensor cores take from each register of each thread, and from each shared address.

These tables are the hardware's side of the bargain, so they owe nothing to lowering's arithmetic.
"""

from functools import cache
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from loopwright_compiler.ir.matrix import TERMS, Descriptor, Instruction
from loopwright_compiler.ir.numeric import Array
from loopwright_compiler.simulator.errors import SimulationError

Role: TypeAlias = Literal["total", "left", "right"]


class Layout(NamedTuple):
    """Coordinates by slot and thread. The right operand's `down` is the term, and so is the left's `across`."""

    down: Array
    across: Array
    shape: tuple[int, int]


@cache
def layout(instruction: Instruction, role: Role) -> Layout:
    rows, columns, threads = instruction.rows, instruction.columns, instruction.threads
    shape = {"total": (rows, columns), "left": (rows, TERMS), "right": (TERMS, columns)}[role]
    slot, thread = np.indices((shape[0] * shape[1] // threads, threads))
    warp, quad, member = thread // 32, thread % 32 // 4, thread % 4
    if role != "right":
        return Layout(16 * warp + quad + 8 * (slot // 2 % 2), 2 * member + slot % 2 + 8 * (slot // 4), shape)
    if instruction.is_asynchronous:
        # No thread holds these, so any even share will do.
        return Layout(thread % TERMS, thread // TERMS + 8 * slot, shape)
    return Layout(2 * member + slot % 2 + 8 * (slot // 2), quad, shape)


@cache
def loaded_elements(matrices: int, is_transposed: bool) -> tuple[Array, Array]:
    """For each target of each lane of `ldmatrix`: the lane that names its row, and its place in that row."""
    target, lane = np.indices((2 * matrices, 32))
    row, column = lane // 4, 2 * (lane % 4) + target % 2
    if is_transposed:
        row, column = column, row
    return 8 * (target // 2) + row, column


def described_bytes(descriptor: Descriptor, start: Array, line: Array, term: Array) -> Array:
    """Where `wgmma` reads a term of a `line`: a row of the left operand, or a column of the right."""
    leading, stride, width = descriptor.leading_bytes, descriptor.stride_bytes, descriptor.swizzle_bytes
    name = descriptor.start.buffer.name
    if width not in (0, 32, 64, 128) or any(step % 16 or not 0 <= step < 1 << 18 for step in (leading, stride)):
        raise SimulationError(f"no descriptor of {name} can hold the steps {leading} and {stride} and swizzle {width}")
    if np.any(start % 16) or (width and np.any(start % (8 * width) >= width)):
        raise SimulationError(f"a descriptor of {name} is not aligned to 16 bytes in the first row of its swizzle")
    if not descriptor.is_transposed:
        along = 2 * term if width else 2 * (term % 8) + leading * (term // 8)
        offset = (width or 16) * (line % 8) + stride * (line // 8) + along
    elif width:
        offset = 2 * line % width + leading * (2 * line // width) + width * (term % 8) + stride * (term // 8)
    else:
        offset = 2 * (line % 8) + stride * (line // 8) + 16 * (term % 8) + leading * (term // 8)
    address: Array = start + offset
    return address ^ (address >> 7 & width // 16 - 1) << 4 if width else address
