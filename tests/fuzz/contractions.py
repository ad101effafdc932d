"""Operators for the tensor cores and the online softmax, with schedules that keep near to a working recipe."""

from dataclasses import dataclass, replace

from tests.fuzz.case import Case
from tests.fuzz.shrink import without_steps

MMA = "mma_m16n8k16"
_SIZES = {"b": "T", "i": "M", "j": "N", "k": "K"}
_FACTORS = ["{}"] * 9 + ["max({}, 0)", "(-{})", "({} if k % 3 else 0.5)"]
_TERMS = ["range(K)"] * 9 + [
    "range(min(i + 1, K))",
    "range(K) if k <= i and k > i - 20",
    "range(K) if k % 3",
    "range(K) if k >= i",
    "range(1, K)",
    "range(K // 2)",
]
_EPILOGUES = ["max({} + Bias[j], 0)", "{} * Bias[j] + i", "{} if i != j else Bias[j]"]
_SCORES = ["{}"] * 3 + ["{} if j <= i else -inf", "{} if j > i - 20 else -inf", "{} - abs(i - j) * 0.5"]
_MASKS = ["range(L)"] * 3 + ["range(min(i + 1, L))"] * 2 + ["range(L) if k <= i and k > i - 24", "range(L) if k % 5"]


def random_contraction(random, seed):
    case = random.choices([_matmul, _convolution, _attention], [5, 2, 4])[0](random)
    symbolic = [name for name in case.symbolic if random.random() < 0.3]
    case = replace(case, seed=seed, gpu=True, isa="cuda:sm_90", emulated=True, symbolic=tuple(symbolic))
    if (form := random.random()) < 0.25:
        return replace(case, schedule="", tuner_seed=0 if form < 0.05 else seed + 1)
    lines = case.schedule.splitlines(keepends=True)
    if form < 0.45:
        # What is left must be refused, or right.
        place = random.randrange(len(lines))
        lines[place:] = without_steps(lines[place + 1 :], lines[place].rpartition(" = ")[0].split(", "))
    return replace(case, schedule="".join(lines))


def _size(random, most):
    """Often one that bulk copies and whole tiles suit."""
    return random.choice([random.randint(1, most), *[random.randrange(8, most + 1, 8)] * 2])


@dataclass(frozen=True)
class Team:
    """An instruction's rows and columns, and how many of each a team takes."""

    rows: int
    columns: int
    down: int = 1
    across: int = 1

    @property
    def instruction(self):
        return MMA if self.rows == 16 else f"wgmma_m64n{self.columns}k16"

    def steps(self, stage, rows, columns, terms, outer=()):
        """`outer` names the loops that stay outside these three."""
        return [
            f"im, ii = {stage}.split({rows}, {self.rows})",
            f"jm, ji = {stage}.split({columns}, {self.columns})",
            f"km, ki = {stage}.split({terms}, 16)",
            f"{stage}.reorder({', '.join([*outer, 'km, im, jm, ii, ji, ki'])})",
            *[f"{stage}.unroll({loop})" for loop in ("km", "im", "jm")],
            f'{stage}.tensorize(ii, "{self.instruction}")',
        ]


def _random_team(random):
    if random.random() < 0.5:
        return Team(16, 8, random.choice([1, 1, 2]), random.choice([1, 2, 3, 4]))
    columns = random.choice([16, 16, 32, 64])
    return Team(64, columns, 1, random.choice([1, 1, 2]) if columns < 64 else 1)


def filled(name, site, axes, *, vector=8, layout="swizzle()", stages=2, fill="threads"):
    pipeline = f"pipeline({stages})" if fill == "threads" else f'pipeline({stages}, fill="{fill}")'
    steps = [f"compute_at({site})", *[layout] * bool(layout), *[pipeline] * bool(stages)]
    shares = [f"e = {name}.fuse({', '.join(axes)})", f"{name}.cooperate(e, vector={vector})"] * (fill == "threads")
    return [*[f"{name}.{step}" for step in steps], *shares]


def _random_fill(random):
    fill = random.choice(["threads", "bulk", "producer"])
    return {"fill": fill, "stages": random.choice([0, 1, 2, 3, 4] if fill == "threads" else [2, 3, 4])}


def _tiled(random, stage, loops, operands, outer=(), *, is_plain=True):
    """`loops` are the rows, columns and terms, and `operands` give the loops of each tensor's tile."""
    (rows, columns, terms), team, fill = loops, _random_team(random), _random_fill(random)
    teams, chunk = random.choice([(1, 1), (2, 1), (1, 2)]), random.choice([16, 32, 32, 64])
    height, width = team.rows * team.down, team.columns * team.across
    if team.rows == 64 and width * teams[1] > 64:
        teams = (1, 1)
    cached = {name: axes for name, axes in operands.items() if (name, team.rows) == ("B", 64) or random.random() < 0.85}
    steps = [f"{name}S = {stage}.cache_operand({name}, {', '.join(axes)})" for name, axes in cached.items()]
    steps += [
        f"io, i1 = {stage}.split({rows}, {height * teams[0]})",
        f"iw, i2 = {stage}.split(i1, {height})",
        f"jo, j1 = {stage}.split({columns}, {width * teams[1]})",
        f"jw, j2 = {stage}.split(j1, {width})",
        f"ko, k1 = {stage}.split({terms}, {chunk})",
        *team.steps(stage, "i2", "j2", "k1", [*outer, "io", "jo", "iw", "jw", "ko"]),
        f"team = {stage}.fuse(iw, jw)",
        f'{stage}.bind(team, "threadIdx.y")',
    ]
    # A loop of tiles that no block is bound to starts the pipeline again at each step.
    blocks = zip(["io", "jo", *outer], "xyz", strict=False)
    steps += [f'{stage}.bind({loop}, "blockIdx.{axis}")' for loop, axis in blocks if random.random() < 0.85]
    for name, axes in cached.items():
        own = fill if (is_plain or fill["fill"] == "threads") and random.random() < 0.85 else {}
        layouts = ["swizzle()"] * 6 + ["", f"layout({', '.join(axes)}, pad={random.choice([2, 8])})"]
        layout = "swizzle()" if (name, team.rows) == ("B", 64) else random.choice(layouts)
        steps += filled(f"{name}S", f"{stage}, ko", axes, vector=random.choice([1, 2, 8, 8]), layout=layout, **own)
    return steps


def _text(steps):
    return "".join(f"{step}\n" for step in steps)


def _matmul(random):
    dtype, batch = random.choice(["f16", "bf16"]), ["b"] * (random.random() < 0.25)
    operands = {"A": batch + random.sample("ik", 2), "B": batch * random.randint(0, 1) + random.sample("kj", 2)}
    forms = {name: random.choice(_FACTORS) for name in operands}
    factors = [forms[name].format(f"{name}[{', '.join(axes)}]") for name, axes in operands.items()]
    shapes = [f"{name}: {dtype}[{', '.join(_SIZES[axis] for axis in axes)}]" for name, axes in operands.items()]
    point, stage = ", ".join([*batch, "i", "j"]), "C"
    lines = [f"C[{point}] = sum({' * '.join(random.sample(factors, 2))} for k in {random.choice(_TERMS)})"]
    axes, steps = [*batch, "i", "j"], []
    if random.random() < 0.4:
        axes = batch + random.sample("ij", 2)
        lines.append(f"Y[{', '.join(axes)}] = {random.choice(_EPILOGUES).format(f'C[{point}]')}")
        shapes, steps, stage = [*shapes, "Bias: f32[N]"], ["Y.absorb(C)"], "Y"
    result = f"{random.choice([dtype, 'f32', 'f32'])}[{', '.join(_SIZES[axis] for axis in axes)}]"
    source = "\n    ".join([f"def product({', '.join(shapes)}) -> {result}:", *lines, f"return {stage}\n"])
    sizes = {"M": _size(random, 140), "N": _size(random, 72), "K": _size(random, 150)} | ({"T": 2} if batch else {})
    steps += _tiled(random, stage, "ijk", operands, batch, is_plain=set(forms.values()) == {"{}"})
    return Case(source, sizes, tuple(sizes), schedule=_text(steps))


def _convolution(random):
    dtype, stride = random.choice(["f16", "bf16"]), random.choice([1, 1, 2])
    filters, point = random.choice([("R, R, C, K", "r, s, c, k"), ("K, R, R, C", "k, r, s, c")])
    pixel = f"n, {stride} * h + r, {stride} * w + s, c"
    shape = f"N, H // {stride}, W // {stride}, K"
    source = f"""def convolution(A: {dtype}[N, H, W, C], B: {dtype}[{filters}]) -> f32[{shape}]:
    P[n, h, w, c] = A[n, h - 1, w - 1, c] if 1 <= h <= H and 1 <= w <= W else 0
    Sums[n, h, w, k] = sum(P[{pixel}] * B[{point}] for r in range(R) for s in range(R) for c in range(C))
    Y[n, h, w, k] = max(Sums[n, h, w, k], 0)
    return Y
"""
    sizes = {"N": random.randint(1, 2), "H": random.randint(2, 9), "W": random.randint(2, 9), "R": random.randint(1, 3)}
    sizes |= {"C": _size(random, 16), "K": _size(random, 40)}
    operands = {"A": ["i", "terms"], "B": ["terms", "k"] if point[0] == "r" else ["k", "terms"]}
    steps = ["P.inline()", "Y.absorb(Sums)", "i = Y.fuse(n, h, w)", "terms = Y.fuse(r, s, c)"]
    steps += _tiled(random, "Y", ("i", "k", "terms"), operands, is_plain=False)
    return Case(source, sizes, tuple(sizes), schedule=_text(steps))


def attention_source(dtype="f16", keys="range(L)", score="{}"):
    return f"""def attention(Q: {dtype}[T, M, D], K: {dtype}[T, L, D], V: {dtype}[T, L, D]) -> {dtype}[T, M, D]:
    Dot[b, i, j] = sum(Q[b, i, d] * K[b, j, d] for d in range(D))
    S[b, i, j] = {score.format("Dot[b, i, j] * 0.125")}
    Top[b, i] = max(S[b, i, k] for k in {keys})
    E[b, i, j] = exp(S[b, i, j] - Top[b, i])
    Total[b, i] = sum(E[b, i, k] for k in {keys})
    Mix[b, i, d] = sum({dtype}(E[b, i, k]) * V[b, k, d] for k in {keys})
    O[b, i, d] = Mix[b, i, d] / Total[b, i]
    return O
"""


def attention_schedule(rows, depth, keys, teams=1, **fill):
    """`rows` are those of the instruction, and `depth` is a multiple of 16 that holds D."""
    scores, mix = [Team(rows, 8 if rows == 16 else columns) for columns in (keys, depth)]
    steps = ["S.inline()", "O.absorb(Mix)", "KS = Dot.cache_operand(K, b, j, d)", "VS = O.cache_operand(V, b, k, d)"]
    steps += [f"ko, k1 = O.split(k, {keys})", "O.online(Top, ko)"]
    steps += [f"io, i1 = O.split(i, {teams * rows})", f"iw, i2 = O.split(i1, {rows})"]
    steps += mix.steps("O", "i2", "d", "k1", ["b", "io", "iw", "ko"])
    steps += ['O.bind(b, "blockIdx.y")', 'O.bind(io, "blockIdx.x")', 'O.bind(iw, "threadIdx.y")']
    steps += ["Dot.compute_at(O, ko)", *[f'{name}.store_in("local")' for name in ("Dot", "Top", "E", "Total")]]
    steps += [
        *scores.steps("Dot", "i", "j", "d"),
        "Top.distribute(i, k)",
        "E.distribute(i, j)",
        "Total.distribute(i, k)",
    ]
    return _text([*steps, *filled("KS", "O, ko", "bjd", **fill), *filled("VS", "O, ko", "bkd", **fill)])


def random_softmax(random, seed):
    """For a CPU, in blocks of a few keys, some of which may be wholly masked."""
    keys = random.choice([*_MASKS, "range(L) if k > i", "range(L) if K[b, k, 0] > 0", "range(2, L)"])
    source = attention_source(random.choice(["f32", "f32", "f16"]), keys, random.choice(_SCORES).replace("20", "3"))
    sizes = {
        "T": random.randint(1, 2),
        "M": random.randint(1, 12),
        "L": random.randint(0, 19),
        "D": random.randint(1, 9),
    }
    steps = ["O.absorb(Mix)", random.choice(["S.inline()"] * 3 + ["S.absorb(Dot)"])]
    steps += [f"ko, ki = O.split(k, {random.randint(1, 8)})", "O.online(Top, ko)"]
    steps += [f"io, ii = O.split(i, {random.randint(1, 5)})"]
    steps += [f"O.reorder(b, io, ko, {', '.join(random.sample(['ii', 'ki', 'd'], 3))})"]
    symbolic = tuple(name for name in sizes if random.random() < 0.3)
    return Case(source, sizes, symbolic, schedule=_text(steps), seed=seed)


def _attention(random):
    source = attention_source(random.choice(["f16", "bf16"]), random.choice(_MASKS), random.choice(_SCORES))
    depth = random.choice([16, 32])
    sizes = {"T": random.randint(1, 2), "M": _size(random, 100), "L": _size(random, 100)}
    sizes["D"] = depth - random.choice([0, 0, 3, 8])
    rows, keys = random.choice([16, 64]), random.choice([16, 32, 64])
    schedule = attention_schedule(rows, depth, keys, random.randint(1, 2), **_random_fill(random))
    return Case(source, sizes, ("T", "M", "L"), ranges=dict.fromkeys("QK", (-2, 2)), schedule=schedule)
