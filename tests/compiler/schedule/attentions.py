"""Attention in the forms that users write, and inputs on which the running maximum moves."""

import numpy as np

from loopwright_compiler.reference import size_value
from tests.compiler.support import parsed

SIZES = {"B": 2, "L": 21, "S": 37, "D": 5, "C": 11}

_PARTS = {
    "inputs": "",
    "dtype": "f32",
    "score": "Dot[b, i, j] * rsqrt(f32(D))",
    "keys": "range(S)",
    "shift": "Top[b, i]",
    "weight": "exp(Score[b, i, j] - Shift[b, i])",
    "mixed": None,
    "term": "E[b, i, k] * V[b, k, c]",
    "finish": "/ Total[b, i]",
    "more": "",
}

_TEXT = """
def attend(Q: {dtype}[B, L, D], K: {dtype}[B, S, D], V: {dtype}[B, S, C]{inputs}) -> f32[B, L, C]:
    Dot[b, i, j] = sum(Q[b, i, d] * K[b, j, d] for d in range(D))
    Score[b, i, j] = {score}
    Top[b, i] = max(Score[b, i, k] for k in {keys})
    Shift[b, i] = {shift}
    E[b, i, j] = {weight}
    Total[b, i] = sum(E[b, i, k] for k in {keys})
    {more}
    Mix[b, i, c] = sum({term} for k in {mixed})
    O[b, i, c] = Mix[b, i, c] {finish}
    return O
"""


def attention(**changes):
    parts = _PARTS | changes
    return _TEXT.format(**parts | {"mixed": parts["mixed"] or parts["keys"]})


_MASK = ", Mask: bool[B, L, S]"
_NORMALISED = "P[b, i, j] = E[b, i, j] / Total[b, i]"

FORMS = {
    "plain": attention(),
    "f16": attention(dtype="f16", term="f16(E[b, i, k]) * V[b, k, c]"),
    "bf16, scaled": attention(dtype="bf16", term="V[b, k, c] * bf16(E[b, i, k] * 0.5) * -3"),
    "f64 sum": attention(term="f64(E[b, i, k]) * V[b, k, c]"),
    "causal by -inf": attention(score="Dot[b, i, j] if j <= i else -inf"),
    "causal by the range": attention(keys="range(min(i, S))"),
    "causal by a condition": attention(keys="range(S) if k <= i + 3"),
    "causal by zero weights": attention(
        keys="range(S) if k <= i", mixed="range(S)", weight="exp(Score[b, i, j] - Top[b, i]) if j <= i else 0"
    ),
    "window": attention(keys="range(S) if k > 2 * i - 4 and k < 2 * i + 9"),
    "window by the range": attention(keys="range(max(i - 9, 0), min(i + 10, S))"),
    "bias": attention(inputs=", Bias: f32[L, S]", score="Dot[b, i, j] + Bias[i, j]"),
    "guarded mask": attention(
        inputs=_MASK,
        score="Dot[b, i, j] if Mask[b, i, j] else -inf",
        shift="0 if Top[b, i] == -inf else Top[b, i]",
        finish="/ max(Total[b, i], 1)",
    ),
    "mask on the terms": attention(inputs=_MASK, keys="range(S) if Mask[b, i, k]", finish="+ Total[b, i]"),
    "normalised": attention(more=_NORMALISED, term="P[b, i, k] * V[b, k, c]", finish="+ 1", keys="range(min(i, S))"),
    "normalised f16": attention(dtype="f16", more=_NORMALISED, term="f16(P[b, i, k]) * V[b, k, c]", finish="+ 0"),
    "reciprocal": attention(more="R[b, i] = 1 / Total[b, i]", term="R[b, i] * E[b, i, k] * V[b, k, c]", finish="* 2"),
    "a second weighted sum": attention(
        more="Other[b, i] = sum(E[b, i, k] * V[b, k, 0] for k in range(S))", finish="+ Other[b, i] + Top[b, i]"
    ),
}

GROUPED = """
def grouped(Q: f32[4, L, D], K: f32[2, S, D], V: f32[2, S, C]) -> f32[L, 4 * C]:
    Score[h, i, j] = sum(Q[h, i, d] * K[h // 2, j, d] for d in range(D))
    Top[h, i] = max(Score[h, i, k] for k in range(S))
    Total[h, i] = sum(exp(Score[h, i, k] - Top[h, i]) for k in range(S))
    O[i, c] = sum(exp(Score[c // C, i, k] - Top[c // C, i]) * V[c // C // 2, k, c % C] for k in range(S)) / Total[c // C, i]
    return O
"""  # noqa: E501


def arguments_for(source, sizes=SIZES, seed=0):
    """Later keys are longer, so that most blocks raise the maximum of most rows."""
    random, arguments = np.random.default_rng(seed), {}
    for tensor in parsed(source).inputs:
        shape = [size_value(extent, sizes) for extent in tensor.shape]
        values = random.normal(size=shape)
        if tensor.name == "K":
            values *= np.linspace(0.3, 2, shape[-2])[:, None]
        arguments[tensor.name] = values > -0.5 if tensor.dtype.kind == "bool" else values.astype(tensor.dtype.numpy)
    return arguments


def with_special_values(arguments):
    """For three-dimensional Q, K and V of at least `SIZES`. The first feature decides the order of the scores."""
    arguments = {name: array.copy() for name, array in arguments.items()}
    q, k, v = [arguments[name] for name in "QKV"]
    q[0, :, 0] = np.linspace(1, 40, q.shape[1])
    k[0, :, 0] = np.linspace(-12, 12, k.shape[1])  # Each block's factor is far from 0, but not all of them together.
    v[0, 1, 1], v[0, 2, 2], v[0, 30, 2], v[0, 12, 3] = np.inf, -np.inf, np.inf, np.nan
    if v.dtype != np.float16:
        v[0, :6, 4] = 3e38  # Their sum overflows unless the weights are the final ones.
    k[1, :17, 0], q[1, :, 0] = -np.inf, 1  # Rows that start with masked blocks.
    q[1, 3, 0], q[1, 4, 1], q[1, 5, 0] = -1, np.nan, 0
    if "Mask" in arguments:
        arguments["Mask"][:, 7] = arguments["Mask"][:, 8, :20] = arguments["Mask"][:, 9, 10:] = False
    if "Bias" in arguments:
        arguments["Bias"][7], arguments["Bias"][8], arguments["Bias"][9, 20] = -np.inf, np.finfo(np.float32).min, 1e30
    return arguments
