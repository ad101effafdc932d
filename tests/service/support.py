"""Operators, and a worker's writes made by hand: the service never looks inside a kernel."""

from loopwright_compiler import translate_schedule
from loopwright_compiler.language import canonical_source, parse_operator
from loopwright_store import Challenger, Hardware, TrialResult

SOURCE = '''\
def row_sum(A: f32[M, N], Scale: f32[M], S: size = 2) -> f32[M]:
    """Scaled sums of <b>rows</b>."""
    T[i] = sum(A[i, k] for k in range(N))
    R[i] = T[i] * Scale[i] * S
    return R
'''
SCHEDULE = "T.vectorize(k)\nR.parallel(i)\n"

RENAMED = """\
# The same operator, in other words.
def totals(A: f32[M, N], Scale: f32[M], S: size = 2) -> f32[M]:
    Total[row] = sum(A[row, column] for column in range(N))
    Out[line] = Total[line]*Scale[line]*S
    return Out
"""
RENAMED_SCHEDULE = "Total.vectorize(column)\nOut.parallel(line)\n"

JOB = {"source": SOURCE, "sizes": {"M": 8, "N": 16}}

ZEN = Hardware("cpu:x86-64-v3", "zen3", 4)
HASWELL = Hardware("cpu:x86-64-v3", "haswell", 4)
GRAVITON = Hardware("cpu:aarch64", "neoverse-v1", 8)


def publish(store, lease, code=b"code", seconds=0.001):
    schedule = translate_schedule(SCHEDULE, parse_operator(SOURCE), parse_operator(canonical_source(SOURCE)))
    trial = store.trials.add(lease, TrialResult(schedule, {"lanes": 8}, "measured", seconds))
    challenger = Challenger(code, "1.0", schedule, seconds, {"points": 64}, trial.number)
    return store.winners.promote(lease, challenger, replaces=store.winners.get(lease.job.key))


def tune(client, store, hardware=ZEN, code=b"code", **fields):
    job = client.post("/v1/jobs", json=JOB | fields).json()
    lease = store.queue.claim(hardware, job_id=job["id"])
    winner = publish(store, lease, code)
    store.queue.finish(lease)
    return winner


def problem(response, status):
    """The problem document that the response must be."""
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json"), (
        response.text
    )
    document = response.json()
    assert document["status"] == status
    assert document["type"] and document["title"] and document["detail"]
    return document
