"""Generated inputs suit the operator, and what a job says about them is obeyed or refused."""

import io

import ml_dtypes
import numpy as np
import pytest

from loopwright_compiler.language import parse_operator
from loopwright_compiler.reference import evaluate
from loopwright_runtime.errors import TuningError
from loopwright_workers.checking import Checker, Hints, load_samples, validate_hints

SIZES = {"V": 100, "N": 500}


def operator_of(signature, *lines):
    return parse_operator(f"def f{signature}:\n    " + "\n    ".join(lines) + "\n    return Y")


def inputs_for(operator, sizes=SIZES, hints=None):
    """The generated inputs, after the whole of the reference has run on them."""
    arguments = Checker(operator, sizes, hints).arguments
    evaluate(operator, sizes, arguments)
    return arguments


def winner_inputs(checker, operator, sizes):
    seen = []
    outputs = [np.empty_like(result) for result in evaluate(operator, sizes, checker.arguments)]

    def run(arguments):
        seen.append(arguments)
        outputs[0][...] = evaluate(operator, sizes, arguments)[0]

    assert checker.check_winner(run, outputs).fault is None
    return seen


@pytest.mark.parametrize(
    ("lines", "low", "high"),
    [
        (["Y[i] = T[I[i]]"], 0, 99),
        (["Y[i] = T[I[i] - 1]"], 1, 100),
        (["Y[i] = T[-I[i]]"], -99, 0),
        (["Y[i] = T[2 * I[i] + 1]"], 0, 49),
        (["Y[i] = T[I[i] // 4]"], 0, 399),
        (["Y[i] = sum(T[I[i] + k] for k in range(8))"], 0, 92),
        (["J[i] = I[i] + 10", "Y[i] = T[J[i]]"], -10, 89),
        (["S[v] = T[v + 1] - T[v]", "Y[i] = S[I[i]]"], 0, 98),
        (["Y[i] = sum(T[k] for k in range(I[i]))"], 0, 100),
        (["Y[i] = sum(T[k] for k in range(V) if k < I[i])"], -12, 111),
        (["Y[i] = T[I[i]] if I[i] >= 0 else 0"], -12, 99),
        (["Y[i] = T[clamp(I[i], 0, V - 1)]"], -12, 111),
        (["P = pad(T, 0)", "Y[i] = P[I[i]]"], -12, 111),
    ],
)
def test_an_index_covers_its_valid_range(lines, low, high):
    indices = inputs_for(operator_of("(T: f32[V], I: i32[N]) -> f32[N]", *lines))["I"]
    assert (indices.min(), indices.max()) == (low, high)


@pytest.mark.parametrize(
    "expression",
    [
        "T[I[i] * 10 + J[i]]",
        "T[I[J[i]]]",
        "T[I[i] - J[i]]",
        "T[I[i] % V] + J[i]",
        "T[i32(X[i] * (V - 1))]",
        "T[i32(floor(X[i]))] + T[i32(floor(X[i])) + 1]",
        "sum(T[k] for k in range(I[i], I[i] + J[i]))",
        "sum(T[I[i] + k] for k in range(J[i]))",
        "sum(X[i] for k in range(J[i]))",
        "T[I[i]] if I[i] < V else T[I[i] - V]",
        "T[i % 7 + shift] * X[i]",
        "sum(T[k] for k in range(shift)) * X[i]",
    ],
)
def test_other_uses_of_indices_stay_in_range_and_vary(expression):
    operator = operator_of("(T: f32[V], I: i64[N], J: u8[N], X: f32[N], shift: i32) -> f32[N]", f"Y[i] = {expression}")
    assert len(np.unique(evaluate(operator, SIZES, inputs_for(operator))[0])) > 20


def test_offsets_ascend_and_cover_everything():
    line = "Y[b] = sum(T[Ids[k]] for k in range(Offsets[b], Offsets[b + 1]))"
    operator = operator_of("(T: f32[V], Ids: i32[N], Offsets: i64[B + 1]) -> f32[B]", line)
    offsets = inputs_for(operator, {**SIZES, "B": 20})["Offsets"]
    assert (offsets[0], offsets[-1]) == (0, 500)
    assert (np.diff(offsets) >= 0).all()


@pytest.mark.parametrize(
    "expression",
    ["log(X[i])", "sqrt(X[i] - 2)", "f32(u8(X[i]))", "f32(isnan(X[i]))", "prod(X[k] for k in range(i + 1))"],
)
def test_inputs_are_found_that_give_varied_numbers(expression):
    operator = operator_of("(X: f32[N]) -> f32[N]", f"Y[i] = {expression}")
    [result] = evaluate(operator, {}, inputs_for(operator, {"N": 900}))
    assert np.mean(np.isfinite(result)) > 0.9
    assert np.ptp(result[np.isfinite(result)]) > 0


def test_a_scale_is_found_that_does_not_saturate_the_result():
    line = "Y[i] = i8(round(f32(sum(i32(A[i, k]) * B[k] for k in range(V))) * scale))"
    operator = operator_of("(A: i8[N, V], B: i8[V], scale: f32) -> i8[N]", line)
    [result] = evaluate(operator, {}, inputs_for(operator))
    assert np.mean((result > -128) & (result < 127)) > 0.2


def test_an_index_that_cannot_be_derived_asks_for_a_range():
    operator = operator_of("(T: f32[V], I: i32[N]) -> f32[N]", "Y[i] = T[I[i] ^ 70000]")
    with pytest.raises(TuningError, match=r"a read fails: line 2.*`ranges`.*--inputs"):
        Checker(operator, SIZES)
    assert inputs_for(operator, hints=Hints({"I": (70000, 70015)}))["I"].min() == 70000


LOOKUP = operator_of(
    "(T: f32[V], I: i32[N], gain: f32, bias: f32 = 2, on: bool = True) -> f32[N]",
    "Y[i] = log(T[I[i]]) * gain + bias if on else 0",
)


def test_ranges_hold_for_every_check():
    checker = Checker(LOOKUP, SIZES, Hints({"T": (5, 9.5), "I": (3, 7), "gain": (-2, -1)}))
    seen = winner_inputs(checker, LOOKUP, SIZES)
    for arguments in [checker.arguments, *seen]:
        assert 5 <= arguments["T"].min() < arguments["T"].max() <= 9.5
        assert set(arguments["I"]) == {3, 4, 5, 6, 7}
        assert -2 <= arguments["gain"] <= -1
        assert (arguments["bias"], arguments["on"]) == (2, True)
    assert any((arguments["T"] % 1 == 0).all() for arguments in seen)


def npz(**arrays):
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return file.getvalue()


def test_samples_are_used_and_a_winner_keeps_the_indices_among_them():
    table, ids = np.arange(1, 101, dtype=">f4"), np.arange(500, dtype=np.int32) // 5
    checker = Checker(LOOKUP, SIZES, Hints(samples=load_samples(npz(T=table, I=ids, gain=0.5))))
    np.testing.assert_array_equal(checker.arguments["T"], table.astype(np.float32), strict=True)
    seen = winner_inputs(checker, LOOKUP, SIZES)
    assert seen
    for arguments in seen:
        np.testing.assert_array_equal(arguments["I"], ids)
        assert arguments["gain"] == 0.5
        assert not np.array_equal(arguments["T"], table)


def test_bf16_and_column_major_samples_survive_a_file():
    x = np.asfortranarray(np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16))
    operator = operator_of("(X: bf16[2, 3]) -> f32[2, 3]", "Y[i, j] = X[i, j]")
    loaded = inputs_for(operator, {}, Hints(samples=load_samples(npz(X=x))))["X"]
    np.testing.assert_array_equal(loaded, x, strict=True)
    assert loaded.flags.c_contiguous


@pytest.mark.parametrize("name", ["bool", "i8", "u8", "i16", "u16", "i32", "u32", "i64", "f16", "bf16", "f32", "f64"])
def test_every_type_of_input_and_scalar(name):
    scalar = "f32" if name in ("f16", "bf16") else name
    line = "Y[i] = f64(X[i]) + f64(Z[()]) + f64(s)"
    operator = operator_of(f"(X: {name}[N], Z: {name}[()], s: {scalar}) -> f64[N]", line)
    checker = Checker(operator, {"N": 99})
    for arguments in [checker.arguments, *winner_inputs(checker, operator, {})]:
        assert len(np.unique(arguments["X"].astype(np.float64))) > 1
        assert type(arguments["s"]) in (bool, int, float)


@pytest.mark.parametrize(
    ("hints", "words"),
    [
        (Hints({"Q": (0, 1)}), "range is given for 'Q'.*it has T, I, gain"),
        (Hints({"T": (2, 1)}), "range of T, 2 to 1, is empty"),
        (Hints({"T": (0, np.inf)}), "must lie within f32"),
        (Hints({"T": (np.nan, 1)}), "must lie within f32"),
        (Hints({"T": (0, 1, 2)}), "two numbers"),
        (Hints({"T": ("0", "1")}), "two numbers"),
        (Hints({"I": (0, 10**400)}), "must lie within i32"),
        (Hints({"I": (0.2, 0.8)}), "holds no value of i32"),
        (Hints(samples={"arr_0": np.zeros(3)}), "sample is given for 'arr_0'"),
        (Hints(samples={"T": np.zeros(100)}), "is float64, but must be f32"),
        (Hints(samples={"T": np.zeros(9, np.float32)}), r"shape \(9,\), but must have shape \(100,\)"),
        (Hints(samples={"gain": np.ones(2)}), "single number"),
        (Hints(samples={"gain": "x"}), "not a value of f32"),
        (Hints(samples={"on": 2}), "not a value of bool"),
    ],
)
def test_bad_hints_are_refused(hints, words):
    with pytest.raises(TuningError, match=words):
        validate_hints(LOOKUP, SIZES, hints)


@pytest.mark.parametrize("data", [b"", b"text", npz(X=np.zeros(99))[:-30], npz(X=np.array([{}], object))])
def test_files_that_are_not_plain_arrays_are_refused(data):
    with pytest.raises(TuningError, match="cannot be read"):
        load_samples(data)
