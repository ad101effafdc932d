"""What the pages are given. `tests/dashboard` has the pages themselves."""

import json
import math
import random
import re
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

import loopwright as lw
from loopwright._building import pose
from loopwright_runtime import library
from loopwright_service import create_app, dashboard, limits
from loopwright_service.dashboard import knobs, snippets
from loopwright_store import Peak, Store, TrialResult
from tests.service.support import GRAVITON, JOB, RENAMED, SOURCE, ZEN, problem, tune

STATIC = Path(dashboard.__file__).with_name("static")


def test_the_page_has_a_strict_policy_and_everything_that_it_names(client):
    page = client.get("/")
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy and "http" not in policy
    names = re.findall(r'(?:src|href)="([^"#]+)"', page.text)
    assert "static/main.js" in names
    assert {client.get(f"/{name}").status_code for name in names} == {200}
    assert "javascript" in client.get("/static/main.js").headers["content-type"]
    assert not any(path.startswith(("/ui", "/static")) for path in client.get("/openapi.json").json()["paths"])


@pytest.mark.parametrize("path", ["", "lib", "%2e%2e/knobs.py", f"{STATIC.parent}/knobs.py", "a%00b", "x" * 5000])
def test_only_static_files_are_served(client, path):
    problem(client.get(f"/static/{path}"), 404)


def test_jobs_and_kernels_are_found_by_name_and_target(database_url):
    with (
        Store(database_url) as store,
        TestClient(create_app(store, is_stopping=lambda: True)) as client,  # So each stream ends at its first event.
    ):
        tune(client, store, target=ZEN.isa)
        tune(client, store, GRAVITON, b"other", source=RENAMED, target=GRAVITON.isa)
        client.post("/v1/jobs", json=JOB | {"target": "cuda"})

        def found(path, **query):
            text = client.get(path, params=query).text
            listing = json.loads(re.search("^data: (.*)", text, re.MULTILINE)[1] if path.startswith("/ui") else text)
            return [each["target"] for each in listing["items"]]

        assert found("/v1/jobs", target="cpu") == found("/ui/kernels", name="W_S") == [GRAVITON.isa, ZEN.isa]
        assert found("/v1/jobs", name="W_S") == ["cuda", ZEN.isa]
        assert found("/v1/jobs", name="row", target=ZEN.isa) == found("/ui/kernels", target=ZEN.isa) == [ZEN.isa]
        for odd in ("%", "r_w", "\\", "\0"):
            assert found("/v1/jobs", name=odd) == found("/v1/jobs", target=odd) == found("/ui/kernels", name=odd) == []


def check(client, source, **draft):
    return client.post("/ui/check", json={"source": source, **draft}).json()


def test_a_draft_is_checked_as_far_as_it_goes_and_nothing_is_stored(client, store):
    broken = check(client, SOURCE.replace("Scale[i]", "Scales[i]"))
    assert (broken["operator"], broken["error"]["line"], broken["error"]["column"]) == (None, 4, 19)
    unsized = check(client, SOURCE, sizes={"M": "8"})
    assert (unsized["operator"]["sizes"], unsized["error"], unsized["job"]) == (
        {"M": None, "N": None, "S": 2},
        None,
        None,
    )
    mistyped = check(client, SOURCE, sizes={"M": "9..1", "N": "1e3"}, ranges={"A": "nan..1", "Scale": "2..1"})
    assert set(mistyped["field_errors"]) == {"M", "N", "A", "Scale"}
    stray = check(client, SOURCE.replace("A[i, k]", "A[i, k + 1]"), sizes={"M": "8", "N": "4"})
    assert (stray["error"]["line"], "reads outside" in stray["error"]["detail"]) == (3, True)
    assert "limit" in check(client, SOURCE, sizes={"M": "999999", "N": "999999"})["error"]["detail"]
    assert "64" in check(client, "#" * 70_000)["error"]["detail"]
    assert "lib:matmul" in check(client, "lib:matmull")["error"]["detail"]

    typed = {"sizes": {"M": " 1 .. 8 ", "N": "4", "Old": "x"}, "ranges": {"A": "-1 .. 2.5"}, "constant": ["Scale", "B"]}
    sound = check(client, "\ufeff" + SOURCE.replace("\n", "\r\n"), **typed)
    assert store.operators.get(sound["operator"]["id"]) is None
    job = client.post("/v1/jobs", json=sound["job"]).json()
    assert job["sizes"] == {"M": {"min": 1, "max": 8}, "N": 4, "S": 2}
    assert (job["constant"], job["ranges"]) == (["Scale"], {"A": [-1, 2.5]})


def test_tuning_longer_adds_to_a_live_job_and_follows_an_ended_one(client, store):
    body = JOB | {"ranges": {"A": [1, 2]}, "inputs": "AAAA", "seed": 3, "sampler": "tpe", "budget_seconds": 5}
    job = client.post("/v1/jobs", json=body).json()["id"]

    def longer(seconds):
        return client.post(f"/ui/jobs/{job}/longer", json={"seconds": seconds}).json()

    assert (longer(10)["id"], longer(10)["budget_seconds"]) == (job, 25)
    assert longer(limits.BUDGET_SECONDS)["budget_seconds"] == limits.BUDGET_SECONDS
    store.jobs.cancel(job)
    again = longer(7)
    assert again["id"] != job and longer(7)["id"] == again["id"]
    assert (again["budget_seconds"], again["ranges"], again["sampler"]) == (7, {"A": [1, 2]}, "tpe")
    assert (again["seed"], again["stop_early"], store.jobs.inputs(again["id"])) == (None, False, bytes(3))


def test_the_best_kernel_has_its_loops_and_the_roof_for_its_amount_of_data(client, store):
    path = f"/ui/jobs/{tune(client, store).job}"
    assert "parallel for i in range(8)" in client.get(f"{path}/nest").json()["text"]
    assert client.get(f"{path}/best").json()["roofline"]["peak"] is None
    store.peaks.add(ZEN, Peak("measured", 100.0, {64: 9.0, 512: 5.0, 1024: 2.0}))
    best = client.get(f"{path}/best").json()
    assert (best["trial"], best["roofline"]["bytes"]) == (1, 4 * (8 * 16 + 8 + 8))
    assert best["roofline"]["peak"] == {"basis": "measured", "operations_per_second": 100, "bytes_per_second": 5}


def test_each_kind_of_failure_has_an_example_and_a_refused_schedule_has_no_loops(client, store):
    job = client.post("/v1/jobs", json=JOB).json()["id"]
    lease, path = store.queue.claim(ZEN), f"/ui/jobs/{job}"
    for outcome, detail in (("refused", "first"), ("wrong", "second"), ("refused", "third")):
        store.trials.add(lease, TrialResult("nowhere.unroll(x)\n", {}, outcome, detail=detail))
    examples = client.get(f"{path}/findings").json()["examples"]
    assert {outcome: trial["detail"] for outcome, trial in examples.items()} == {"refused": "first", "wrong": "second"}
    assert "refuses" in client.get(f"{path}/trials/1/nest").json()["error"]
    assert "it has 3" in problem(client.get(f"{path}/trials/4"), 404)["detail"]
    assert client.get(f"{path}/best").json() is None


def test_a_knob_gets_the_share_that_it_explains_and_none_for_having_many_values():
    draws, trials = random.Random(0), []
    for _ in range(400):
        big, small = draws.random() < 0.5, draws.random() < 0.5
        values = {"stage1.tile": str(big), "stage0.order": str(small), "noise": str(draws.randrange(150))}
        trials.append((values | {"fixed": "1", "variant": str(big)}, math.exp(3 * big + small + draws.gauss(0, 0.01))))
    tile, *others = knobs.weigh(trials, ["S", "Y"])["items"]
    assert (tile.stage, tile.name, [value.value for value in tile.values]) == ("Y", "tile", ["False", "True"])
    shares = {knob.key: knob.share for knob in (tile, *others)}
    assert shares == pytest.approx({"stage1.tile": 0.9, "stage0.order": 0.1, "noise": 0}, abs=0.07)
    assert knobs.weigh(trials[: knobs.FEWEST_TRIALS - 1], [])["items"] is None
    assert {knob.share for knob in knobs.weigh([(values, 1.0) for values, _ in trials], [])["items"]} == {0}


AWKWARD = """
def größe(
    np: f32[M], lw: bf16[M], kernel: i32[M], __debug__: f16[1], result: f32, n: i32, self: bool, R: size
) -> f32[M]:
    Y[i] = sum(np[kernel[i]] + f32(lw[i]) + f32(__debug__[0]) + result + f32(n) + f32(self) for r in range(R))
    return Y
"""


@pytest.mark.parametrize(
    ("source", "sizes", "constant", "expected"),
    [
        (AWKWARD, {"M": (1, 3), "R": (1, 2)}, ["lw", "__debug__"], [10, 10, 10]),
        (library.source("matmul"), {"M": 1, "N": 1, "K": 5}, ["A", "B"], [[5]]),
    ],
)
def test_the_snippet_runs_whatever_the_names(source, sizes, constant, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kernel, names = lw.build(source, "", sizes, constant=constant), {}
    file = snippets.file_name(kernel.name, kernel.artifact)
    kernel.save(file)
    exec(snippets.usage(pose(source, sizes, constant), file), names)
    assert names["result"].tolist() == expected
