"""Loopwright's commands as real processes, with their logs."""

import json
import os
import socket
import subprocess
import threading
from contextlib import suppress

from tests.client.support import LOOPWRIGHT, descendants, eventually, is_running

PATIENCE_SECONDS = 300
"""Only a failing test waits this long, or one on a very busy machine."""


def until(condition):
    return eventually(condition, PATIENCE_SECONDS)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Daemon:
    """`events` is its log, and that of its workers. It comes through a pipe, which a full disk does not stop."""

    def __init__(self, command, environment, folder):
        self.process = subprocess.Popen(command, env=environment, cwd=folder, stderr=subprocess.PIPE, text=True)
        self.pid = self.process.pid
        self.events = []
        threading.Thread(target=self._read, daemon=True).start()

    def logged(self, text, **fields):
        return [event for event in self.events if text in event["message"] and fields.items() <= event.items()]

    def wait_for(self, text, **fields):
        until(lambda: self.logged(text, **fields) or self.process.poll() is not None)
        assert self.logged(text, **fields), f"it ended without logging {text!r}"
        return self.logged(text, **fields)[0]

    def kill(self):
        """SIGKILL for it alone. Its family must follow by itself."""
        family = descendants(self.pid)
        assert self.process.poll() is None, "it had died already"
        self.process.kill()
        self.process.wait()
        until(lambda: not any(map(is_running, family)))

    def stop(self):
        family = descendants(self.pid)
        self.process.terminate()
        assert self.process.wait(PATIENCE_SECONDS) == 0
        assert not any(map(is_running, family))

    def _read(self):
        with self.process.stderr as lines:
            for line in lines:
                event = {"message": line}
                with suppress(ValueError):
                    event = dict(json.loads(line))
                self.events.append(event)


class Daemons:
    """All share `environment`, and keep their files in a folder of their own."""

    def __init__(self, folder):
        self.folder = folder
        self.all = []
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("LOOPWRIGHT_")}
        self.environment |= {"LOOPWRIGHT_HOME": str(folder), "TMPDIR": str(folder), "LOOPWRIGHT_LOG_FORMAT": "json"}

    def start(self, *arguments, **environment):
        return self.run([*LOOPWRIGHT, *arguments], **environment)

    def run(self, command, **environment):
        self.all.append(Daemon(command, self.environment | environment, self.folder))
        return self.all[-1]

    def logged(self, text, **fields):
        return [event for daemon in self.all for event in daemon.logged(text, **fields)]

    def close(self):
        for daemon in self.all:
            daemon.process.kill()
            daemon.process.wait()
            print(f"--- {daemon.process.args[3:]}", *daemon.events, sep="\n")  # Shown on failure.
