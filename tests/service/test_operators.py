import pytest

from tests.service.support import RENAMED, SOURCE, problem


def test_an_operator_is_described_and_can_be_read_back(client):
    response = client.post("/v1/operators", json={"source": SOURCE})
    operator = response.json()
    assert (response.status_code, operator["name"], operator["source"]) == (200, "row_sum", SOURCE)
    assert operator["docstring"] == "Scaled sums of <b>rows</b>."
    assert operator["sizes"] == {"M": None, "N": None, "S": 2}
    assert operator["inputs"][0] == {"name": "A", "dtype": "f32", "rank": 2}
    assert client.get(f"/v1/operators/{operator['id']}").json() == operator


@pytest.mark.parametrize("source", [RENAMED, "\ufeff" + SOURCE.replace("\n", "\r\n").replace("    ", "\t")])
def test_other_spellings_have_the_same_id(client, source):
    first, second = (client.post("/v1/operators", json={"source": text}).json() for text in (SOURCE, source))
    assert (second["id"], second["source"]) == (first["id"], source)
    assert client.get(f"/v1/operators/{first['id']}").json()["source"] == SOURCE


def test_bad_text_is_refused_at_its_place(client):
    source = "def f(A: f32[M]) -> f32[M]:\n    B[i] = A[i] + Oops[i]\n    return B\n"
    document = problem(client.post("/v1/operators", json={"source": source}), 422)
    assert (document["line"], document["column"]) == (2, 19)
    assert "Oops" in document["detail"]


@pytest.mark.parametrize(
    "source",
    ["", "\0", "def", "(" * 5000, "# padding\n" * 10_000 + SOURCE],
    ids=["empty", "nul", "cut", "deep", "long"],
)
def test_text_that_is_no_operator_is_refused(client, source):
    problem(client.post("/v1/operators", json={"source": source}), 422)


def test_a_docstring_may_spell_a_lone_surrogate(client):
    response = client.post("/v1/operators", json={"source": SOURCE.replace("<b>", r"\ud800")})
    assert response.json()["docstring"].startswith("Scaled sums of ")


def test_an_unknown_id_is_not_found(client):
    assert "POST its source" in problem(client.get("/v1/operators/unknown"), 404)["detail"]
