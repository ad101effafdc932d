"""Fixtures that give a test, in any folder, a CUDA driver. Child processes get it through the environment.

| Fixture | `make test` | `make test-gpu` |
|---|---|---|
| `gpu` | The mock, with one sm_90 device | The real device |
| `mock_gpu` | The same, and a `Mock` to configure it, count calls and plant failures | Not run |
| `real_gpu` | Skipped | The real device |

`gpu` lasts for a module, so that fixtures of that scope can use it. A process keeps the first driver that it opens:
test a machine with no driver in a child process, from a module that does not use these fixtures.
"""

import ctypes

import pytest

from tests.gpu import mock


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="run only the tests that use a GPU, on a real one")
    parser.addoption("--gpu-samples", type=int, help="how many schedules of each suite operator to run on the device")
    parser.addoption("--gpu-seeds", help="which random operators to run on the device: A..B, which leaves out B")
    parser.addoption("--cutlass", help="CUTLASS's include folder, to run kernels that nvcc builds from its headers")


def pytest_sessionstart(session):
    if not session.config.getoption("real_gpu"):
        return
    try:
        status = ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError as error:
        raise pytest.UsageError(f"these tests need an NVIDIA GPU, but no driver is installed ({error})") from None
    if status != 0:
        raise pytest.UsageError(f"these tests need an NVIDIA GPU, but the driver finds none (cuInit gave {status})")


def pytest_ignore_collect(collection_path, config):
    return True if collection_path.name == "test_cute.py" and not config.getoption("cutlass") else None


def pytest_collection_modifyitems(config, items):
    def suits_hardware(item):
        return "gpu" in item.fixturenames and "mock_gpu" not in item.fixturenames

    if config.getoption("real_gpu"):
        config.hook.pytest_deselected(items=[item for item in items if not suits_hardware(item)])
        items[:] = filter(suits_hardware, items)
        return
    for item in items:
        if "real_gpu" in item.fixturenames:
            item.add_marker(pytest.mark.skip(reason="needs a real GPU: run `make test-gpu` on a machine with one"))


@pytest.fixture(scope="module")
def gpu(pytestconfig):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if not pytestconfig.getoption("real_gpu"):
            mock.library()
            mock.Mock(monkeypatch).configure()
        yield


@pytest.fixture(scope="module")
def real_gpu(gpu):
    """Its name is what makes a test skip without `--real-gpu`."""


@pytest.fixture
def mock_gpu(gpu, monkeypatch):
    return mock.Mock(monkeypatch)


@pytest.fixture(autouse=True)
def _recovered_mock(request, pytestconfig):
    if "gpu" in request.fixturenames and not pytestconfig.getoption("real_gpu"):
        mock.library().mock_recover()
