from tests.gpu.conftest import cuda

__all__ = ["cuda"]
