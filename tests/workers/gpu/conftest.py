import os

import pytest

from tests.workers.support import ROOT

STAND_IN = ROOT / "tests" / "gpu" / "stand_in"


@pytest.fixture(scope="module")
def pycuda(gpu, pytestconfig):
    """A GPU to tune on. The mock's comes with a stand-in for PyCUDA, which yields to the real one if that is there."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if not pytestconfig.getoption("real_gpu"):
            monkeypatch.syspath_prepend(STAND_IN)
            monkeypatch.setenv("PYTHONPATH", str(STAND_IN), prepend=os.pathsep)
        yield
