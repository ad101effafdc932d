"""The online softmax: against the reference, and against plain loops where results are not finite."""

from importlib.resources import files

import numpy as np
import pytest

from loopwright_compiler import lower_to_text, specialize
from loopwright_compiler.ir.stmt import Allocate, statements
from loopwright_compiler.reference import find_mismatch
from loopwright_compiler.schedule.rename import translate_schedule
from loopwright_compiler.simulator import lower_for_simulator
from loopwright_runtime.errors import ScheduleError
from tests.compiler.schedule.attentions import FORMS, GROUPED, SIZES, arguments_for, attention, with_special_values
from tests.compiler.support import AVX2, either_way, example, native, nest, parsed, problem_of, simulated

BLOCKS = """
O.absorb(Mix)
ko, ki = O.split(k, 8)
O.online(Top, ko)
Score.compute_at(O, ko)
Dot.compute_at(O, ko)
"""
ROWS = f"{BLOCKS}io, ii = O.split(i, 4)\n"
IN_REGISTERS = f"{ROWS}O.reorder(b, io, ko, ki, ii, c)\nO.unroll(ii)\nO.vectorize(c, 16)\nTop.vectorize(k)\n"
IN_MEMORY = f"{ROWS}O.reorder(b, io, ko, ii, ki, c)\nO.parallel(io)\nO.vectorize(c)\nTop.vectorize(i)\n"
LAUNCH = f'{ROWS}O.bind(b, "blockIdx.y")\nO.bind(io, "blockIdx.x")\n'
SHARED_KEYS = 'KS = K.cache_read("shared")\nKS.compute_at(O, ko)\nKS.cooperate(i1)\n'

SCHEDULES = {
    "a point at a time": BLOCKS,
    "blocks outermost": f"{BLOCKS}O.reorder(ko, b, i, c, ki)",
    "terms in lanes": f"{BLOCKS}O.reorder(ko, c)\nO.vectorize(ki, 4)\nE.inline()",
    "terms in lanes, in registers": f"{BLOCKS}O.vectorize(ki, 4)\nTotal.vectorize(k)",
    "fused rows": f"{BLOCKS}row = O.fuse(b, i)\nro, ri = O.split(row, 5)\nO.reorder(ro, ko, ki, ri, c)\nO.parallel(ro)",
    "a thread for each row": f'{LAUNCH}O.reorder(ko, c)\nO.bind(ii, "threadIdx.x")\n{SHARED_KEYS}KS.pipeline(2)',
    "threads by themselves": f'{LAUNCH}O.reorder(ko, c)\nO.bind(ii, "threadIdx.x")',
    "threads inside the blocks": f'{LAUNCH}O.reorder(ko, ii, c)\nO.bind(ii, "threadIdx.y")\nO.bind(c, "threadIdx.x")\n'
    'Top.bind(i, "threadIdx.y")\nTop.bind(k, "threadIdx.x")',
    "terms across threads": f'{LAUNCH}O.reorder(ko, c)\nO.bind(ii, "threadIdx.y")\nO.bind(ki, "threadIdx.x")\n'
    'Total.bind(k, "threadIdx.x")',
}


def on_tensor_cores(instruction="mma_m16n8k16", rows=16):
    def tiles(stage, columns, terms, outer=""):
        return f"""
jm, ji = {stage}.split({columns}, 8)
km, kj = {stage}.split({terms}, 16)
{stage}.reorder({outer}km, jm, ii, ji, kj)
{stage}.unroll(km)
{stage}.unroll(jm)
{stage}.tensorize(ii, "{instruction}")
"""

    def operand(stage, rows, columns):
        return f"""
{stage}.compute_at(O, ko)
{stage}.store_in("shared")
across, chunk = {stage}.split({columns}, 8)
{stage}.layout(b, across, {rows}, chunk)
e = {stage}.fuse(b, {rows}, across, chunk)
{stage}.cooperate(e)
{stage}.pipeline(2)
"""

    return f"""
O.absorb(Mix)
VS = O.cache_operand(V, b, k, c)
ko, ki = O.split(k, 16)
O.online(Top, ko)
Score.inline()
Dot.compute_at(O, ko)
KS = Dot.cache_operand(K, b, j, d)
io, i1 = O.split(i, {2 * rows})
iw, ii = O.split(i1, {rows})
{tiles("O", "c", "ki", "ko, ")}
O.bind(b, "blockIdx.y")
O.bind(io, "blockIdx.x")
O.bind(iw, "threadIdx.y")
b, ii, j = Dot.axes
{tiles("Dot", "j", "d")}
Top.distribute(i, k)
E.distribute(i, j)
Total.distribute(i, k)
{operand("KS", "j", "d")}
{operand("VS", "k", "c")}
"""


def check(source, kernel, arguments):
    got = kernel(**arguments)
    assert find_mismatch(parsed(source), {}, arguments, got) is None
    return got


def check_with_special_values(source, kernel, sizes=SIZES):
    """The reference admits anything where rounding decides between NaN and a number, so plain loops judge that."""
    arguments = arguments_for(source, sizes)
    check(source, kernel, arguments)
    arguments = with_special_values(arguments)
    got, plain = kernel(**arguments), native(source, "", sizes)(**arguments)
    assert not np.isfinite(plain).all()
    np.testing.assert_allclose(got, plain, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("form", [form for form in FORMS if not form.startswith(("normalised", "reciprocal"))])
def test_the_forms_that_users_write(form):
    check_with_special_values(FORMS[form], native(FORMS[form], IN_REGISTERS, SIZES))


@pytest.mark.parametrize("form", ["normalised", "normalised f16", "reciprocal"])
def test_a_division_by_the_total_moves_behind_the_sum(form):
    source = FORMS[form]
    kernel, arguments = native(source, IN_REGISTERS, SIZES), arguments_for(source)
    assert np.isfinite(check(source, kernel, arguments)).all()
    check(source, kernel, with_special_values(arguments))


@pytest.mark.parametrize("form", ["plain", "causal by the range", "mask on the terms"])
def test_symbolic_sizes_and_empty_ranges(form):
    source = FORMS[form]
    kernel = native(source, IN_MEMORY)
    for changes in ({}, {"S": 0}, {"S": 8, "L": 1}, {"D": 0}, {"C": 0}):
        check(source, kernel, arguments_for(source, SIZES | changes))


@pytest.mark.parametrize("name", SCHEDULES)
def test_any_order_of_loops_and_any_threads(name):
    source, sizes = FORMS["window"], SIZES | {"C": 5}
    build = simulated if "bind" in SCHEDULES[name] else native
    check_with_special_values(source, build(source, SCHEDULES[name], sizes), sizes)


@pytest.mark.parametrize(
    ("keys", "schedule"),
    [("range(S)", on_tensor_cores()), ("range(min(i + 1, S))", on_tensor_cores("wgmma_m64n8k16", 64))],
    ids=["mma", "causal wgmma"],
)
def test_on_tensor_cores_all_but_the_operands_is_in_registers(keys, schedule):
    source = attention(dtype="f16", term="f16(E[b, i, k]) * V[b, k, c]", keys=keys)
    check_with_special_values(source, simulated(source, schedule, SIZES))
    body = statements(lower_for_simulator(problem_of(source, SIZES), schedule).run.body)
    assert {s.buffer.name for s in body if isinstance(s, Allocate) and s.scope in ("shared", "global")} == {"KS", "VS"}


def test_grouped_queries_with_their_heads_side_by_side():
    schedule = "O.absorb(O_0)\nko, ki = O.split(k, 8)\nO.online(Top, ko)\nO.reorder(ko, ki, c)\nScore.compute_at(O, ko)"
    sizes = {name: SIZES[name] for name in "LSDC"}
    check(GROUPED, native(GROUPED, schedule, sizes), arguments_for(GROUPED))


@pytest.mark.parametrize("name", ["attention", "causal_attention", "masked_attention", "padded_attention"])
def test_the_library(name):
    source = files("loopwright_runtime").joinpath(f"library/{name}.op").read_text()
    schedule = "Y.absorb(Y_0)\nko, ki = Y.split(k, 8)\nY.online(Top, ko)\nScore.compute_at(Y, ko)"
    check(source, native(source, schedule), arguments_for(source, SIZES | {"H": 2}))


LOG_SUM_EXP = """
def log_sum_exp(X: f32[M, N]) -> f32[M]:
    Top[i] = max(X[i, k] for k in range(N))
    Total[i] = sum(exp(X[i, k] - Top[i]) for k in range(N))
    Y[i] = Top[i] + log(Total[i])
    return Y
"""


@either_way
@pytest.mark.parametrize("source", [LOG_SUM_EXP, example("softmax.op")], ids=["log-sum-exp", "softmax"])
def test_later_stages_read_the_final_maximum(build, source):
    kernel = build(source, "ko, ki = Total.split(k, 8)\nTotal.online(Top, ko)\nTotal.vectorize(ki)")
    x = np.random.default_rng(0).normal(size=(7, 29)).astype(np.float32) * np.arange(29, dtype=np.float32)
    x[0], x[1, :20], x[2, 9], x[3, 9], x[4] = -np.inf, -np.inf, np.inf, np.nan, np.finfo(np.float32).min
    for columns in (29, 0):
        check(source, kernel, {"X": x[:, :columns].copy()})


def test_no_buffer_grows_with_the_keys_and_no_block_lies_past_the_diagonal():
    text = nest(FORMS["causal by a condition"], IN_REGISTERS, SIZES | {"L": 800, "S": 1000})
    assert "1000" not in text
    assert "for ko in range(io // 2 + 1)" in text.replace("(io + 1) // 2", "io // 2")


def test_a_schedule_follows_its_operator_to_other_names():
    source = FORMS["plain"].replace("Top", "Peak").replace("k]", "n]").replace("k,", "n,").replace("k in", "n in")
    assert "O.online(Peak, ko)" in translate_schedule(BLOCKS, parsed(FORMS["plain"]), parsed(source))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"term": "E[b, i, k] * E[b, i, k]"}, "depends on Top too"),
        ({"term": "E[b, i, k] + V[b, k, c]"}, "must be linear"),
        ({"term": "V[b, k, c] / E[b, i, k]"}, "depends on Top too"),
        ({"term": "E[b, i, k] * Top[b, i]"}, "depends on Top too"),
        ({"term": "E[b, i, k] / (Total[b, i] - 1)"}, "not the weights' total"),
        ({"term": "f16(E[b, i, k] * V[b, k, c])"}, "might overflow"),
        ({"term": "V[b, k, c]"}, "do not depend on Top"),
        ({"term": "E[b, i, S - 1 - k]"}, "but that is the maximum of"),
        ({"term": "E[b, k % L, k]"}, "changes with k"),
        ({"weight": "exp(Dot[b, i, j] - Top[b, i])"}, "but that is the maximum of"),
        ({"shift": "Top[b, i] + 1"}, "must be linear"),
        ({"shift": "0 if Top[b, i] == inf else Top[b, i]"}, "must be linear"),
        ({"mixed": "range(S - 1)"}, "cover different terms"),
        ({"mixed": "range(S) if k % 2"}, "cover different terms"),
        ({"term": "E[b, i, k] if V[b, k, c] > 0 else 0"}, "cover different terms"),
        ({"finish": "/ Total[b, 0]"}, "another row"),
        ({"more": "Low[b, i] = min(E[b, i, k] for k in range(S))", "finish": "* Low[b, i]"}, "must be a sum"),
    ],
)
def test_a_sum_that_rescaling_would_change_is_refused(changes, cause):
    with pytest.raises(ScheduleError, match=cause) as raised:
        nest(attention(**changes), BLOCKS)
    assert raised.value.line == 4


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [
        ("O.online(Top, i)", "absorb its weighted sum"),
        ("ko, ki = Mix.split(k, 8)\nMix.online(Top, ko)", "also needed outside"),
        ("ko, ki = Mix.split(k, 8)\nMix.online(Total, ko)", "must be just max"),
        ("ko, ki = Mix.split(k, 8)\nMix.online(Q, ko)", "is an input"),
        (BLOCKS.replace("Top, ko", "Top, ki"), "must count blocks"),
        (BLOCKS.replace("8", "nparts=2"), "must count blocks"),
        (f"{BLOCKS}O.reorder(ki, ko)", "outermost reduction loop"),
        (f"{BLOCKS}k0, k1 = O.split(ko, 2)", "outermost reduction loop"),
        (f"{BLOCKS}O.vectorize(ko)", "outermost reduction loop"),
        (f"{BLOCKS}O.reorder(ko, i)\nO.parallel(i)", "lie outside it"),
        (f'{BLOCKS}W = O.cache_write("local")', "apply that step first"),
        (f"{BLOCKS}P = O.rfactor(ki)", "apply that step first"),
        (f"{BLOCKS}Top.compute_root()", "is carried"),
        (f"{BLOCKS}Total.inline()", "is carried"),
        (f"{BLOCKS}k0, k1 = Total.split(k, 4)\nP = Total.rfactor(k1)", "is carried"),
        (f"{BLOCKS}E.store_at(O, i)", "cannot be stored further out"),
        (f"{BLOCKS}E.compute_at(O, i)", "computed outside"),
        (f"{BLOCKS}Shift.vectorize(i)", "inlined Shift"),
        (f"{BLOCKS}O.online(Top, ko)", "already takes"),
        (f'{LAUNCH}O.bind(ii, "vthread")', "virtual threads"),
    ],
)
def test_a_schedule_that_would_break_the_blocks_is_refused(schedule, cause):
    with pytest.raises(ScheduleError, match=cause) as raised:
        simulated(FORMS["plain"], schedule, SIZES)
    assert raised.value.line


def test_fixed_numerics_refuse_it():
    with pytest.raises(ScheduleError, match="fixed numerics"):
        lower_to_text(specialize(parsed(FORMS["plain"]), {}, (), "fixed"), BLOCKS, AVX2)
