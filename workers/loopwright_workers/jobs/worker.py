"""A worker: takes the jobs for its hardware, one at a time."""

from loopwright_runtime.target import Target


def run_worker(database_url: str, target: Target) -> None:
    """Work until SIGTERM or SIGINT, then hand the present job back and return. Call it on the main thread.

    Logs to the `loopwright.worker` logger. Raises TargetError if this machine cannot run `target`.
    """
    raise NotImplementedError
