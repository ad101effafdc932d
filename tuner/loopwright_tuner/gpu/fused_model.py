"""Ranks the ways to run attention on tensor cores, and leaves out those that would not fit or would spill."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import ceil
from typing import Final

from loopwright_runtime.cuda.target import WARP, GpuTarget
from loopwright_tuner.gpu.core_model import COPIED_BYTES_PER_CYCLE, LATENCY, Form, shared_room, step_cycles, with_waits
from loopwright_tuner.gpu.device import LINE_BYTES, WARPS_ISSUED, ranked

_INSTRUCTIONS_PER_WEIGHT: Final = 8
_OTHER_REGISTERS: Final = 56
_REGISTERS_FOR_RAGGED_TILES: Final = 48
_REGISTERS_FOR_AN_OPEN_SIZE: Final = 16
_REGISTERS_FOR_PIECES: Final = 48


@dataclass(frozen=True, slots=True)
class Heads:
    """`depths` are those of a key and of a value, in whole instructions. `scoring` counts a score's own operations.

    It `is_ragged` if the keys that count differ from query to query, so that some tiles go term by term. It
    `is_deep` if a key comes in several pieces of that depth. `open_sizes` counts loops whose edges may lie anywhere,
    and `biases` the reads that differ from score to score.
    """

    batch: int
    queries: int
    keys: int
    depths: tuple[int, int]
    is_gathered: bool
    is_ragged: bool
    is_deep: bool
    open_sizes: int
    scoring: int
    biases: int
    form: Form
    target: GpuTarget


@dataclass(frozen=True, slots=True)
class Pass:
    """Each of a block's `teams` has so many `queries`, and takes so many `keys` a step."""

    teams: int
    queries: int
    keys: int


def passes(heads: Heads) -> list[Pass]:
    costs = {option: min(each.values()) for option in _passes(heads) if (each := _costs(heads, option))}
    return ranked(costs, 8) if costs else []


def stages(heads: Heads, option: Pass) -> list[int]:
    return ranked(_costs(heads, option), 3)


def _passes(heads: Heads) -> list[Pass]:
    counts, heights = ((2, 1, 3), (64,)) if heads.form.is_asynchronous else ((4, 8, 2, 1), (16, 32))
    return [
        Pass(teams, queries, keys)
        for teams, queries, keys in product(counts, heights, (64, 128, 32, 16))
        if teams * queries < 2 * max(heads.queries, heights[0]) and keys < 2 * max(heads.keys, 16)
    ]


@lru_cache(maxsize=1024)
def _costs(heads: Heads, option: Pass) -> dict[int, float]:
    if not heads.form.can_hold(_registers(heads, option), option.teams, max(option.keys, heads.depths[1])):
        return {}
    counts = [count for count in (2, 3, 4) if count <= ceil(heads.keys / option.keys)] or [1]
    fitting = [count for count in counts if _shared_bytes(heads, option, count) <= shared_room(heads.target)]
    return {count: _cycles(heads, option, count) for count in fitting}


def _team(heads: Heads) -> int:
    return heads.form.of_width(8).threads


def _shared_bytes(heads: Heads, option: Pass, count: int) -> int:
    return 2 * (option.teams * option.queries * heads.depths[0] + count * option.keys * sum(heads.depths))


def _registers(heads: Heads, option: Pass) -> float:
    """The totals, the scores and the weights made of them, and the addresses or values of what is being fetched."""
    fetched = option.keys * sum(heads.depths) / (option.teams * _team(heads))
    fetching = 0 if heads.form.fill == "producer" else fetched * (2 if heads.is_gathered else 0.25)
    tiles = option.queries * (heads.depths[1] + (1.5 + 0.5 * heads.biases) * option.keys) / _team(heads)
    edges = max(_REGISTERS_FOR_RAGGED_TILES * heads.is_ragged, _REGISTERS_FOR_AN_OPEN_SIZE * heads.open_sizes)
    return _OTHER_REGISTERS + tiles + fetching + edges + _REGISTERS_FOR_PIECES * heads.is_deep


def _cycles(heads: Heads, option: Pass, count: int) -> float:
    form, target, (depth, width) = heads.form, heads.target, heads.depths
    threads, rows = option.teams * _team(heads), option.teams * option.queries
    rounds = ceil(heads.batch * ceil(heads.queries / rows) / target.multiprocessors)
    resident = form.resident(target, option.teams, _registers(heads, option), _shared_bytes(heads, option, count))
    resident, fetched = min(resident, rounds), 2 * option.keys * (depth + width)
    reads = form.operand_cycles(option.queries, option.keys, depth)
    reads += form.operand_cycles(option.queries, width, option.keys, left_in_registers=True)
    # Each step also rescales the totals, and combines two numbers a row across lanes.
    issue = rows * (option.keys * (_INSTRUCTIONS_PER_WEIGHT + heads.scoring) + width + 160) / (WARP * WARPS_ISSUED)
    tensor = rows * option.keys * (depth + width) / form.rate(target)
    warps = resident * threads // WARP
    # A warp's softmax waits for its product, so only other warps can keep the tensor cores busy meanwhile, and best
    # those that no barrier holds in step with it.
    tensor += issue * WARPS_ISSUED / warps * (1.3 if resident == 1 and form.fill != "producer" else 1)
    others = [issue, option.teams * reads + fetched / LINE_BYTES, fetched / COPIED_BYTES_PER_CYCLE]
    step = with_waits(step_cycles(tensor, others, warps, form), count - 1, resident)
    return rounds * (ceil(heads.keys / option.keys) * step + 3 * LATENCY / resident)
