"""The REST service. It reads and checks operators, and never compiles or runs a kernel."""

from loopwright_service.app import create_app

__all__ = ["create_app"]
