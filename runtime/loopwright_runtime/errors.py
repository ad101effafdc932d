"""The errors that users see. Anything else that escapes is a bug in Loopwright."""


class Error(Exception):
    """The base of every error that Loopwright raises on purpose."""


class SourceError(Error):
    """A fault in a text. `line` and `column` count from 1, and are None when no one place is at fault."""

    def __init__(self, cause: str, line: int | None = None, column: int | None = None) -> None:
        super().__init__(cause, line, column)
        self.cause = cause
        self.line = line
        self.column = column

    def __str__(self) -> str:
        return self.cause if self.line is None else f"line {self.line}, column {self.column}: {self.cause}"


class OperatorError(SourceError):
    """An operator is malformed, or its sizes are missing, break a condition or lead a read out of bounds."""


class ScheduleError(SourceError):
    """A schedule is malformed, or one of its steps cannot take effect."""


class TargetError(Error, ValueError):
    """A target is unknown, or this machine cannot serve as it."""


class ArtifactError(Error):
    """An artifact is damaged, too new, or made for another machine."""


class DeviceError(Error):
    """A GPU's driver refused or failed a request."""


class TuningError(Error):
    """A job could not start, or ended without a verified kernel."""


class ServiceError(Error):
    """The service or its database could not be reached, or refused a request."""
