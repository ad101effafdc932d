"""A real service whose winners the test chooses, and a gate before it that misbehaves on demand."""

import re
import socket
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from os import environ

import httpx
import numpy as np

import loopwright as lw
from loopwright_compiler import translate_schedule
from loopwright_compiler.language import canonical_source, parse_operator
from loopwright_runtime import signing
from loopwright_runtime.host import resolve_target
from loopwright_runtime.kernel import family_of
from loopwright_store import Challenger, Hardware, Store
from tests.client.support import LOOPWRIGHT, eventually

DENSE = """\
def dense(X: f32[M, K], W: f32[N, K]) -> f32[M, N]:
    Y[i, j] = sum(X[i, k] * W[j, k] for k in range(K))
    return Y
"""
PLAIN, VECTORS, ROWS = "", "Y.vectorize(k, 8)\n", "Y.parallel(i)\n"
SETTINGS = ("URL", "TOKEN", "PUBLIC_KEY", "DATABASE_URL", "SIGNING_KEY")


def key(n, m=4, **more):
    """Tests share a service, and each has its own `n`."""
    sizes = {"N": n, "K": 16} | ({} if m is None else {"M": m})
    return {"source": DENSE, "sizes": sizes, "constant": ["W"], **more}


def integers(*shape, seed=0):
    """Small ones, so that every order of summing gives the same bits."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


def assert_right(kernel, n, m=4):
    x, w = integers(m, 16), integers(n, 16, seed=1)
    np.testing.assert_array_equal(kernel(x, w), x @ w.T, strict=True)


def artifact_of(wanted, schedule):
    return family_of(lw.build(schedule=schedule, **wanted)).artifact


class Service:
    def __init__(self, folder, *arguments):
        self.folder, self._arguments, self._port = folder, arguments or ("--workers", "0"), 0
        self.start()
        self.store = Store(folder / "loopwright.db")

    def start(self):
        log = self.folder / "log"
        settings = {name: value for name, value in environ.items() if name.removeprefix("LOOPWRIGHT_") not in SETTINGS}
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                [*LOOPWRIGHT, "serve", "--port", str(self._port), *self._arguments],
                stderr=errors,
                env=settings | {"LOOPWRIGHT_HOME": str(self.folder)},
            )

        def address():
            assert self.process.poll() is None, log.read_text()
            return re.search(r"listening on (http://[\d.]+:(\d+))", log.read_text())

        self.url, self._port = eventually(address).groups()

    @contextmanager
    def killed(self):
        self.process.kill()
        self.process.wait()
        try:
            yield
        finally:
            self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.store.close()
        self.process.terminate()
        self.process.wait(30)

    def publish(self, wanted, schedule=PLAIN, *, artifact=None, signer=None, token=None):
        """Do as a worker that has found this schedule, or this artifact, to be the fastest."""
        artifact = artifact or artifact_of(wanted, schedule)
        target = resolve_target(wanted.get("target", "cpu"), wanted.get("threads"))
        with lw.Client(self.url, token) as client:
            job = client.submit(**wanted | {"target": target.isa.name, "threads": target.threads})
        if signer:
            signature = signing.sign(signer, artifact.sha256, signing.key_of(artifact.manifest))
            self.store.signatures.put(artifact.sha256, signature)
        lease = self.store.queue.claim(Hardware(target.isa.name, target.chip, target.threads), job_id=job.id)
        source = wanted["source"]
        stored = translate_schedule(schedule or "", parse_operator(source), parse_operator(canonical_source(source)))
        challenger = Challenger(artifact.to_bytes(), artifact.manifest.compiler_version, stored, 0.001, {}, None)
        winner = self.store.winners.promote(lease, challenger, replaces=self.store.winners.get(lease.job.key))
        self.store.queue.finish(lease)
        return winner.artifact

    def jobs_of(self, n):
        return [job for job in self.store.jobs.page(limit=1000).items if job.key.sizes.get("N") == n]


@contextmanager
def dead_end(*, hangs=False):
    """The URL of a port of our own that refuses connections, or accepts them and never answers."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if hangs:
            port.listen(64)
        yield f"http://127.0.0.1:{port.getsockname()[1]}"


@dataclass
class Gate:
    """Each fault in turn takes a request and the means to pass it on. It gives the response, or None to hang up."""

    url: str = ""
    faults: list = field(default_factory=list)
    always: object = None
    seen: list = field(default_factory=list)


@contextmanager
def gate_before(service):
    gate = Gate()

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name: value for name, value in self.headers.items() if name != "Host"}
            request = httpx.Request(self.command, service.url + self.path, headers=headers, content=body)
            gate.seen.append(request)
            fault = gate.faults.pop(0) if gate.faults else gate.always
            if (response := fault(request, upstream.send) if fault else upstream.send(request)) is not None:
                self.send_response(response.status_code)
                for name, value in {**response.headers, "content-length": len(response.content)}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(response.content)

        do_GET = do_HEAD = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, httpx.Client(trust_env=False) as upstream:
        gate.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield gate
        server.shutdown()
