"""Jobs submitted over HTTP, and a record of all that was ever seen of them, to hold the end against."""

import hashlib
from collections import Counter
from contextlib import suppress
from tempfile import NamedTemporaryFile

import httpx

import loopwright as lw
from loopwright_store import DatabaseUnavailableError
from tests.client.support import MATMUL, assert_multiplies
from tests.fleet.daemons import until

_BUDGETS = (0.5, 1.0, 1.5, 1.5, 2.0, 4.5)
"""The last is long enough to give way."""


class Ledger:
    def __init__(self, store, port, random):
        self.store = store
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
        self.requests = {}
        self.ended = {}
        self._random = random
        self._trials = {}
        self._artifacts = {}

    def next_request(self):
        sizes = {"M": 3 + len(self.requests), "K": self._random.randint(2, 48), "N": self._random.randint(2, 48)}
        return {"source": MATMUL, "sizes": sizes, "target": "cpu", "budget_seconds": self._random.choice(_BUDGETS)}

    def post(self, request):
        """The answer, or None if the API is down."""
        with suppress(httpx.TransportError):
            return self.http.post("/v1/jobs", json=request, headers={"Idempotency-Key": f"job-{len(self.requests)}"})
        return None

    def submit(self, request=None):
        """Insist, as a client would, until the job is accepted."""
        request = request or self.next_request()

        def accepted():
            answer = self.post(request)
            assert answer is None or answer.status_code in (202, 503), answer.text
            return answer is not None and answer.is_success and answer.json()["id"]

        job = until(accepted)
        self.requests[job] = request
        return job

    def look(self):
        """The jobs as they are now. Nothing that was once saved may have changed."""
        jobs = self.store.jobs.page().items
        for job in jobs:
            if job.id in self.ended:
                assert job == self.ended[job.id], "a job changed after its end"
            elif not job.is_live:
                self.ended[job.id] = job
            if job.trials != len(self._trials.get(job.id, ())):
                self._read_trials(job)
            if job.best is not None:
                self._artifacts[job.best.artifact] = job.id
        return jobs

    def wait(self, condition):
        def holds():
            with suppress(DatabaseUnavailableError):
                return condition(self.look())

        return until(holds)

    def assert_nothing_is_lost(self, daemons):
        jobs = self.wait(lambda jobs: not any(job.is_live for job in jobs) and jobs)
        assert {job.id: (job.state, job.error) for job in jobs} == dict.fromkeys(self.requests, ("succeeded", None))
        # A worker can be killed between a job's end and its log line, so some have none.
        assert set(Counter(event["job"] for event in daemons.logged("succeeded after")).values()) == {1}
        assert not [event for event in daemons.logged("") if "traceback" in event or "Traceback" in event["message"]]
        for job in jobs:
            assert [trial.number for trial in self._read_trials(job)] == list(range(1, job.trials + 1))
            key = {name: self.requests[job.id][name] for name in ("source", "sizes", "target")}
            assert self.http.post("/v1/kernels/resolve", json=key).json()["artifact"] == job.best.artifact
            self._artifacts |= {winner.artifact: job.id for winner in self.store.winners.history(job.key)}
        for sha256, job in self._artifacts.items():
            self.assert_is_right(sha256, job)

    def assert_is_right(self, sha256, job):
        data = self.http.get(f"/v1/artifacts/{sha256}").raise_for_status().content
        assert hashlib.sha256(data).hexdigest() == sha256
        with NamedTemporaryFile(suffix=".lwk", buffering=0) as file:
            file.write(data)
            kernel = lw.load(file.name)
        assert_multiplies(kernel, *(self.requests[job]["sizes"][name] for name in "MKN"))

    def _read_trials(self, job):
        seen, trials = self._trials.get(job.id, ()), self.store.trials.page(job.id, limit=10_000).items
        assert trials[: len(seen)] == seen, "a saved trial was lost or changed"
        self._trials[job.id] = trials
        return trials
