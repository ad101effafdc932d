"""Runs `loopwright` in forks of one warm process, since a new one spends most of its life on imports.

As a module, this is that process. As a script, it is the command, and hands its arguments and streams to a fork.
"""

import json
import os
import socket
import sys

MOST_BUDGET_SECONDS = 0.01
_LARGEST_SIZE, _SMALL_SIZE = 256, 8


def with_small_budget(request, *arguments, original, **named):
    """In place of `JobRequest.__init__`, which every way to a job goes through."""
    original(request, *arguments, **named)
    object.__setattr__(request, "budget_seconds", min(request.budget_seconds, MOST_BUDGET_SECONDS))


def _with_small_sizes(arguments):
    import re

    def small(number):
        return number[0] if int(number[0]) <= _LARGEST_SIZE else str(_SMALL_SIZE)

    is_slow = arguments[:1] == ["tune"]
    return [re.sub(r"(?<=[=.])\d+", small, word) if is_slow and "=" in word else word for word in arguments]


def _run(connection):
    import signal

    from loopwright._cli import main

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, streams, *_ = socket.recv_fds(connection, 1 << 18, 3)
    arguments, folder, environment = json.loads(message)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdout, sys.stderr = (os.fdopen(number, "w", buffering=1) for number in (1, 2))
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv, code = ["loopwright", *_with_small_sizes(arguments)], 0
    try:
        main()
    except SystemExit as ending:
        code = ending.code or 0
    sys.stdout.flush()
    connection.send(bytes([code]))
    os._exit(0)


def _serve(descriptor):
    import gc
    import signal
    from functools import partialmethod

    import alembic.command  # noqa: F401

    import loopwright._cli.benching
    import loopwright._cli.tuning
    import loopwright._client.client  # noqa: F401
    import loopwright_workers.jobs.here  # noqa: F401
    from loopwright_store import JobRequest

    JobRequest.__init__ = partialmethod(with_small_budget, original=JobRequest.__init__)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()
    listener = socket.socket(fileno=descriptor)
    while True:
        with listener.accept()[0] as connection:
            if not os.fork():
                _run(connection)


def _ask(address, *arguments):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(address)
        socket.send_fds(connection, [json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode()], [0, 1, 2])  # noqa: PTH109
        sys.exit((connection.recv(1) or b"\x01")[0])


if __name__ == "__main__":
    _serve(int(sys.argv[1])) if __spec__ else _ask(*sys.argv[1:])
