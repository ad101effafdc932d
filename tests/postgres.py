"""A throw-away PostgreSQL server on a free port of 127.0.0.1, which a test may stop, kill and start again."""

import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote

import pytest

_STOP_SIGNALS = {"fast": signal.SIGINT, "immediate": signal.SIGQUIT}


def programs():
    """The folder of the server's programs. Without them, or without the extra, the test is skipped."""
    if not (find_spec("psycopg") and find_spec("procrastinate")):
        pytest.skip("PostgreSQL's drivers are not installed: pip install '.[postgres]'")
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if found is None:
        pytest.skip("PostgreSQL is not installed")
    return Path(found).resolve().parent


class Server:
    """Use it in `with`, which starts it, and in the end removes it. Its one user, loopwright, needs `password`."""

    def __init__(self, password="a test's p@ss/word"):
        self._programs = programs()
        self.password = password
        self.process = None
        # PostgreSQL refuses to run as root, and nobody else may enter root's pytest folders.
        nobody = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        self.folder = Path(tempfile.mkdtemp(prefix="loopwright-postgres-", dir="/tmp" if nobody else None))
        self._launch = {"cwd": self.folder}
        if nobody:
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._launch |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def __enter__(self):
        options = "--username=loopwright --auth=scram-sha-256 --encoding=UTF8 --no-locale --no-sync --wal-segsize=1"
        (self.folder / "password").write_text(self.password)
        command = [self._programs / "initdb", *options.split(), "--pwfile=password", "data"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._launch)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop("immediate")
        shutil.rmtree(self.folder)

    @property
    def url(self):
        """An empty database that is there from the start."""
        return self.url_of("postgres")

    def url_of(self, database):
        return f"postgresql://loopwright:{quote(self.password, safe='')}@127.0.0.1:{self.port}/{database}"

    def start(self, most_file_bytes=None):
        """Returns once it takes connections. A limit on the size of its files stands in for a small disk."""
        import psycopg

        # What a killed process has written survives it, so only a power cut would miss fsync.
        settings = ("listen_addresses=127.0.0.1", f"port={self.port}", "unix_socket_directories=", "fsync=off")
        command = [self._programs / "postgres", "-D", "data", *(f"--{setting}" for setting in settings)]
        if most_file_bytes:
            command = ["prlimit", f"--fsize={most_file_bytes}", *command]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **self._launch)
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(psycopg.OperationalError):
                return self.execute("SELECT 1")
            time.sleep(0.02)
        raise RuntimeError(f"PostgreSQL did not start:\n{(self.folder / 'log').read_text()}")

    def stop(self, mode="fast"):
        """`fast` is a clean shutdown. `immediate` is a crash, from which the next start must recover."""
        self.process.send_signal(_STOP_SIGNALS[mode])
        self.process.wait(120)

    def kill(self):
        """SIGKILL for the server and each of its processes."""
        self.process.send_signal(signal.SIGSTOP)  # So that it starts no more.
        children = self.children()
        for pid in (*children, self.process.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait(120)
        # A new server refuses to start while one of them still holds the shared memory.
        while any(_read(f"/proc/{pid}/maps") for pid in children):
            time.sleep(0.01)

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def children(self):
        parent = f"\nPPid:\t{self.process.pid}\n"
        return [int(pid) for pid in os.listdir("/proc") if pid.isdigit() and parent in _read(f"/proc/{pid}/status")]  # noqa: PTH208

    def create_database(self, template="template0"):
        """Its name."""
        name = f"test_{secrets.token_hex(6)}"
        self.execute(f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY FILE_COPY")
        return name

    def execute(self, statement):
        return execute(self.url, statement)


def execute(url, statement):
    """The rows of one statement, run on a connection of its own."""
    import psycopg

    with psycopg.connect(url.replace("+psycopg", "", 1).replace(" ", "%20"), autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def _read(path):
    with suppress(OSError):
        return Path(path).read_text()
    return ""
