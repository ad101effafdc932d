import pytest

from tests.gpu.bare import Bare


@pytest.fixture
def cuda(gpu):
    with Bare() as driver:
        yield driver
