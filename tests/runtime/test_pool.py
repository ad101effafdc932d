import ctypes
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest

from loopwright_runtime.glue import compile_glue
from loopwright_runtime.host import usable_threads
from loopwright_runtime.jit import llvm
from loopwright_runtime.pool import compile_pool, shared_pool

Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32)
Run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, Task, ctypes.c_void_p, ctypes.c_int32)

needs_two_cores = pytest.mark.skipif(usable_threads() < 2, reason="needs two cores")


@pytest.fixture(scope="module", autouse=True)
def own_threads():
    """Other tests import PyTorch, and the process's pool then uses its threads."""
    with patch("loopwright_runtime.pool._pools", []):
        yield


def on_pool(function, slots):
    pool = shared_pool()
    Run(ctypes.c_void_p.from_address(pool).value)(pool, Task(lambda _, slot: function(slot)), None, slots)


def on_a_worker(function):
    """Slot 0 holds the caller until a worker has taken slot 1."""
    results, taken = [], threading.Event()

    def task(slot):
        if slot == 1:
            taken.set()
            results.append(function())
        else:
            taken.wait(20)

    on_pool(task, 2)
    return results[0]


def run_script(text, **environment):
    prelude = "from tests.runtime.handwritten import *\nfrom loopwright_runtime.kernel import *\nimport os, threading\n"
    finished = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", prelude + textwrap.dedent(text)],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (finished.returncode, finished.stderr) == (0, "")
    return finished.stdout.split()


@pytest.mark.parametrize("slots", [0, 1, 2, 3, 100])
def test_every_slot_runs_once_from_any_number_of_callers(slots):
    def call(_):
        seen = []
        on_pool(seen.append, slots)
        return sorted(seen)

    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(call, range(100))) == [list(range(slots))] * 100


def test_a_task_may_use_the_pool_itself():
    seen = []
    on_pool(lambda outer: on_pool(lambda inner: seen.append((outer, inner)), 2), 2)
    assert sorted(seen) == [(0, 0), (0, 1), (1, 0), (1, 1)]


@needs_two_cores
def test_a_sleeping_worker_is_woken_and_awaited():
    for _ in range(3):
        time.sleep(0.01)
        assert on_a_worker(lambda: time.sleep(0.02) or threading.get_ident()) != threading.get_ident()


@needs_two_cores
def test_workers_block_signals_and_leave_the_caller_its_core():
    blocked, cores = on_a_worker(lambda: (signal.pthread_sigmask(signal.SIG_BLOCK, []), os.sched_getaffinity(0)))
    assert {signal.SIGINT, signal.SIGTERM} <= blocked
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])
    assert len(os.sched_getaffinity(0) - cores) == 1


@needs_two_cores
def test_workers_round_as_their_caller_does():
    libm = ctypes.CDLL("libm.so.6")
    upward = {"x86_64": 0x800, "aarch64": 0x400000}[os.uname().machine]
    tiny = 1e-30
    assert on_a_worker(lambda: 1 + tiny) == 1
    libm.fesetround(upward)
    try:
        assert on_a_worker(lambda: 1 + tiny) > 1
    finally:
        libm.fesetround(0)
    assert on_a_worker(lambda: 1 + tiny) == 1


@pytest.mark.parametrize("limit", [1, 2])
def test_no_more_threads_start_than_the_process_may_use(limit):
    script = """
        inputs = scale_inputs()
        before = len(os.listdir("/proc/self/task"))
        Kernel(scale_artifact())(*inputs)
        print(len(os.listdir("/proc/self/task")) - before)
    """
    assert run_script(script, LOOPWRIGHT_THREADS=str(limit)) == [str(min(limit, usable_threads()) - 1)]


def test_forking_and_exiting_are_safe_while_other_threads_call_and_load():
    script = """
        kernel, inputs = Kernel(scale_artifact()), scale_inputs(200, 300)
        expected = kernel(*inputs)
        def forever(action):
            while True:
                action()
        for action in (lambda: kernel(*inputs), lambda: load(scale_artifact())):
            threading.Thread(target=forever, args=[action], daemon=True).start()
        for _ in range(10):
            if (child := os.fork()) == 0:
                right = all((each(*inputs) == expected).all() for each in (kernel, load(scale_artifact())))
                os._exit(len(os.listdir("/proc/self/task")) if right else 99)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_script(script) == [str(min(usable_threads(), 4))] * 10


@pytest.mark.parametrize(("machine", "elf_machine"), [("x86_64", 62), ("aarch64", 183)])
@pytest.mark.parametrize("compile_for", [compile_pool, compile_glue])
def test_native_code_compiles_for_every_machine(compile_for, machine, elf_machine):
    llvm().initialize_all_targets()
    llvm().initialize_all_asmprinters()
    code = compile_for(machine)
    assert (code[:4], code[18]) == (b"\x7fELF", elf_machine)
