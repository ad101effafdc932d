"""`loopwright migrate`, `gc` and `schedules`."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

import loopwright as lw
from loopwright._cli import app
from loopwright_migrations import REVISIONS
from loopwright_service import sources
from loopwright_store import Challenger, Hardware, JobRequest, Key, Store, TrialResult
from tests.client.support import MATMUL, assert_multiplies, code_blocks, eventually, started
from tests.store.support import GRAVITON, HASWELL, ZEN

[SAMPLE] = code_blocks("docs/database.md", "json")
FILE = Path("best.json")


def run(*arguments, code=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def answer(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


def sample(**changes):
    """The manual's file, with a second entry that is changed."""
    document = json.loads(SAMPLE)
    document["schedules"].append({**document["schedules"][0], **changes})
    return json.dumps(document)


def win(store, hardware: Hardware, schedule, sizes, **options):
    operator = sources.stored(MATMUL)
    store.operators.add(operator)
    key = Key(operator.id, sizes, hardware.isa, hardware.threads, ("B",), "fixed")
    _, lease = store.queue.submit_and_claim(JobRequest(key, MATMUL, 5, **options), hardware)
    store.trials.add(lease, TrialResult("", {}, "crashed"))
    challenger = Challenger(f"machine code {schedule}".encode(), "1", schedule, 0.5)
    store.winners.promote(lease, challenger, replaces=store.winners.get(lease.job.key))
    return store.queue.finish(lease)


def test_migrate_says_what_it_did(empty_url, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_DATABASE_URL", empty_url)
    assert run("migrate").stdout.startswith(f"created schema {REVISIONS[-1]} in ")
    again = run("migrate").stdout
    assert f"already has schema {REVISIONS[-1]}" in again
    assert "word" not in again


def test_migrate_explains_a_wrong_password_without_it(postgres, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_DATABASE_URL", f"postgres://loopwright:secret@127.0.0.1:{postgres.port}/postgres")
    output = run("migrate", "--json", code=1).output
    assert "password authentication failed" in output
    assert "secret" not in output


def test_gc_goes_by_age_and_a_dry_run_only_counts():
    with Store() as store:
        win(store, ZEN, "", {"M": 1, "K": 1, "N": 1})
    assert [answer("gc", *age)["trials"] for age in ([], ["--older-than", " 1.5 H"])] == [0, 0]
    assert "would remove" in run("gc", "--older-than", "0", "--dry-run").stdout
    assert [answer("gc", "--older-than", "0s")["trials"] for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("age", ["30", "-1d", "soon", "5ms", ""])
def test_gc_refuses_an_age_that_it_would_have_to_guess(age):
    assert "is not an age" in run("gc", f"--older-than={age}", code=2).stderr


def test_schedules_travel_with_their_whole_key_and_only_once(database_url, monkeypatch):
    sizes, hints = {"M": (1, 64), "K": 8, "N": 8}, {"weights": {"M": {7: 2.0}}, "ranges": {"A": (0, 1.5)}}
    schedules = [f"outer, inner = s0.split(v0, {factor})\n" for factor in (2, 4, 8)]
    with Store() as store:
        win(store, ZEN, schedules[0], sizes)
        jobs = [
            win(store, chip, text, sizes, **hints) for chip, text in zip((ZEN, HASWELL), schedules[1:], strict=True)
        ]
        jobs.append(win(store, GRAVITON, "", {"M": 1, "K": 8, "N": 8}, inputs=b"private"))
    assert "sample inputs are not exported" in run("schedules", "export", str(FILE)).stderr
    text = FILE.read_text()
    assert "C.split(i, 4)" in text
    assert not any(word in text for word in ("machine code", "private", "split(i, 2)"))
    assert answer("schedules", "import", str(FILE))["jobs"] == []

    monkeypatch.setenv("LOOPWRIGHT_DATABASE_URL", database_url)
    assert answer("schedules", "import", str(FILE), "--dry-run") == {"dry_run": True, "new": 3, "known": 0, "jobs": []}
    assert "--target cpu:aarch64 --threads 8" in run("schedules", "import", str(FILE), "--budget", "3s").stderr
    with Store() as store:
        job = store.queue.finish(store.queue.claim(ZEN))
        assert (job.key, job.weights, job.ranges, job.budget_seconds) == (jobs[0].key, *hints.values(), 3)
        assert (job.starts, job.best) == (tuple(schedules[1:]), None)
        assert answer("schedules", "import", str(FILE)) == {"dry_run": False, "new": 0, "known": 3, "jobs": []}
        assert {(job.key, job.key.sizes["M"]) for job in store.jobs.page(state="queued").items} == {(jobs[2].key, 1)}


def test_a_worker_builds_checks_and_times_what_was_imported():
    illegal = ["outer, inner = C.split(i, 0)"]
    with started("worker", "--threads", "1"), Store() as store:
        [worker] = eventually(store.workers.all)
        document = json.loads(sample(schedule=illegal))
        for entry in document["schedules"]:
            entry["target"] = worker.hardware.isa
        FILE.write_text(json.dumps(document))
        [name] = answer("schedules", "import", str(FILE), "--threads", "1", "--budget", "60")["jobs"]

        def outcomes():
            return {trial.result.schedule: trial.result.outcome for trial in store.trials.page(name).items}

        starts = store.jobs.get(name).starts
        eventually(lambda: set(starts) <= set(outcomes()))
        assert [outcomes()[start] for start in starts] == ["measured", "refused"]
        job = store.jobs.cancel(name)
        Path("best.lwk").write_bytes(store.artifacts.get(job.best.artifact))
    assert_multiplies(lw.load("best.lwk"), 64, 64, 64)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_has_saved_is_the_same_file(encoding):
    FILE.write_text(SAMPLE, encoding=encoding, newline="\r\n")
    assert answer("schedules", "import", str(FILE))["new"] == 1
    FILE.write_text(SAMPLE)
    assert answer("schedules", "import", str(FILE))["new"] == 0


BAD_FILES = {
    "is not whole, valid JSON": SAMPLE[:200],
    "recursion": "[" * 100_000,
    "is not a file of schedules": "[]",
    "has format 2, and this release reads format 1": SAMPLE.replace('"format": 1', '"format": 2'),
    "entry 2: artifact: Extra inputs": sample(artifact="UEsDBA=="),
    "entry 2: threads: Input should be a valid integer": sample(threads="many"),
    "entry 2: target: 'cpu' is none of cpu:x86-64": sample(target="cpu"),
    "entry 2: numerics: ": sample(numerics="loose"),
    "entry 2: line 1 of its operator": sample(operator=["def broken("]),
    "entry 2: line 2 of its schedule": sample(schedule=["C.vectorize(j)", "import os"]),
    "has no size 'Z'": sample(sizes={"Z": 1}),
    "must be a whole number": sample(sizes={"M": 1.5, "K": 1, "N": 1}),
    "the limit for a job is": sample(sizes={"M": 10**6, "K": 10**6, "N": 10**6}),
    "a range is given for 'Z'": sample(ranges={"Z": [0, 1]}),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_whole(cause, home):
    FILE.write_text(BAD_FILES[cause])
    assert cause in run("schedules", "import", str(FILE), code=2).stderr
    assert not home.exists()


def test_an_export_never_overwrites_the_database(home):
    run("migrate")
    assert "it is the database" in run("schedules", "export", str(home / "loopwright.db"), code=2).stderr
