"""Ranks the ways to run a product on tensor cores, and leaves out those that would not fit or would spill."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from math import ceil
from typing import Final

from loopwright_compiler.ir.matrix import MMA, TERMS, Instruction
from loopwright_compiler.lower.program import Machine
from loopwright_runtime.cuda.target import MOST_REGISTERS_PER_THREAD, REGISTERS_PER_MULTIPROCESSOR, WARP, GpuTarget
from loopwright_tuner.gpu import device
from loopwright_tuner.gpu.device import LINE_BYTES, MEMORY_BYTES_PER_CYCLE, WARPS_ISSUED, ranked

LONGEST_STEP: Final = 64
"""In terms. They fill the widest swizzle."""

_PRODUCTS_PER_CYCLE: Final = {80: 1024, 87: 1024, 90: 2048, 100: 2048}
"""Of a multiprocessor's tensor cores. The chips for desktops have half the first."""
_SHARE_OF_MMA_ON_HOPPER: Final = 0.62
COPIED_BYTES_PER_CYCLE: Final = 48
"""From the L2 cache, in whole lines."""
LATENCY: Final = 700
_CYCLES_PER_BARRIER: Final = 40
_CYCLES_TO_LAUNCH: Final = 5000
_INSTRUCTIONS_TO_GATHER: Final = 6
_OTHER_REGISTERS: Final = 32
_SHARED_BYTES_TO_ALIGN: Final = 2 << 10
_MOST_EPILOGUE_OPERATIONS: Final = 6000
_REGISTERS_BESIDE_A_PRODUCER: Final = {1: 255, 2: 240, 3: 160, 4: 112}
_FORMS: Final = (
    ("mma", "threads"),
    ("wgmma", "producer"),
    ("wgmma", "threads"),
    ("wgmma", "bulk"),
    ("mma", "producer"),
)


@dataclass(frozen=True, slots=True)
class Form:
    """The kind of instruction, and who fills the pipeline."""

    instruction: str
    fill: str

    @property
    def is_asynchronous(self) -> bool:
        return self.instruction == "wgmma"

    def of_width(self, columns: int) -> Instruction:
        """What a team uses for a tile with these columns."""
        return Instruction(64, columns) if self.is_asynchronous else MMA

    def rate(self, target: GpuTarget) -> float:
        """Multiplications in a cycle."""
        peak = _PRODUCTS_PER_CYCLE.get(target.isa.capability, 512)
        return peak * _SHARE_OF_MMA_ON_HOPPER if target.isa.capability >= 90 and not self.is_asynchronous else peak

    def can_hold(self, registers: float, teams: int, columns: int) -> bool:
        """Whether so many teams fit in a block, when their threads need these registers and their tiles are this wide.

        A producer hands its registers to the other teams, but one instruction must fit in what they had at the launch.
        """
        launched = self.registers(teams)
        if not (self.is_asynchronous and self.fill == "producer"):
            return registers <= launched
        return registers <= _REGISTERS_BESIDE_A_PRODUCER[teams] and columns // 2 + _OTHER_REGISTERS <= launched

    def registers(self, teams: int) -> int:
        """The most that a thread can be launched with, in a block of so many teams."""
        warps = (teams + (self.fill == "producer")) * (4 if self.is_asynchronous else 1)
        each = REGISTERS_PER_MULTIPROCESSOR // (ceil(warps / WARPS_ISSUED) * WARPS_ISSUED * WARP)
        return min(each // 8 * 8, MOST_REGISTERS_PER_THREAD)

    def resident(self, target: GpuTarget, teams: int, registers: float, shared_bytes: int) -> int:
        """How many blocks a multiprocessor holds at once."""
        threads = (teams + (self.fill == "producer")) * self.of_width(8).threads
        taken = self.registers(teams) if self.is_asynchronous and self.fill == "producer" else registers
        return max(device.resident_blocks(target, threads, taken, shared_bytes + _SHARED_BYTES_TO_ALIGN), 1)

    def operand_cycles(self, rows: int, columns: int, terms: int, *, left_in_registers: bool = False) -> float:
        """Those of shared memory, for one team's tile."""
        right = columns * rows // 64 if self.is_asynchronous else columns
        return ((0 if left_in_registers else rows) + right) * terms * 2 / LINE_BYTES


def forms(target: GpuTarget, *, boxes: int, operands: int) -> list[Form]:
    """The one that every such GPU has, then the likeliest to beat it. `boxes` of the operands suit bulk copies."""
    machine = Machine.of_gpu(target.isa)
    fills = {"threads": True, "bulk": boxes > 0, "producer": boxes == operands}
    return [
        form
        for form in [Form(*pair) for pair in _FORMS]
        if machine.has_instruction(form.of_width(8))
        and not (form.is_asynchronous and target.is_newer_than_isa)
        and fills[form.fill]
        and (form.fill == "threads" or machine.has_bulk_copies)
    ]


def shared_room(target: GpuTarget) -> int:
    return target.isa.shared_bytes_per_block - _SHARED_BYTES_TO_ALIGN


def step_cycles(tensor: float, others: list[float], warps: int, form: Form) -> float:
    """For work that keeps the tensor cores, and each other unit, busy for so long. Warps fill each other's gaps."""
    longest, *rest = sorted([tensor, *others], reverse=True)
    stalls = 1 if form.is_asynchronous else 1 + 1 / warps
    return (longest + 0.15 * sum(rest)) * stalls * max(WARPS_ISSUED / warps, 1)


def with_waits(step: float, ahead: int, resident: int) -> float:
    """A step whose operands were asked for so many steps `ahead`. Even a long lead meets a slow fetch now and then."""
    latency = LATENCY / (max(ahead, 0.5) * resident)
    return max(step + _CYCLES_PER_BARRIER / resident, latency) + 0.05 * latency


@dataclass(frozen=True, slots=True)
class Shape:
    """`gathered` says which factors pass through registers an element at a time, and `epilogue` counts operations."""

    batch: int
    rows: int
    columns: int
    terms: int
    gathered: tuple[bool, bool]
    epilogue: int
    form: Form
    target: GpuTarget

    def part_length(self, parts: int) -> int:
        return ceil(self.terms / (parts * LONGEST_STEP)) * LONGEST_STEP

    def in_parts(self, parts: int) -> Shape:
        length = self.part_length(parts)
        return (
            self
            if parts == 1
            else replace(self, batch=self.batch * ceil(self.terms / length), terms=length, epilogue=1)
        )


@dataclass(frozen=True, slots=True)
class Block:
    """A block's tile, and the part of it that each team takes."""

    rows: int
    columns: int
    team_rows: int
    team_columns: int

    @property
    def teams(self) -> int:
        return self.rows // self.team_rows * (self.columns // self.team_columns)


@dataclass(frozen=True, slots=True)
class Steps:
    """The terms in a step, and how many steps' operands shared memory holds."""

    terms: int
    stages: int


def part_counts(shape: Shape) -> list[int]:
    """Among how many blocks to share each tile's terms. Their totals go through memory to a second launch."""
    costs: dict[int, float] = {}
    for parts in (1, 2, 3, 4, 6, 8, 16, 32, 64):
        if parts == 1 or shape.part_length(parts) * (parts - 1) < shape.terms >= 4 * LONGEST_STEP * parts:
            totals = 8 * parts * shape.batch * shape.rows * shape.columns
            merging = _CYCLES_TO_LAUNCH + totals / (shape.target.multiprocessors * 2 * MEMORY_BYTES_PER_CYCLE)
            costs[parts] = min(_block_costs(shape.in_parts(parts)).values()) + (merging if parts > 1 else 0)
    best = min(costs.values())
    return [parts for parts in ranked(costs, 4) if parts == 1 or costs[parts] < 1.25 * best]


def blocks(shape: Shape) -> list[Block]:
    return ranked(_block_costs(shape), 8)


def steps(shape: Shape, block: Block) -> list[Steps]:
    return ranked(_step_costs(shape, block), 6)


def bands(shape: Shape, block: Block) -> list[int]:
    """How many rows of tiles go across together, so that the blocks that run at once share operands in the L2 cache."""
    down, across = ceil(shape.rows / block.rows), ceil(shape.columns / block.columns)
    if down * across <= shape.target.multiprocessors or across < 8:
        return [1]
    return [height for height in (8, 16, 4, 1) if height <= down]


@lru_cache(maxsize=256)
def _block_costs(shape: Shape) -> dict[Block, float]:
    options = {block: _step_costs(shape, block) for block in _blocks(shape)}
    return {block: min(costs.values()) for block, costs in options.items() if costs}


def _blocks(shape: Shape) -> Iterator[Block]:
    heights: tuple[int, ...]
    widths: tuple[int, ...]
    if shape.form.is_asynchronous:
        heights, widths, counts = (64, 128), (16, 32, 64, 128, 192, 256), [(1, 1), (2, 1), (3, 1), (1, 2), (2, 2)]
    else:
        heights, widths = (16, 32, 64), (16, 32, 64, 128)
        counts = [(down, across) for down, across in product((1, 2, 4, 8), (1, 2, 4, 8)) if down * across <= 8]
    for height, width, (down, across) in product(heights, widths, counts):
        block = Block(height * down, width * across, height, width)
        totals = height * width // shape.form.of_width(width).threads
        is_least = block == Block(heights[0], widths[0], heights[0], widths[0])
        is_needed = block.rows < 2 * max(shape.rows, heights[0]) and block.columns < 2 * max(shape.columns, widths[0])
        is_modest = max(block.rows, block.columns) <= 256 and totals * shape.epilogue <= _MOST_EPILOGUE_OPERATIONS
        # Rows of shared memory are one panel of the swizzle, or several whole ones.
        has_panels = all(side % 64 == 0 or side in (16, 32) for side in (block.rows, block.columns))
        if is_least or (is_needed and is_modest and has_panels and totals <= 128):
            yield block


def _step_costs(shape: Shape, block: Block) -> dict[Steps, float]:
    costs: dict[Steps, float] = {}
    for terms in (32, LONGEST_STEP, TERMS):
        count = ceil(shape.terms / terms)
        if terms >= 2 * max(shape.terms, TERMS) or (terms == TERMS < shape.terms and costs):
            continue
        for stages in [stages for stages in (3, 4, 2, 5, 6) if stages <= count] or [1]:
            option = Steps(terms, stages)
            fits = _shared_bytes(block, option) <= shared_room(shape.target)
            if fits and shape.form.can_hold(_registers(shape, block, option), block.teams, block.team_columns):
                costs[option] = _cycles(shape, block, option)
    return costs


def _threads(shape: Shape, block: Block) -> int:
    return block.teams * shape.form.of_width(block.team_columns).threads


def _shared_bytes(block: Block, option: Steps) -> int:
    return (block.rows + block.columns) * option.terms * 2 * option.stages


def _gathered(shape: Shape, block: Block, option: Steps) -> int:
    """The elements in a step that pass through registers."""
    return (block.rows * shape.gathered[0] + block.columns * shape.gathered[1]) * option.terms


def _registers(shape: Shape, block: Block, option: Steps) -> float:
    threads = _threads(shape, block)
    totals = block.rows * block.columns / threads
    # Two sets of fragments let the next one load while this one is multiplied.
    fragments = 0 if shape.form.is_asynchronous else (block.team_rows + block.team_columns) / 2
    copies = 0 if shape.form.fill == "producer" else (block.rows + block.columns) * option.terms / (8 * threads)
    multiplying = fragments + 2 * copies + 3 * _gathered(shape, block, option) / threads
    return _OTHER_REGISTERS + totals + max(multiplying, min(shape.epilogue, _OTHER_REGISTERS))


def _cycles(shape: Shape, block: Block, option: Steps) -> float:
    form, target, threads = shape.form, shape.target, _threads(shape, block)
    tiles = shape.batch * ceil(shape.rows / block.rows) * ceil(shape.columns / block.columns)
    rounds, count = ceil(tiles / target.multiprocessors), ceil(shape.terms / option.terms)
    resident = form.resident(target, block.teams, _registers(shape, block, option), _shared_bytes(block, option))
    resident = min(resident, rounds)
    fetched = (block.rows + block.columns) * option.terms * 2
    shared = block.teams * form.operand_cycles(block.team_rows, block.team_columns, option.terms) + fetched / LINE_BYTES
    issue = _gathered(shape, block, option) * _INSTRUCTIONS_TO_GATHER / (WARP * WARPS_ISSUED)
    tensor = block.rows * block.columns * option.terms / form.rate(target)
    step = step_cycles(tensor, [shared, issue, fetched / COPIED_BYTES_PER_CYCLE], resident * threads // WARP, form)
    ahead = 1 if any(shape.gathered) else option.stages - 1 - form.is_asynchronous * (option.stages > 2)
    step = with_waits(step, ahead, resident)
    ending = block.rows * block.columns * (shape.epilogue / (WARP * WARPS_ISSUED) + 4 / COPIED_BYTES_PER_CYCLE)
    return float(rounds * (count * step + (ending + 2 * LATENCY) / resident**0.5))
