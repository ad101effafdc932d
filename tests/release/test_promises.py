"""Programs written against a release keep working, and what it stored still opens.

Each numbered folder has what that release wrote. Never edit one, nor take a line out of `surface.txt`.
"""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient

import loopwright as lw
from loopwright_runtime.host import runnable_instruction_sets
from loopwright_runtime.target import X86_64_V3
from loopwright_service import create_app
from loopwright_store import Store
from tests.release.surface import PROMISED, surface

KEY = ("operator", "sizes", "target", "threads", "constant", "numerics")


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def pins(stored):
    return json.loads((stored / "kernels" / "loopwright.lock").read_text())["kernels"]


def assert_right(kernel):
    rows = kernel.sizes.get("M", 2)
    x, w, bias = (np.arange(np.prod(shape), dtype=np.float32).reshape(shape) for shape in ((rows, 5), (7, 5), (7,)))
    assert (kernel(x, w, bias) == x @ w.T + bias).all()


def test_the_public_surface_loses_nothing_and_grows_only_on_purpose():
    pytest.importorskip("torch")
    promised, present = set(PROMISED.read_text().splitlines()), surface()
    assert sorted(promised - present) == []
    assert sorted(present - promised) == [], "make these private, or run `python -m tests.release.surface`"


def test_a_database_serves_its_jobs_trials_and_kernels(stored):
    with closing(sqlite3.connect(stored / "loopwright.db")) as connection:
        connection.executescript((stored / "database.sql").read_text())
        counts = dict(connection.execute("SELECT job_id, count(*) FROM trials GROUP BY job_id"))
    with Store(stored / "loopwright.db") as store, TestClient(create_app(store)) as client:
        jobs = [job["id"] for job in client.get("/v1/jobs").json()["items"]]
        assert {job: len(client.get(f"/v1/jobs/{job}/trials").json()["items"]) for job in jobs} == counts != {}
        for pin in pins(stored):
            answer = client.post("/v1/kernels/resolve", json={field: pin[field] for field in KEY}).json()
            file = client.get(f"/v1/artifacts/{answer['artifact']}").content
            assert file == (stored / "kernels" / pin["file"]).read_bytes()


@pytest.mark.skipif(X86_64_V3 not in runnable_instruction_sets(), reason="the stored kernels need AVX2")
def test_a_lock_file_gives_its_kernels(stored):
    source, sizes = (stored / "affine.op").read_text(), {"M": 3, "K": 5, "N": 7}
    with lw.Client(lock=stored / "kernels" / "loopwright.lock") as client:
        kernel = client.kernel(source, sizes, constant=["W", "Bias"])
        assert kernel.artifact in [pin["artifact"] for pin in pins(stored)]
        assert_right(kernel)
    for pin in pins(stored):
        assert_right(lw.load(stored / "kernels" / pin["file"]))


def test_exported_schedules_still_build(stored):
    for entry in json.loads((stored / "schedules.json").read_text())["schedules"]:
        source, schedule = "\n".join(entry["operator"]), "\n".join(entry["schedule"])
        sizes = {
            name: tuple(map(s.get, ("min", "max"))) if isinstance(s, dict) else s for name, s in entry["sizes"].items()
        }
        assert_right(lw.build(source, schedule, sizes, "sim", entry["constant"]))


def test_manifests_name_the_same_jobs(stored):
    command = [sys.executable, "-m", "loopwright", "submit", "--dry-run", "--json", "--threads", "1"]
    expected = sorted(json.dumps([pin[field] for field in KEY], sort_keys=True) for pin in pins(stored))
    for manifest in stored.glob("jobs.*"):
        jobs = json.loads(subprocess.check_output([*command, manifest]))["jobs"]
        assert sorted(json.dumps([job[field] for field in KEY], sort_keys=True) for job in jobs) == expected
