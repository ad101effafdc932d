import os
import re
import signal
import socket
import subprocess
import sys
from functools import partialmethod
from pathlib import Path

import pytest

from loopwright_store import JobRequest
from tests.client.serving.support import dead_end
from tests.client.support import ROOT, eventually
from tests.manual import launcher
from tests.manual.reader import Reader


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """A folder with a quick `loopwright`. Its daemons do not start: `service` stands in for them."""
    folder = tmp_path_factory.mktemp("bin")
    ask = f"exec {sys.executable} -IS {launcher.__file__} {folder}/socket"
    (folder / "launch").write_text(f'#!/bin/sh\n{ask} "$@"\n')
    (folder / "loopwright").write_text(f'#!/bin/sh\ncase $1 in serve | worker) exit ;; esac\n{ask} "$@"\n')
    for program in folder.iterdir():
        program.chmod(0o755)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(folder / "socket"))
        listener.listen()
        command = [sys.executable, "-m", launcher.__name__, str(listener.fileno())]
        process = subprocess.Popen(command, cwd=ROOT, pass_fds=[listener.fileno()], start_new_session=True)
    yield folder
    os.killpg(process.pid, signal.SIGTERM)
    process.wait()


@pytest.fixture(scope="module")
def service(programs):
    """The URL of one with a worker."""
    with (log := programs / "log").open("w") as errors:
        command = [programs / "launch", "serve", "--port", "0", "--target", "cpu"]
        process = subprocess.Popen(command, env=os.environ | {"LOOPWRIGHT_HOME": str(programs)}, stderr=errors)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"listening on (\S+),", log.read_text())

    yield eventually(address)[1]
    process.kill()
    process.wait()


@pytest.fixture
def new_reader(programs, request, tmp_path, monkeypatch):
    """Makes a `Reader`, in an empty folder with the examples, whose jobs end with their first kernel."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    monkeypatch.setenv("LOOPWRIGHT_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", os.pathsep.join([str(programs), str(Path(sys.executable).parent), os.environ["PATH"]]))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(JobRequest, "__init__", partialmethod(launcher.with_small_budget, original=JobRequest.__init__))

    def make(needs_service=False):
        url = request.getfixturevalue("service") if needs_service else nowhere
        monkeypatch.setenv("LOOPWRIGHT_URL", url)
        return Reader(url)

    with dead_end() as nowhere:
        yield make
