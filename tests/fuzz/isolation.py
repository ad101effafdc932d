"""Checks cases in a child process, so that a crash or a hang is one more failure."""

import gc
import signal

from tests.forks import CONTEXT
from tests.fuzz.case import Failure, Outcome
from tests.fuzz.check import check

_CASES_IN_A_LIFE = 500


class Child:
    """`patience` is how many seconds one phase of a case may take."""

    def __init__(self, patience=30, checker=check):
        self._patience, self._checker = patience, checker
        self._process = self._connection = None
        self._cases = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def check(self, job):
        if self._process is None:
            self._connection, theirs = CONTEXT.Pipe()
            self._process = CONTEXT.Process(target=_serve, args=(theirs, self._checker), daemon=True)
            self._process.start()
            theirs.close()
        outcome = self._outcome_of(job)
        self._cases += 1
        # Wrong native code may have damaged the process's memory, and the next case must not take the blame.
        if self._cases >= _CASES_IN_A_LIFE or (outcome.failure and outcome.failure.cause.startswith("native")):
            self._stop()
        return outcome

    def _outcome_of(self, job):
        phase, case = "start", None
        try:
            self._connection.send(job)
            while self._connection.poll(self._patience):
                message = self._connection.recv()
                if isinstance(message, Outcome):
                    return message
                phase, case = message
            failure = Failure(f"{phase}: hang", f"no progress in {self._patience} s")
        except (EOFError, ConnectionError):
            self._process.join()
            code = self._process.exitcode
            ending = signal.Signals(-code).name if code < 0 else f"exit status {code}"
            failure = Failure(f"{phase}: crash: {ending}", f"the process ended with {ending}")
        self._stop()
        return Outcome(case, failure)

    def _stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
        self._process, self._cases = None, 0


def _serve(connection, checker):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()
    gc.set_threshold(50_000)
    while True:
        try:
            job = connection.recv()
        except EOFError:
            return
        connection.send(checker(job, lambda phase, case: connection.send((phase, case))))
