"""What checking and timing ask of the driver."""

import json
import subprocess
import sys

from tests.workers.support import ROOT

# What the trial process does, with the mock's counters in sight.
TIMING = """
import json, os, pathlib, sys
from loopwright_runtime.host import tuning_target
from loopwright_workers.checking import Hints
from loopwright_workers.task import Task
from loopwright_workers.trials.bench import Bench, Passed
from tests.gpu.mock import Mock
from tests.workers import rigged
from tests.workers.gpu.rigged import SIZE, compile_rigged, schedule

mock, task = Mock(None), Task(rigged.SOURCE, {"N": SIZE}, ["W"], tuning_target("cuda"))
bench = Bench(task, Hints(), 0, pathlib.Path(sys.argv[1]))
kernel = compile_rigged(task.problem, schedule("fast"), task.target)
assert bench.check(kernel, 60) == Passed()
call, allocations = bench._challenger.call, mock.allocations
facts = {"once": call.once(), "first": call.repeat(40) / 40}
launches, replays = mock.calls("cuLaunchKernel"), mock.calls("cuGraphLaunch")
facts["second"] = call.repeat(40) / 40
facts["launches"], facts["replays"] = mock.calls("cuLaunchKernel") - launches, mock.calls("cuGraphLaunch") - replays
del call
for _ in range(3):
    assert bench.check(kernel, 60) == Passed()
facts["leaked"] = mock.allocations - allocations
facts["libraries"] = mock.calls("cuLibraryLoadData") - mock.calls("cuLibraryUnload")
facts["graphs"] = mock.calls("cuGraphInstantiateWithFlags") - mock.calls("cuGraphExecDestroy")
print(json.dumps(facts), flush=True)
os._exit(0)
"""


def test_timing_replays_graphs_and_candidates_leave_nothing_behind(pycuda, mock_gpu, tmp_path):
    facts = json.loads(subprocess.check_output([sys.executable, "-c", TIMING, tmp_path], cwd=ROOT, timeout=120))
    # The mock's clock counts instructions, so every call takes the same time, to the precision of a float.
    assert abs(facts["first"] / facts["once"] - 1) < 1e-4
    assert facts["second"] == facts["first"]
    assert (facts["launches"], facts["replays"]) == (0, 3)  # One as a head start, and two of 32 calls.
    assert (facts["leaked"], facts["libraries"], facts["graphs"]) == (0, 1, 0)
