"""The embedding example's rivals, and the check that it agrees with the original model."""

from collections.abc import Callable, Iterable, Iterator
from typing import Final, TypeAlias

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from examples.embeddings.model import Floats, Model

Embed: TypeAlias = Callable[[list[str]], Floats]

LEAST_COSINE: Final = 0.9999
BATCHES: Final = [1, 2, 3, 5, 8, 13, 16]
LENGTHS: Final = [8, 9, 31, 64, 77, 128]


class Texts:
    """Random texts with a given number of tokens."""

    def __init__(self, model: Model) -> None:
        self._words = sorted(word for word in model.tokenizer.get_vocab() if word.isascii() and word.isalpha())
        self._random = np.random.default_rng(0)

    def even(self, batch: int, length: int) -> list[str]:
        return self.of_lengths([length] * batch)

    def uneven(self, batch: int, length: int) -> list[str]:
        """The libraries must pad these to `length`."""
        lengths = [length, *self._random.integers(3, length + 1, batch - 1)]
        return self.of_lengths(self._random.permutation(lengths))

    def of_lengths(self, lengths: Iterable[int]) -> list[str]:
        """The tokenizer adds a token at each end."""
        picks = [self._random.integers(len(self._words), size=length - 2) for length in lengths]
        return [" ".join(self._words[number] for number in numbers) for numbers in picks]

    def grid(self, batches: Iterable[int], lengths: list[int]) -> Iterator[list[str]]:
        for batch in batches:
            for length in lengths:
                yield self.even(batch, length)
                if batch > 1:
                    yield self.uneven(batch, length)


class PyTorch:
    """The model as transformers runs it: eagerly, with its default attention."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._tokenizer = AutoTokenizer.from_pretrained(model.folder)
        self._bert = AutoModel.from_pretrained(model.folder, add_pooling_layer=False).eval()

    def __call__(self, texts: list[str]) -> Floats:
        """For a race, with the tokenizer that the others use."""
        return self._embed(*map(torch.from_numpy, _padded(self._model, texts)))

    def original(self, texts: list[str]) -> Floats:
        """As the model's own instructions have it, sharing nothing with the example."""
        longest = self._model.config["max_seq_length"]
        tokens = self._tokenizer(texts, padding=True, truncation=True, max_length=longest, return_tensors="pt")
        return self._embed(tokens["input_ids"], tokens["attention_mask"])

    @torch.inference_mode()
    def _embed(self, ids: torch.Tensor, mask: torch.Tensor) -> Floats:
        hidden = self._bert(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((hidden * mask[..., None]).sum(1)).numpy()


def onnx_runtime(model: Model, file: str, threads: int) -> Embed:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options)

    def embed(texts: list[str]) -> Floats:
        ids, mask = _padded(model, texts)
        (hidden,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
        sums = hidden.sum(axis=1, where=mask[..., None] == 1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return embed


def lowest_cosine(embed: Embed, original: Embed, batches: Iterable[list[str]]) -> float:
    """NaN if any embedding holds one."""
    cosines = []
    for texts in batches:
        ours, theirs = embed(texts).astype(float), original(texts).astype(float)
        cosines.extend(np.vecdot(ours, theirs) / np.sqrt(np.vecdot(ours, ours) * np.vecdot(theirs, theirs)))
    return float(np.min(cosines))


def _padded(model: Model, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
    rows = model.tokenize(texts)
    ids, mask = np.zeros((2, len(rows), max(map(len, rows))), np.int64)
    for number, row in enumerate(rows):
        ids[number, : len(row)], mask[number, : len(row)] = row, 1
    return ids, mask
