"""The schedules that the tuner writes for tensor cores. `--gpu-samples 20` takes 20 of each operator."""

import re
from dataclasses import dataclass, replace
from random import Random

import pytest

from loopwright_compiler import compile_kernel, lower_to_text, specialize, translate_schedule
from loopwright_compiler.ir.stmt import Allocate, Launch, statements
from loopwright_compiler.language import canonical_source
from loopwright_compiler.simulator import lower_for_simulator, simulate
from loopwright_runtime.host import resolve_target
from loopwright_runtime.kernel import Kernel
from loopwright_tuner import default_schedule, write_schedule
from loopwright_tuner.options import likeness
from loopwright_tuner.search import Search
from tests.compiler.codegen.gpu.support import report_of_ptxas
from tests.compiler.support import example, parsed, problem_of
from tests.gpu.checking import CASES
from tests.tuner.test_sketch import assert_kernel_right

A100, H100, T4 = [resolve_target(f"cuda:sm_{capability}") for capability in (80, 90, 75)]


@dataclass(frozen=True)
class Operator:
    """Schedules are written for the `large` sizes too, and run at the `small` ones, which no tile divides."""

    source: str
    large: dict
    small: dict
    constant: tuple = ()

    def at(self, sizes):
        return problem_of(self.source, sizes, self.constant)


def product(left="A[i, k]", right="B[k, j]", inputs="A: f16[M, K], B: f16[K, N]", small=(37, 24, 136), constant=()):
    source = f"def product({inputs}) -> f32[M, N]:\n C[i, j] = sum({left} * {right} for k in range(K))\n return C"
    return Operator(source, dict.fromkeys("MNK", 2048), dict(zip("MNK", small, strict=True)), constant)


def attention(source, depth=24, keys=75):
    return Operator(source, {"B": 96, "L": 1024, "D": depth}, {"B": 1, "L": keys, "D": depth})


ATTENTION = example("attention_f16.op")
SCALE = "rsqrt(f32(D))"
CROSS = ATTENTION.replace("K: f16[B, L, D], V: f16[B, L, D]", "K: f16[B, N, D], V: f16[B, N, D]").replace("(L)", "(N)")
CHANNELS_LAST = """def strided(X: bf16[N, 2 * H + 1, 2 * W + 1, C], F: bf16[3, 3, C, K]) -> bf16[N, H, W, K]:
    Y[n, y, x, k] = sum(
        X[n, 2 * y + r, 2 * x + s, c] * F[r, s, c, k] for r in range(3) for s in range(3) for c in range(C)
    )
    return Y
"""
BROADCAST = """def heads(A: f16[B, H, M, K], W: f16[H, N, K], Rest: f32[B, N, H, M]) -> f32[B, N, H, M]:
    S[b, h, i, j] = sum(A[b, h, i, k] * W[h, j, k] for k in range(K))
    Y[b, j, h, i] = S[b, h, i, j] + Rest[b, j, h, i]
    return Y
"""
TWO_LAYERS = """def layers(X: f16[M, K], Up: f16[N, K], Gate: f16[N, K], Down: f16[K, N]) -> f16[M, K]:
    G[i, j] = sum(X[i, k] * Gate[j, k] for k in range(K))
    H[i, j] = f16(sum(X[i, k] * Up[j, k] for k in range(K)) * sigmoid(G[i, j]))
    Y[i, k] = sum(H[i, j] * Down[k, j] for j in range(N))
    return Y
"""
GROUPED = """def grouped(
    Q: bf16[B, L, 4, D], K: bf16[B, S, 2, D], V: bf16[B, S, 2, E], Mask: bool[B, S]
) -> f32[B, L, 4, E]:
    Dot[b, h, i, j] = sum(Q[b, i, h, d] * K[b, j, h // 2, d] for d in range(D))
    Score[b, h, i, j] = Dot[b, h, i, j] * rsqrt(f32(D)) if Mask[b, j] else -inf
    Top[b, h, i] = max(Score[b, h, i, k] for k in range(S))
    Shift[b, h, i] = 0 if Top[b, h, i] == -inf else Top[b, h, i]
    W[b, h, i, j] = exp(Score[b, h, i, j] - Shift[b, h, i])
    Total[b, h, i] = sum(W[b, h, i, k] for k in range(S))
    Y[b, i, h, e] = sum(bf16(W[b, h, i, k]) * V[b, k, h // 2, e] for k in range(S)) / max(Total[b, h, i], 1)
    return Y
"""
IMAGES = {"N": 32, "C": 64, "K": 64, "H": 56, "W": 56}

MAIN = {
    "matmul": replace(product(), source=example("matmul_f16.op")),
    "dense_gelu": replace(product(constant=("W", "Bias")), source=example("dense_gelu_f16.op")),
    "convolution": Operator(example("conv_relu_f16.op"), IMAGES, {"N": 2, "C": 8, "K": 19, "H": 5, "W": 7}, ("F",)),
    "attention": attention(ATTENTION),
}
OTHERS = {
    "transposed": product("A[k, i]", "B[j, k]", "A: f16[K, M], B: f16[N, K]", (40, 21, 72)),
    "odd rows": replace(product(small=(19, 21, 35), constant=("B",)), large={"M": 1000, "N": 1001, "K": 999}),
    "rounded": product("bf16(A[i, k])", inputs="A: f32[M, K], B: bf16[K, N]"),
    "quantized": product(right="f32(B[k, j])", inputs="A: bf16[M, K], B: i8[K, N]"),
    "long": replace(product(small=(17, 24, 648)), large={"M": 64, "N": 64, "K": 4096}),
    "channels last": Operator(CHANNELS_LAST, IMAGES, {"N": 3, "C": 8, "K": 24, "H": 3, "W": 5}),
    "broadcast": Operator(
        BROADCAST, {"B": 8, "H": 12, "M": 512, "N": 64, "K": 64}, {"B": 2, "H": 2, "M": 19, "N": 17, "K": 24}
    ),
    "two layers": Operator(TWO_LAYERS, {"M": 512, "K": 768, "N": 3072}, {"M": 19, "K": 24, "N": 40}, ("Up", "Down")),
    "causal": attention(example("causal_attention_f16.op")),
    "causal by score": attention(ATTENTION.replace(SCALE, f"{SCALE} if j <= i else -inf")),
    "odd heads": attention(ATTENTION, depth=13, keys=21),
    "deep heads": attention(ATTENTION, depth=160, keys=19),
    "grouped heads": Operator(
        GROUPED, {"B": 8, "L": 512, "S": 512, "D": 32, "E": 16}, {"B": 1, "L": 17, "S": 41, "D": 32, "E": 16}
    ),
}
OPERATORS = MAIN | OTHERS

FORMS = {"mma": ("mma", "threads"), "wgmma": ("wgmma", "threads"), "bulk": ("wgmma", "bulk")}
FORMS |= {"producer": ("wgmma", "producer"), "mma producer": ("mma", "producer")}
FEW = [("matmul", "mma", 1), ("matmul", "producer", 3), ("dense_gelu", "wgmma", 2), ("convolution", "bulk", 1)]
FEW += [("attention", "mma", 0), ("attention", "producer", 1)]
"""The samples that an ordinary run also gives to the device."""


def pytest_generate_tests(metafunc):
    count = metafunc.config.getoption("gpu_samples") or len(FORMS) * metafunc.config.getoption("thorough")
    points = [(name, [*FORMS][number % len(FORMS)], number) for number in range(count) for name in OPERATORS]
    test = metafunc.function.__name__
    if test.endswith("simulator"):
        points += [*FEW, *[(name, "mma", 0) for name in OTHERS]]
    elif test.endswith("device"):
        points += FEW
    if "number" in metafunc.fixturenames:
        metafunc.parametrize(("name", "form", "number"), list(dict.fromkeys(points)) or [("matmul", "producer", 0)])


def write_sample(problem, form, number, target):
    """Sample 0 takes the model's choices."""
    random, wanted = Random(f"{problem.operator.name} {number}"), "instruction={} fill={}".format(*FORMS[form])

    def choose(knob):
        if knob.name.endswith(".cores"):
            return max(range(knob.count), key=lambda rank: likeness(knob.options[rank], wanted) + is_alike(knob, rank))
        is_free = number and not knob.name.endswith(".tensorize")
        return random.randrange(knob.count) if is_free and random.random() < 0.6 else 0

    def is_alike(knob, rank):
        return knob.options[rank].split()[0] == wanted.split()[0]

    return write_schedule(problem, target, choose)


def sample(name, form, number, target=H100):
    """Odd ones are drawn for the large sizes."""
    operator = OPERATORS[name]
    return write_sample(operator.at(operator.large if number % 2 else operator.small), form, number, target)


def assert_spills_nothing(artifact, tmp_path):
    report = report_of_ptxas(artifact, tmp_path)
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}, report
    assert "C7510" not in report, report


def test_samples_are_right_in_the_simulator(name, form, number):
    problem, schedule = OPERATORS[name].at(OPERATORS[name].small), sample(name, form, number)
    assert 'tensorize(row, "' + FORMS[form][0] in schedule
    assert_kernel_right(simulate(problem, schedule), problem, schedule)


def test_samples_assemble_and_are_right_on_the_device(gpu, tmp_path, name, form, number):
    problem, target = OPERATORS[name].at(OPERATORS[name].small), resolve_target("cuda")
    schedule = sample(name, form, number, target)
    artifact = compile_kernel(problem, schedule, target)
    assert_kernel_right(Kernel(artifact), problem, schedule)
    report_of_ptxas(artifact, tmp_path)
    if (name, form, number) in FEW and target.isa is H100.isa:
        assert f"\t{FORMS[form][0]}." in artifact.ptx
        assert ("cp.async.bulk.tensor" in artifact.ptx) == (FORMS[form][1] != "threads")


def test_samples_at_full_size_spill_nothing(tmp_path, name, form, number):
    operator = OPERATORS[name]
    schedule = write_sample(operator.at(operator.large), form, number, H100)
    assert_spills_nothing(compile_kernel(operator.at(operator.large), schedule, H100), tmp_path)


@pytest.mark.parametrize("target", [A100, H100], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize("case", ["matmul_f16", "attention_f16"])
def test_the_defaults_use_tensor_cores_and_spill_nothing(case, target, tmp_path):
    problem = CASES[case].problem
    artifact = compile_kernel(problem, default_schedule(problem, target), target)
    assert all(word in artifact.ptx for word in ("mma.sync", "ldmatrix", "cp.async.cg"))
    assert_spills_nothing(artifact, tmp_path)


@pytest.mark.parametrize("name", ["attention", "causal", "causal by score", "grouped heads"])
def test_attention_is_one_launch_that_stores_no_scores(name):
    problem = OPERATORS[name].at(OPERATORS[name].large)
    nest = list(statements(lower_for_simulator(problem, default_schedule(problem, H100)).run.body))
    allocations = [part for part in nest if isinstance(part, Allocate)]
    assert sum(isinstance(part, Launch) for part in nest) == 1
    assert {part.buffer.name for part in allocations if part.scope in ("global", "shared")} == {
        f"{source}_tile" for source in "QKV"
    }


@pytest.mark.parametrize(
    ("source", "given", "sizes", "has_cores"),
    [
        (CROSS, "BLND", {"L": 16, "N": 1, "D": 16}, True),
        (CROSS.replace("range(N)", "range(N) if k <= i + N - L"), "BD", {"L": 21, "N": 13, "D": 16}, True),
        (ATTENTION, "BL", {"L": 9, "D": 72}, True),
        (ATTENTION.replace("f16(E[b, i, k])", "E[b, i, k]"), "BLD", {"L": 17, "D": 16}, False),
    ],
    ids=["one key", "last query sees all", "open depth", "weights in f32"],
)
def test_unusual_attention_is_one_launch_too(source, given, sizes, has_cores):
    sizes = sizes | {"B": 1}
    problem = problem_of(source, {name: sizes[name] for name in given})
    schedule = default_schedule(problem, H100)
    assert (schedule.count("blockIdx"), "tensorize" in schedule) == (1, has_cores)
    assert_kernel_right(simulate(problem, schedule), problem, schedule, sizes)


@pytest.mark.parametrize(
    ("source", "given", "sizes", "has_producer"),
    [
        (GROUPED, "DE", {"B": 1, "L": 17, "S": 41, "D": 16, "E": 16}, True),
        (ATTENTION.replace("range(L)", "range(L) if k >= 5"), "BLD", {"B": 1, "L": 41, "D": 16}, False),
    ],
    ids=["open batches of heads", "first keys left out"],
)
def test_hoppers_forms_are_offered_where_they_can_work(source, given, sizes, has_producer):
    problem = problem_of(source, {name: sizes[name] for name in given})
    schedule = write_sample(problem, "producer", 0, H100)
    assert ('fill="producer"' in schedule) == has_producer
    assert_kernel_right(simulate(problem, schedule), problem, schedule, sizes)


def test_the_search_starts_with_the_forms_that_only_hopper_has():
    search = Search(CASES["matmul_f16"].problem, H100)
    default, *others = [search.propose().schedule for _ in range(4)]
    assert "wgmma" not in default
    assert all("wgmma" in schedule for schedule in others)
    assert 'fill="producer"' in others[0]


@pytest.mark.parametrize(
    ("source", "sizes", "numerics", "target"),
    [
        (example("matmul_f16.op"), dict.fromkeys("MNK", 512), "default", T4),
        (example("matmul_f16.op"), dict.fromkeys("MNK", 512), "fixed", H100),
        (example("matmul_f16.op"), {"M": 1, "N": 512, "K": 512}, "default", H100),
        (example("matmul.op"), dict.fromkeys("MNK", 512), "default", H100),
        (example("depthwise.op").replace("f32", "f16"), IMAGES, "default", H100),
    ],
    ids=["sm_75", "fixed numerics", "one row", "f32", "depthwise"],
)
def test_where_tensor_cores_cannot_help_they_are_left_out(source, sizes, numerics, target):
    sizes = {name: size for name, size in sizes.items() if f"{name}, " in source or f"{name}]" in source}
    assert "tensorize" not in default_schedule(specialize(parsed(source), sizes, (), numerics), target)


@pytest.mark.parametrize(
    ("name", "given", "other"),
    [
        ("matmul", {}, {"M": 3, "N": 7, "K": 0}),
        ("dense_gelu", {"M": (1, 300), "N": 24, "K": 136}, {"M": 2}),
        ("convolution", {"C": 8, "K": 19}, {"N": 1, "H": 1}),
        ("causal", {"D": 24}, {"B": 2, "L": 1}),
    ],
)
def test_sizes_may_be_open_or_have_a_range(name, given, other):
    operator = OPERATORS[name]
    problem = operator.at(given)
    schedule = default_schedule(problem, H100)
    assert "tensorize" in schedule
    assert_kernel_right(simulate(problem, schedule), problem, schedule, operator.small, operator.small | other)


@pytest.mark.parametrize("name", ["matmul", "attention"])
def test_the_example_schedules_are_right(name):
    problem, schedule = OPERATORS[name].at(OPERATORS[name].small), example(f"{name}_f16.cuda.schedule")
    assert_kernel_right(simulate(problem, schedule), problem, schedule)


@pytest.mark.parametrize("name", ["convolution", "attention"])
def test_a_schedule_survives_other_names(name):
    operator, canonical = OPERATORS[name], canonical_source(OPERATORS[name].source)
    schedule = translate_schedule(sample(name, "mma", 1), parsed(operator.source), parsed(canonical))
    assert "mma_m16n8k16(" in lower_to_text(problem_of(canonical, operator.small, operator.constant), schedule, H100)
