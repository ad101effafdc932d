"""The embedding server gives what transformers gives, on kernels from a real service."""

import json
import shutil
import string
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fastapi.testclient import TestClient

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import loopwright as lw  # noqa: E402
from benchmarks.embedding_peers import PyTorch, Texts  # noqa: E402
from examples.demo import service  # noqa: E402
from examples.embeddings import encoder, server  # noqa: E402
from examples.embeddings.model import load_model  # noqa: E402

LONGEST = 11


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Tiny and random. Its weights are far from the usual start, where biases are 0 and attention is flat."""
    folder = tmp_path_factory.mktemp("model")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(folder)
    config = transformers.BertConfig(
        vocab_size=len(words), hidden_size=24, num_attention_heads=3, intermediate_size=40, num_hidden_layers=2
    )
    config.layer_norm_eps = 0.01
    bert, generator = transformers.BertModel(config), torch.Generator().manual_seed(0)
    for parameter in bert.parameters():
        torch.nn.init.normal_(parameter, std=0.5, generator=generator)
    bert.save_pretrained(folder)
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": LONGEST}))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    return load_model(str(folder))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("LOOPWRIGHT_HOME", str(folder := tmp_path_factory.mktemp("home")))
        monkeypatch.setattr(encoder, "_TOKENS_AT_ONCE", LONGEST + 2)  # A short range has few variants to compile.
        yield folder


@pytest.fixture(scope="module")
def served(model, home):
    """The server's answers before the service has tuned anything, and the server once it has."""
    with service() as http, lw.Client(str(http.base_url)) as client:
        app = TestClient(server.create_app(model, encoder.ask_for_kernels(client, model, budget=0.1)))
        early = embed(app, Texts(model).uneven(5, 7))
        client.refresh()
        winners = {client.wait(job, timeout=300).artifact for job in client.jobs()}
        client.refresh()
        client.write_lock(home / "kernels.lock")
    return app, early, winners


def embed(app, texts):
    return np.array(app.post("/embed", json={"texts": texts}).raise_for_status().json()["embeddings"])


def assert_original(model, embeddings, texts):
    np.testing.assert_allclose(embeddings, PyTorch(model).original(texts), atol=1e-5)


def test_it_answers_at_once_and_ends_on_the_services_kernels(model, served):
    app, early, winners = served
    assert_original(model, early, Texts(model).uneven(5, 7))
    assert set(app.get("/kernels").json().values()) == winners
    assert len(winners) == 6


def test_any_batch_matches_the_original_from_several_threads(model, served):
    batches = list(Texts(model).grid([1, 3, 16], [3, 4, 8, LONGEST]))
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda texts: embed(served[0], texts), batches))
    assert_original(model, np.concatenate(answers), [text for texts in batches for text in texts])


def test_empty_foreign_and_overlong_texts_match_too(model, served):
    texts = ["", " \r\n", "A b\0 ✓ [PAD] c", "a b c " * 1000]
    assert_original(model, embed(served[0], texts), texts)


@pytest.mark.parametrize(
    "body",
    [
        '{"texts": []}',
        '{"texts": "a"}',
        '{"texts": [1]}',
        r'{"texts": ["\ud800"]}',
        "{",
        json.dumps({"texts": [""] * 257}),
    ],
    ids=["none", "no list", "a number", "a surrogate", "no JSON", "too many"],
)
def test_a_bad_request_is_refused_with_its_cause(served, body):
    answer = served[0].post("/embed", content=body, headers={"Content-Type": "application/json"})
    assert answer.status_code == 422
    assert answer.json()["detail"][0]["msg"]


def test_it_starts_from_a_lock_with_no_service(model, home, served, monkeypatch):
    def serve(app, port):
        texts = Texts(model).uneven(3, 9)
        assert_original(model, embed(TestClient(app), texts), texts)
        running.update(TestClient(app).get("/kernels").json().values())

    running = set()
    monkeypatch.setattr(server.uvicorn, "run", serve)
    monkeypatch.setattr(sys, "argv", ["server", "--model", str(model.folder), "--lock", str(home / "kernels.lock")])
    server.main()
    assert running == served[2]


def test_a_model_that_it_would_run_wrongly_is_refused(model, tmp_path):
    shutil.copytree(model.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": False}))
    with pytest.raises(ValueError, match="has pooling_mode_mean_tokens = False"):
        load_model(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(ValueError, match=r"it has no tokenizer\.json"):
        load_model(str(tmp_path))
