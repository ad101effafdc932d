import os
import tempfile

import pytest

from tests.workers.support import ROOT

STAND_IN = ROOT / "tests" / "gpu" / "stand_in"


@pytest.fixture(scope="module")
def pycuda(gpu, pytestconfig, tmp_path_factory):
    """A GPU to tune on. The mock's comes with a stand-in for PyCUDA, which yields to the real one if that is there."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if not pytestconfig.getoption("real_gpu"):
            monkeypatch.syspath_prepend(STAND_IN)
            monkeypatch.setenv("PYTHONPATH", str(STAND_IN), prepend=os.pathsep)
        # The locks lie there, and tests should not wait for the machine's real jobs.
        folder = str(tmp_path_factory.mktemp("locks"))
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield
