"""The processes of one job."""

from contextlib import ExitStack
from typing import Self

from loopwright_workers.trials.builders import Builders
from loopwright_workers.trials.runner import Runner


class Rig:
    """They start at once, so make the rig early: their imports then overlap whatever comes before the job."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self.renew()

    def renew(self) -> None:
        """Replace the processes, to run another job."""
        self._stack.close()
        with ExitStack() as stack:
            self.runner = Runner()
            stack.callback(self.runner.close)
            self.builders = Builders()
            stack.callback(self.builders.close)
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
