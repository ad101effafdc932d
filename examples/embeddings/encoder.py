"""A BERT encoder whose layers run on six kernels from a Loopwright service.

The tokens of a batch's texts lie end to end in one matrix, so nothing is padded and no mask is needed. Only attention
cares where a text ends, and it is called on each text's rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Final

import numpy as np

import loopwright as lw
from examples.embeddings.model import Floats, Model

_TOKENS_AT_ONCE: Final = 512
"""Enough to make each pass over the weights worth while, and few enough to keep a layer's results in the cache."""


@dataclass(frozen=True)
class Need:
    """A kernel to ask the service for, and its share of the time for tuning."""

    source: str
    sizes: dict[str, int | tuple[int, int]]
    constant: tuple[str, ...]
    share: float


def needs(model: Model) -> dict[str, Need]:
    config = model.config
    width, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    (empty,) = model.tokenize([""])  # It still has the tokens that mark its ends.
    length, tokens = (len(empty), config["max_seq_length"]), (len(empty), _most_tokens(model))
    attention = Path(__file__).with_name("self_attention.op").read_text()
    return {
        "qkv": Need("lib:dense", {"M": tokens, "K": width, "N": 3 * width}, ("W", "Bias"), 0.18),
        "attention": Need(attention, {"L": length, "H": heads, "D": width // heads}, (), 0.22),
        "merge": Need("lib:dense", {"M": tokens, "K": width, "N": width}, ("W", "Bias"), 0.1),
        "widen": Need("lib:dense_gelu", {"M": tokens, "K": width, "N": inner}, ("W", "Bias"), 0.22),
        "narrow": Need("lib:dense", {"M": tokens, "K": inner, "N": width}, ("W", "Bias"), 0.22),
        "norm": Need("lib:add_layer_norm", {"M": tokens, "N": width}, (), 0.06),
    }


def ask_for_kernels(client: lw.Client, model: Model, budget: float) -> dict[str, lw.Kernel]:
    """They work at once, and get faster as the service tunes them, for `budget` seconds in all.

    The number of tokens changes with every request, so no one shape is worth a job of its own.
    """
    return {
        name: client.kernel(
            need.source, need.sizes, constant=need.constant, budget=need.share * budget, hot_shapes=False
        )
        for name, need in needs(model).items()
    }


class Encoder:
    def __init__(self, model: Model, kernels: dict[str, lw.Kernel]) -> None:
        weights = model.weights
        self._most_tokens = _most_tokens(model)
        self._words = weights["embeddings.word_embeddings.weight"]
        # Every token is of the first type, so that row can join the positions' once and for all.
        first_type = weights["embeddings.token_type_embeddings.weight"][0]
        self._positions = weights["embeddings.position_embeddings.weight"] + first_type
        self._norm = _bind_norm(kernels["norm"], model, "embeddings")
        self._layers = [_Layer(model, kernels, number) for number in range(model.config["num_hidden_layers"])]

    def __call__(self, texts: Sequence[Sequence[int]]) -> Floats:
        """A unit vector for each text, from the ids of its tokens."""
        sums = np.array([row for group in self._groups(texts) for row in self._sum_tokens(group)])
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def _groups(self, texts: Sequence[Sequence[int]]) -> Iterator[Sequence[Sequence[int]]]:
        first = tokens = 0
        for number, text in enumerate(texts):
            if tokens + len(text) > self._most_tokens:
                yield texts[first:number]
                first, tokens = number, 0
            tokens += len(text)
        yield texts[first:]

    def _sum_tokens(self, texts: Sequence[Sequence[int]]) -> list[Floats]:
        rows = [slice(*ends) for ends in pairwise(accumulate(map(len, texts), initial=0))]
        positions = np.concatenate([self._positions[: len(text)] for text in texts])
        hidden = self._norm(self._words[np.concatenate(texts)], positions)
        for layer in self._layers:
            hidden = layer(hidden, rows)
        return [hidden[text].sum(axis=0) for text in rows]


class _Layer:
    """Binding repacks the weights once. A bound kernel follows the service's upgrades, as its parent does."""

    def __init__(self, model: Model, kernels: dict[str, lw.Kernel], number: int) -> None:
        prefix = f"encoder.layer.{number}"

        def dense(kernel: str, *parts: str) -> lw.Kernel:
            weight, bias = (
                np.concatenate([model.weights[f"{prefix}.{part}.{kind}"] for part in parts])
                for kind in ("weight", "bias")
            )
            return kernels[kernel].bind(W=weight, Bias=bias)

        self._heads = model.config["num_attention_heads"]
        self._qkv = dense("qkv", "attention.self.query", "attention.self.key", "attention.self.value")
        self._attention = kernels["attention"]
        self._merge = dense("merge", "attention.output.dense")
        self._first_norm = _bind_norm(kernels["norm"], model, f"{prefix}.attention.output")
        self._widen = dense("widen", "intermediate.dense")
        self._narrow = dense("narrow", "output.dense")
        self._second_norm = _bind_norm(kernels["norm"], model, f"{prefix}.output")

    def __call__(self, hidden: Floats, rows: list[slice]) -> Floats:
        qkv = self._qkv(hidden).reshape(len(hidden), 3, self._heads, -1)
        context = np.empty_like(qkv[:, 0])
        for text in rows:
            self._attention(qkv[text], out=context[text])
        hidden = self._first_norm(self._merge(context.reshape(hidden.shape)), hidden)
        return self._second_norm(self._narrow(self._widen(hidden)), hidden)


def _bind_norm(kernel: lw.Kernel, model: Model, prefix: str) -> lw.Kernel:
    gain, bias = (model.weights[f"{prefix}.LayerNorm.{kind}"] for kind in ("weight", "bias"))
    return kernel.bind(Gain=gain, Bias=bias, eps=model.config["layer_norm_eps"])


def _most_tokens(model: Model) -> int:
    return max(_TOKENS_AT_ONCE, model.config["max_seq_length"])
