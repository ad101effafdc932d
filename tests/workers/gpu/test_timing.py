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
call, allocations = bench._challenger.calls[0], mock.allocations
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


SLOW_DRIVER = """
import os, pathlib, sys
from loopwright_compiler import compile_kernel
from loopwright_runtime.host import tuning_target
from loopwright_workers.checking import Hints
from loopwright_workers.task import Task
from loopwright_workers.trials.bench import Bench, Passed

source = "def twice(X: f32[N]) -> f32[N]:\\n    Y[i] = 2 * X[i]\\n    return Y"
task = Task(source, {"N": 8}, [], tuning_target("cuda"))
kernel = compile_kernel(task.problem, "outer, inner = Y.split(i, 4)\\nY.vectorize(inner)", task.target)
assert "_general" in kernel.ptx
bench = Bench(task, Hints(), 0, pathlib.Path(sys.argv[1]))
assert bench.check(kernel, 60) == Passed()
vars(task)["generous_seconds"] = 0.1
os.environ["MOCK_CUDA_COMPILE_MILLISECONDS"] = "300"
assert bench._first._call_again(kernel, 0.1, bench.device.moved[0]) is None
os._exit(0)
"""


def test_the_time_to_compile_a_general_version_does_not_count_against_a_winner(pycuda, mock_gpu, tmp_path):
    assert subprocess.run([sys.executable, "-c", SLOW_DRIVER, tmp_path], cwd=ROOT, timeout=120).returncode == 0
