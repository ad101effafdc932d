"""What the simulator raises."""

from loopwright_runtime.errors import Error


class SimulationError(Error):
    """A program did something undefined, or asked more of a GPU than it has. `stage` was being computed, if any was."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.stage: str | None = None

    def __str__(self) -> str:
        return self.cause if self.stage is None else f"{self.cause} (while computing {self.stage})"
