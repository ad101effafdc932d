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
    moves.feed_from_cpu: 10,
}
_FOR_CPUS = (moves.parallel, moves.tensorize, moves.prefetch, moves.feed_from_cpu)
_CHANCE_TO_KEEP_A_REFUSED_MOVE = 0.01


@deep_recursion()
def random_schedule(random, pipeline, gpu, *, has_cpu=True):
    """Only the simulator's own machine has both a GPU and a CPU."""
    draft = Draft(pipeline, random, gpu)
    weights = _WEIGHTS | _GPU_WEIGHTS if gpu else _WEIGHTS
    weights = {move: weight for move, weight in weights.items() if has_cpu or move not in _FOR_CPUS}
    # A few favourites, so that rare moves meet too.
    weights = weights | dict.fromkeys(random.sample(list(weights), 3), 20) | {moves.reckless: 1}
    opening = [
        (moves.block_tiles if stage.reduction and random.random() < 0.3 else moves.launch, stage.name)
        for stage in pipeline.stages
        if gpu and stage.results
    ]
    opening += [(moves.tensorize, stage.name) for stage in pipeline.stages if has_cpu and random.random() < 0.7]
    # Later on, few stages are still plain enough to be inlined.
    opening += [(moves.inline, stage.name) for stage in pipeline.stages if not stage.results and random.random() < 0.08]
    length = random.randint(3, 14) + 6 * gpu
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
