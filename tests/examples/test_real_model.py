"""The embedding server on all-MiniLM-L6-v2, which it downloads."""

import pytest
from fastapi.testclient import TestClient

import loopwright as lw
from examples.demo import service


def test_its_embeddings_match_the_originals(pytestconfig, tmp_path):
    if not pytestconfig.getoption("real_model"):
        pytest.skip('model-sized: run `make test TESTS="tests/examples --real-model"`')
    from benchmarks.embedding_peers import BATCHES, LEAST_COSINE, LENGTHS, PyTorch, Texts, lowest_cosine
    from examples.embeddings.encoder import ask_for_kernels
    from examples.embeddings.model import load_model
    from examples.embeddings.server import create_app
    from tests.examples.test_embeddings import embed

    model = load_model()
    with service() as http, lw.Client(str(http.base_url), cache=tmp_path) as client:
        app = TestClient(create_app(model, ask_for_kernels(client, model, budget=10)))
        batches = [*Texts(model).grid(BATCHES, LENGTHS), ["Ünïcode, and punctuation!", "", "long " * 999]]
        assert lowest_cosine(lambda texts: embed(app, texts), PyTorch(model).original, batches) >= LEAST_COSINE
