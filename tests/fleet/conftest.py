import sys
from contextlib import closing

import pytest

from tests.fleet.daemons import Daemons
from tests.workers.support import ROOT, Site

_RIGGED_WORKER = """
import os, time
from dataclasses import replace
from loopwright_runtime.host import host_target
from loopwright_workers import logs
from loopwright_workers.jobs import slices
from loopwright_workers.jobs.worker import run_worker
from tests.workers import rigged
logs.configure()
toolchain = rigged.Script({kernels}, endless={endless}).toolchain(os.environ["TMPDIR"])
{changes}
run_worker(None, host_target(), toolchain=toolchain)
"""


@pytest.fixture
def daemons(tmp_path):
    with closing(Daemons(tmp_path)) as daemons:
        yield daemons


@pytest.fixture
def site(daemons):
    """The daemons' own database."""
    site = Site(daemons.folder)
    with site.store:
        yield site


@pytest.fixture
def rigged_worker(daemons):
    """Starts a worker whose search proposes these rigged kernels, and waits until it is there. `changes` is code."""

    def start(changes="", kernels=("slow",), endless=True):
        code = _RIGGED_WORKER.format(changes=changes, kernels=kernels, endless=endless)
        worker = daemons.run([sys.executable, "-c", code], PYTHONPATH=str(ROOT))
        worker.wait_for("takes jobs")
        return worker

    return start
