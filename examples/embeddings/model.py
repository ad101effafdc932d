"""Reads a sentence-transformers model of the BERT family, from the model hub or from a folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, TypeAlias

import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

Floats: TypeAlias = NDArray[np.float32]

DEFAULT_MODEL: Final = "sentence-transformers/all-MiniLM-L6-v2"

_FILES: Final = (
    "config.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
    "tokenizer.json",
    "model.safetensors",
)
_SUPPORTED: Final = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "pooling_mode_mean_tokens": True,
}


@dataclass(frozen=True)
class Model:
    folder: Path
    config: dict[str, Any]
    """The settings of the transformer, the tokenizer and the pooling, together."""
    weights: dict[str, Floats]
    tokenizer: Tokenizer

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts)]


def load_model(name: str = DEFAULT_MODEL) -> Model:
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=list(_FILES)))
    if missing := [file for file in _FILES if not (folder / file).is_file()]:
        raise ValueError(f"{name} is not a sentence-transformers model: it has no {missing[0]}")
    config = {key: value for file in _FILES[:3] for key, value in json.loads((folder / file).read_bytes()).items()}
    for key, supported in _SUPPORTED.items():
        if config.get(key, supported) != supported:
            raise ValueError(f"{name} has {key} = {config[key]!r}, and this example runs only {supported!r}")

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(config["max_seq_length"])
    stored = load_file(folder / "model.safetensors")
    return Model(
        folder, config, {key: array.astype(np.float32, copy=False) for key, array in stored.items()}, tokenizer
    )
