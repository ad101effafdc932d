"""Random schedules, grown move by move. A move that is refused is nearly always taken back."""

from loopwright_compiler.depth import deep_recursion
from loopwright_runtime.errors import ScheduleError
from tests.fuzz import moves
from tests.fuzz.draft import Draft

_WEIGHTS = {
    moves.split: 8,
    moves.fuse: 7,
    moves.reorder: 7,
    moves.tile: 2,
    moves.parallel: 4,
    moves.vectorize: 7,
    moves.unroll: 4,
    moves.name_axes: 2,
    moves.inline: 4,
    moves.compute_root: 1,
    moves.compute_at: 14,
    moves.store: 9,
    moves.hoist: 5,
    moves.store_in: 2,
    moves.layout: 5,
    moves.precompute: 4,
    moves.cache_read: 3,
    moves.cache_write: 3,
    moves.rfactor: 8,
    moves.tensorize: 5,
    moves.prefetch: 2,
    moves.cache_operand: 4,
    moves.absorb: 3,
    moves.reckless: 1,
}
_GPU_WEIGHTS = {
    moves.parallel: 3,
    moves.vectorize: 3,
    moves.launch: 2,
    moves.bind: 5,
    moves.share: 14,
    moves.reduce_across_threads: 12,
    moves.virtual_threads: 4,
    moves.block_tiles: 6,
    moves.pipeline: 16,
    moves.swizzle: 8,
    moves.distribute: 2,
    moves.feed_from_cpu: 10,
}
_FOR_CPUS = (moves.parallel, moves.tensorize, moves.prefetch, moves.feed_from_cpu)
_CHANCE_TO_KEEP_A_REFUSED_MOVE = 0.01


@deep_recursion()
def random_schedule(random, pipeline, gpu, *, has_cpu=True, start=""):
    """Only the simulator's own machine has both a GPU and a CPU. A schedule to `start` from gets a few more moves."""
    draft = Draft(pipeline, random, gpu)
    draft.lines = start.splitlines()
    if start and not draft.is_sound():
        return start
    weights = _WEIGHTS | _GPU_WEIGHTS if gpu else _WEIGHTS
    weights = {move: weight for move, weight in weights.items() if has_cpu or move not in _FOR_CPUS}
    # A few favourites, so that rare moves meet too.
    weights = weights | dict.fromkeys(random.sample(list(weights), 3), 20) | {moves.reckless: 1}
    opening = [] if start else _opening(random, pipeline.stages, gpu, has_cpu)
    length = len(draft.lines) + random.randint(1, 4) if start else random.randint(3, 14) + 6 * gpu
    for _ in range(60 if pipeline.stages else 0):
        if opening:
            move, stage = opening.pop()
            if stage in draft.schedule.inlined:
                continue
        else:
            (move,) = random.choices(list(weights), list(weights.values()))
            stage = random.choice(draft.latest_stages() if random.random() < 0.4 else list(draft.schedule.plans))
        if not _attempt(draft, move, stage) or len(draft.lines) >= length:
            break
    return "".join(f"{line}\n" for line in draft.lines)


def _opening(random, stages, gpu, has_cpu):
    """The last comes first."""
    grids = [moves.launch] * 6 + [moves.block_tiles] * 3 + [moves.distribute]
    opening = [
        (random.choice(grids) if stage.reduction else moves.launch, stage.name)
        for stage in stages
        if gpu and stage.results
    ]
    opening += [(moves.tensorize, stage.name) for stage in stages if has_cpu and random.random() < 0.7]
    # Later on, few stages are still plain enough to be inlined or absorbed.
    opening += [(moves.inline, stage.name) for stage in stages if not stage.results and random.random() < 0.08]
    return opening + [(moves.absorb, stage.name) for stage in stages if random.random() < 0.3]


def _attempt(draft, move, stage):
    """Whether the schedule can grow further."""
    schedule, length = draft.schedule, len(draft.lines)
    try:
        move(draft, stage)
        draft.sites()
        return True
    except moves.NoChoice:
        pass
    except ScheduleError:
        if move is moves.reckless or draft.random.random() < _CHANCE_TO_KEEP_A_REFUSED_MOVE:
            return False
    except Exception:
        # If the fault is the compiler's, checking the text meets it again, as a failure that can be shrunk.
        if draft.is_sound():
            raise
        return False
    draft.schedule = schedule
    del draft.lines[length:]
    return True
