"""The main program of a trial process: it holds one object, and calls on it what its parent sends."""

import faulthandler
import importlib
import os
import resource
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from loopwright_runtime.errors import TuningError
from loopwright_workers.processes import die_with_parent


def _confine(memory_bytes: int) -> None:
    die_with_parent(signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Unlike the address space, this leaves out what the allocator merely reserves.
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or soft > memory_bytes:
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, hard))
    # The time limit of a call is this signal's default action, whatever the parent has done with it.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    faulthandler.disable()


def _serve(connection: Connection) -> NoReturn:
    """Answer each `(method, arguments)` with one value. The first message makes the object, and has no answer."""
    make, arguments = connection.recv()
    held: Any = make(*arguments)
    while True:
        method, arguments = connection.recv()
        connection.send(method(held, *arguments))


def main(descriptor: str, unconfined: str, module: str, memory_bytes: str) -> NoReturn:
    _confine(int(memory_bytes))
    os.close(int(unconfined))
    importlib.import_module(module)  # Now, while there is nothing else to do.
    connection = Connection(int(descriptor))
    try:
        _serve(connection)
    except TuningError as error:
        connection.send(error)
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # A kernel's threads may be in any state, so wait for none.


if __name__ == "__main__":
    main(*sys.argv[1:])
