"""The moves that grow a schedule. Each applies a step, or a few that belong together, to the stage that it is given.

A move that finds nothing to choose from raises NoChoice.
"""

from math import prod

from loopwright_compiler.ir.expr import Load
from loopwright_compiler.ir.walk import nodes
from loopwright_compiler.lower.sites import Sites
from loopwright_compiler.schedule.tensorize import DOT_TERMS, PAIRWISE_DOT, dot_factors
from tests.fuzz.draft import lengths

_MOST_COPIES = 16
_THREAD_INDICES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
_BLOCK_INDICES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")


class NoChoice(Exception):
    pass


def _pick(draft, options):
    if not (options := list(options)):
        raise NoChoice
    return draft.random.choice(options)


def _quoted(word):
    return f'"{word}"'


def _short_loop(draft, stage, loop, most):
    """The loop if it is sure to have at most so many steps, or else a part of it that is."""
    length = draft.length(stage, loop)
    if length is not None and length <= most and draft.random.random() < 0.8:
        return loop
    factor = draft.random.randint(2, max(min(most, 5), 2))
    if draft.random.random() < 0.15:
        return draft.step(stage, "split", loop, nparts=factor, gives="ov")[0]
    return draft.step(stage, "split", loop, factor, gives="ov")[1]


def split(draft, stage):
    loop, random = _pick(draft, draft.loops(stage, free=True)), draft.random
    if random.random() < 0.25:
        draft.step(stage, "split", loop, nparts=random.choice([1, 2, 2, 3, 4, 5]), gives="ov")
    else:
        draft.step(stage, "split", loop, random.choice([1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 16]), gives="ov")


def fuse(draft, stage):
    loops = draft.loops(stage, reducing=draft.random.random() < 0.3, free=True)
    if not draft[stage].loops or draft.random.random() < 0.05:
        draft.step(stage, "fuse", gives="f")
        return
    start = _pick(draft, range(len(loops) - 1))
    draft.step(stage, "fuse", *loops[start : start + draft.random.choice([2, 2, 3])], gives="f")


def reorder(draft, stage):
    loops = draft.loops(stage)
    draft.step(stage, "reorder", *draft.random.sample(loops, _pick(draft, range(2, len(loops) + 1))))


def tile(draft, stage):
    """Two loops are split, and their inner parts go inside all others."""
    loops = draft.loops(stage, reducing=False, free=True)[-2:]
    inner = [draft.step(stage, "split", loop, draft.random.randint(2, 4), gives="ov")[1] for loop in loops]
    if inner:
        draft.step(stage, "reorder", *[loop for loop in draft.loops(stage) if loop not in inner], *inner)
        if not draft.gpu and draft.random.random() < 0.6:
            draft.step(stage, "vectorize", inner.pop())
        if inner and _copies(draft) <= 4 and draft.random.random() < 0.6:
            draft.step(stage, "unroll", inner[0])


def parallel(draft, stage):
    draft.step(stage, "parallel", _pick(draft, draft.loops(stage, reducing=False, free=True)[:3]))


def vectorize(draft, stage):
    loops = draft.loops(stage, free=True)
    lanes = [draft.random.choice([1, 2, 3, 4, 4, 8, 8, 16, 32])] if draft.random.random() < 0.5 else []
    draft.step(stage, "vectorize", _pick(draft, loops + loops[-1:] * 3), *lanes)


def _copies(draft):
    """How many times over the unrolled loops could copy a statement."""
    return prod(
        max(lengths(plan).get(loop, 4), 1)
        for plan in draft.schedule.plans.values()
        for loop, mark in plan.marks.items()
        if mark.step == "unroll" or (mark.step == "bind" and mark.index is None)
    )


def _copied_loop(draft, stage, loops):
    if (room := _MOST_COPIES // _copies(draft)) < 2:
        raise NoChoice
    return _short_loop(draft, stage, _pick(draft, loops), min(room, 8))


def unroll(draft, stage):
    draft.step(stage, "unroll", _copied_loop(draft, stage, draft.loops(stage, free=True)))


def name_axes(draft, stage):
    for step, reducing in [("axes", False), ("reduce_axes", True)]:
        if (loops := draft.loops(stage, reducing=reducing)) and draft.random.random() < 0.7:
            draft.step(stage, step, gives="x" * len(loops))


def inline(draft, stage):
    draft.step(stage, "inline")


def compute_root(draft, stage):
    draft.step(stage, "compute_root")


def compute_at(draft, stage, *, serial=False):
    """At a loop that is around all of the stage's readers."""
    sites = Sites(draft.schedule)
    paths = [
        [(site.stage, site.loop) for site in sites.around[reader.name]] + [(reader.name, loop) for loop in reader.loops]
        for reader in sites.readers.get(stage, ())
    ]
    common = [site for path in paths[:1] for site in path if all(site in other for other in paths)]
    concurrent = [(host, loop) for host, loop in common if (mark := draft[host].marks.get(loop)) and mark.is_concurrent]
    host, loop = _pick(draft, [site for site in common if not (serial and site in concurrent)])
    draft.step(stage, "compute_at", host, draft.name(host, loop))


def _move_storage(draft, stage, step_to_loop, step_to_root):
    if draft[stage].compute.stage is None and draft.random.random() < 0.85:
        compute_at(draft, stage)
    sites = Sites(draft.schedule)
    path = (sites.around if step_to_loop == "store_at" else sites.storage).get(stage, ())
    if draft.random.random() < 0.4:
        draft.step(stage, step_to_root)
    else:
        site = _pick(draft, [*path[:-1], *path])
        draft.step(stage, step_to_loop, site.stage, draft.name(site.stage, site.loop))


def store(draft, stage):
    _move_storage(draft, stage, "store_at", "store_root")


def hoist(draft, stage):
    _move_storage(draft, stage, "hoist_storage", "hoist_storage_root")


def _scope(draft):
    return _quoted(draft.random.choice(["global", "local", "local", "shared"] + ["shared"] * 2 * draft.gpu))


def store_in(draft, stage):
    draft.step(stage, "store_in", _scope(draft))


def layout(draft, stage):
    loops = draft.loops(stage, reducing=False)
    padding = {"pad": draft.random.randint(1, 3)} if draft.random.random() < 0.35 else {}
    draft.step(stage, "layout", *draft.random.sample(loops, len(loops)), **padding)


def _sources(draft, stage):
    """The inputs and stages that a stage reads."""
    reads = draft[stage].stage.reads
    inputs = [tensor.buffer.name for tensor in draft.schedule.pipeline.inputs if tensor.buffer in reads]
    return inputs + [plan.name for plan in draft.schedule.plans.values() if not reads.isdisjoint(plan.stage.buffers)]


def precompute(draft, stage):
    """The stage if it reads nothing but constants, or else a copy of a constant that it reads."""
    constants = {buffer.name for buffer in draft.schedule.pipeline.constants}
    constants |= {plan.name for plan in draft.schedule.plans.values() if plan.precomputed_at}
    sources = _sources(draft, stage)
    if draft[stage].stage.results or not constants.issuperset(sources):
        source = _pick(draft, [name for name in sources if name in constants])
        stage = draft.step(source, "cache_read", '"global"', gives="R")
    draft.step(stage, "precompute")


def cache_read(draft, stage):
    readers = {"readers": f"[{stage}]"} if draft.random.random() < 0.5 else {}
    wider = {"dtype": _quoted(draft.random.choice(["i16", "i64", "f32", "f64"]))} if draft.random.random() < 0.3 else {}
    copy = draft.step(_pick(draft, _sources(draft, stage)), "cache_read", _scope(draft), gives="R", **readers, **wider)
    if draft.random.random() < 0.7:
        compute_at(draft, copy)


def cache_operand(draft, stage):
    loops = draft.loops(stage)
    named = draft.random.sample(loops, max(len(loops) - (draft.random.random() < 0.6), 0))
    tile = draft.step(stage, "cache_operand", _pick(draft, _sources(draft, stage)), *named, gives="T")
    if not draft.gpu or draft.random.random() < 0.5:
        draft.step(tile, "store_in", _scope(draft))
    compute_at(draft, tile)


def absorb(draft, stage):
    draft.step(stage, "absorb", _pick(draft, [name for name in _sources(draft, stage) if name in draft.schedule.plans]))


def distribute(draft, stage):
    """Whole rows for each team, and its columns either across the result or along the reduction."""
    block, rows = draft.step(
        stage, "split", _pick(draft, draft.loops(stage, reducing=False, free=True)), 16, gives="ov"
    )
    others = [loop for loop in draft.loops(stage, free=True) if loop not in (block, rows)]
    columns = [draft.step(stage, "split", _pick(draft, others), 8, gives="ov")[1]] if others else []
    draft.step(stage, "bind", block, _free_index(draft, stage, _BLOCK_INDICES))
    draft.step(stage, "distribute", rows, *columns[: draft.random.random() < 0.85])


def prefetch(draft, stage):
    own, source = draft[stage].stage, _pick(draft, _sources(draft, stage))
    maker = draft.schedule.plans.get(source)
    loads = [node for node in nodes(own.expressions) if isinstance(node, Load)]
    reads = [load for load in loads if load.buffer.name == source or (maker and load.buffer in maker.stage.buffers)]
    variables = {*own.axes, *own.reduction_variables} & {variable for load in reads for variable in load.variables}
    name = _pick(draft, [name for name, loop in draft[stage].names.items() if loop in variables])
    draft.step(stage, "prefetch", source, name, draft.random.choice([1, 2, 8, 1000]))


def cache_write(draft, stage):
    cache = draft.step(stage, "cache_write", _scope(draft), gives="W")
    if draft.random.random() < 0.7:
        compute_at(draft, cache)


def rfactor(draft, stage):
    loop = _pick(draft, draft.loops(stage, reducing=True, free=True))
    if draft.random.random() < 0.6:
        loop = _pick(draft, draft.step(stage, "split", loop, draft.random.randint(2, 4), gives="ov"))
    spatial = len(draft[stage].spatial_loops)
    place = {"factor_axis": draft.random.randint(-spatial - 1, spatial)} if draft.random.random() < 0.7 else {}
    partial = draft.step(stage, "rfactor", loop, gives="F", **place)
    if draft.random.random() < 0.4:
        compute_at(draft, partial)


def tensorize(draft, stage):
    """On a sum of products of narrow integers, once its last two loops have the instruction's form."""
    if dot_factors(draft[stage].stage.reduction) is None:
        raise NoChoice
    lane = _pick(draft, draft.loops(stage, reducing=False, free=True)[-2:])
    step = _pick(draft, draft.loops(stage, reducing=True, free=True)[-1:])
    if draft.length(stage, step) != DOT_TERMS:
        step = draft.step(stage, "split", step, DOT_TERMS, gives="ov")[1]
    if draft.random.random() < 0.6:
        lane = draft.step(stage, "split", lane, draft.random.choice([3, 4, 8, 16]), gives="ov")[1]
    draft.step(stage, "reorder", *[loop for loop in draft.loops(stage) if loop not in (lane, step)], lane, step)
    draft.step(stage, "tensorize", lane, _quoted(PAIRWISE_DOT))


def _free_index(draft, stage, indices):
    taken = {mark.index.label for mark in draft[stage].marks.values() if mark.index is not None}
    return _quoted(_pick(draft, [index for index in indices if index not in taken]))


def launch(draft, stage):
    """The usual grid: spatial loops are split between blocks and threads, with the blocks outermost."""
    random, blocks, threads = draft.random, [], []
    loops = draft.loops(stage, reducing=False, free=True) or [draft.step(stage, "fuse", gives="f")]
    if len(loops) > 1 and random.random() < 0.25:
        loops = [draft.step(stage, "fuse", *loops, gives="f")]
    for loop in loops[-2:]:
        if random.random() < 0.25:
            blocks.append(loop)
            continue
        block, thread = draft.step(stage, "split", loop, random.choice([2, 3, 4, 4, 6, 8]), gives="ov")
        if random.random() < 0.3:
            thread = random.choice(draft.step(stage, "split", thread, 2, gives="ov"))
        blocks.append(block)
        threads.append(thread)
    if len(order := blocks + threads) > 1 and random.random() < 0.8:
        draft.step(stage, "reorder", *order, *[loop for loop in draft.loops(stage) if loop not in order])
    for loop in order:
        draft.step(
            stage, "bind", loop, _free_index(draft, stage, _BLOCK_INDICES if loop in blocks else _THREAD_INDICES)
        )


def virtual_threads(draft, stage):
    draft.step(stage, "bind", _copied_loop(draft, stage, draft.loops(stage, reducing=False, free=True)), '"vthread"')


def bind(draft, stage):
    loops, form = draft.loops(stage, reducing=False, free=True), draft.random.random()
    if form < 0.2:
        virtual_threads(draft, stage)
    elif form < 0.4:
        draft.step(stage, "bind", _pick(draft, loops), _free_index(draft, stage, _BLOCK_INDICES))
    else:
        loop = _short_loop(draft, stage, _pick(draft, loops), 9)
        draft.step(stage, "bind", loop, _free_index(draft, stage, _THREAD_INDICES))


def reduce_across_threads(draft, stage):
    loop = _pick(draft, draft.loops(stage, reducing=True, free=True))
    if draft.random.random() < 0.15:
        loop = draft.step(stage, "split", loop, draft.random.choice([8, 32, 33]), gives="ov")[1]
    else:
        loop = _short_loop(draft, stage, loop, 19)
    draft.step(stage, "bind", loop, _free_index(draft, stage, _THREAD_INDICES))


def share(draft, stage, *, serial=False):
    """The block's threads fill a shared stage together: one that this stage reads, or a copy of it."""
    random, source = draft.random, _pick(draft, _sources(draft, stage))
    if source not in draft.schedule.plans or random.random() < 0.3:
        source = draft.step(source, "cache_read", '"shared"', readers=f"[{stage}]", gives="R")
    else:
        draft.step(source, "store_in", '"shared"')
    compute_at(draft, source, serial=serial)
    _spread(draft, source)
    return source


def _spread(draft, source):
    random, loops = draft.random, draft.loops(source, reducing=False, free=True)
    if len(loops) > 1 and random.random() < 0.5:
        loops = [draft.step(source, "fuse", *loops, gives="f")]
    if random.random() < 0.3:
        bind(draft, source)
    else:
        vector = {"vector": random.choice([2, 4])} if random.random() < 0.35 else {}
        draft.step(source, "cooperate", _pick(draft, loops), **vector)


def _is_placed_in_shared(draft, stage):
    return draft[stage].scope == "shared" and draft[stage].compute.stage is not None


def pipeline(draft, stage):
    """The stage if it is shared, or else what it reads, now and then several of them."""
    is_ready = _is_placed_in_shared(draft, stage) and not draft[stage].pipeline
    for _ in range(1 if is_ready else draft.random.choice([1, 1, 2])):
        shared = stage if is_ready else share(draft, stage, serial=True)
        draft.step(shared, "pipeline", draft.random.choice([1, 2, 2, 2, 3, 3, 4, 5]))


def swizzle(draft, stage):
    random = draft.random
    stage = stage if _is_placed_in_shared(draft, stage) else share(draft, stage)
    # Small regions have one chunk in a row, and nothing to exchange.
    if random.random() < 0.7:
        loops = draft.loops(stage, reducing=False)
        draft.step(stage, "layout", *random.sample(loops, len(loops)), pad=random.choice([4, 5, 12, 14, 28, 30]))
    draft.step(stage, "swizzle", **({"rows": random.choice([2, 3])} if random.random() < 0.3 else {}))


def feed_from_cpu(draft, _):
    """A CPU's step on what a pipelined or swizzled stage reads, which is the only way for the two kinds to meet."""
    shared = _pick(draft, [plan.name for plan in draft.schedule.plans.values() if plan.pipeline or plan.swizzle])
    source = draft.step(
        _pick(draft, _sources(draft, shared)), "cache_read", '"global"', readers=f"[{shared}]", gives="R"
    )
    draft.random.choice([parallel, prefetch, precompute])(draft, source)


def block_tiles(draft, stage):
    """As in a matrix product: each thread has a tile of accumulators, and all that they read is staged."""
    random, levels = draft.random, [[], [], [], []]
    terms = draft.loops(stage, reducing=True, free=True)
    step, _ = draft.step(stage, "split", _pick(draft, terms), random.randint(1, 4), gives="ov")
    for loop in draft.loops(stage, reducing=False, free=True)[-2:]:
        for level in (3, 2, 1) if random.random() < 0.3 and _copies(draft) == 1 else (3, 2):
            loop, inner = draft.step(stage, "split", loop, 2 if level == 1 else random.randint(2, 4), gives="ov")
            levels[level].append(inner)
        levels[0].append(loop)
    blocks, virtual, threads, points = levels
    outer = [*blocks, *virtual, *threads]
    draft.step(stage, "reorder", *outer, *[loop for loop in draft.loops(stage) if loop not in outer + points], *points)
    for loops, indices in ((blocks, _BLOCK_INDICES), (threads, _THREAD_INDICES), (virtual, ["vthread"])):
        for loop in loops:
            draft.step(stage, "bind", loop, _free_index(draft, stage, indices))
    for loop in points:
        draft.step(stage, "vectorize" if loop == points[-1] and random.random() < 0.5 else "unroll", loop)
    for source in _sources(draft, stage):
        copy = draft.step(source, "cache_read", '"shared"', readers=f"[{stage}]", gives="R")
        draft.step(copy, "compute_at", stage, step)
        if draft[copy].loops:
            _spread(draft, copy)
        if random.random() < 0.6:
            draft.step(copy, "pipeline", random.randint(2, 4))


def reckless(draft, stage):
    """A step with no thought for whether it is legal."""
    other = _pick(draft, draft.schedule.plans)
    loop, foreign = _pick(draft, draft.loops(stage)), _pick(draft, draft.loops(other))
    steps = [(step, other, foreign) for step in ("compute_at", "compute_at", "store_at", "hoist_storage")]
    steps += [(step, loop) for step in ("parallel", "vectorize", "cooperate", "layout")]
    steps += [("pipeline", 2), ("swizzle",)]
    steps += [("reorder", loop, foreign), ("bind", loop, _quoted(_pick(draft, _THREAD_INDICES + _BLOCK_INDICES)))]
    if (draft.length(stage, loop) or 0) * _copies(draft) <= _MOST_COPIES:
        steps.append(("unroll", loop))
    draft.step(stage, *draft.random.choice(steps))
