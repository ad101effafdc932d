"""`loopwright serve` and `loopwright worker`: the commands that run until they are told to stop."""

import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Final

from loopwright._cli import signing_keys
from loopwright._cli.failures import UsageError
from loopwright_runtime.cuda.target import AnyTarget
from loopwright_runtime.errors import ServiceError, TargetError
from loopwright_runtime.host import tuning_target
from loopwright_workers import logs
from loopwright_workers.hardware import require_tunable

# Requests may wait minutes for a kernel, and must not hold up a shutdown.
_SHUTDOWN_SECONDS: Final = 2

# While one thread reads a slow source, the others wait this long for the interpreter after each system call.
_SWITCH_SECONDS: Final = 0.0005

# At Python's usual 700, the objects of requests under way reach the oldest generation, and bring on full collections.
_ALLOCATIONS_BETWEEN_COLLECTIONS: Final = 10_000

_log: Final = logging.getLogger("loopwright.service")


def prepare(signing_key: Path | None, log_format: str) -> None:
    """Both settings travel in the environment, which a server's workers inherit."""
    os.environ[logs.FORMAT_VARIABLE] = log_format
    logs.configure()
    if signing_key is not None:
        from loopwright_workers.jobs import signer

        _log.info("signing artifacts for the public key %s", signing_keys.read(signing_key).public)
        os.environ[signer.KEY_VARIABLE] = str(signing_key.absolute())


def serve(host: str, port: int, workers: int, target_names: Sequence[str]) -> None:
    address = _address(host)
    if target_names and not workers:
        raise UsageError("--target is for the local workers, and --workers 0 starts none; leave one of them out")
    with _until_stopped(), ExitStack() as stack:
        # Bind first, so that a taken port starts nothing. Listen last, when the workers' hardware is on record.
        family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
        with _port_errors(host, port):
            # Only with the protocol named does asyncio turn off Nagle's algorithm.
            listener = stack.enter_context(socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((str(address), port))

        targets = _local_targets(target_names) if workers else []

        import uvicorn

        from loopwright._cli.stores import opened_store
        from loopwright_service import create_app
        from loopwright_workers.jobs import signer
        from loopwright_workers.jobs.fleet import local_workers

        store = stack.enter_context(opened_store())
        has_tokens = bool(store.tokens.all())
        if not address.is_loopback and not has_tokens:
            raise UsageError(
                f"cannot listen on {host!r}: without tokens the service listens only on a loopback address "
                "(127.0.0.1, ::1 or localhost); make one first with: loopwright token create NAME"
            )
        if not workers and os.environ.get(signer.KEY_VARIABLE):
            _log.warning("only workers sign, and --workers 0 starts none; give the signing key to them instead")
        for target in targets:
            stack.enter_context(local_workers(store.url, target, workers))
        settings = uvicorn.Config(
            create_app(store, require_tokens=has_tokens, is_stopping=lambda: server.should_exit),
            log_config=None,
            log_level="warning",
            access_log=False,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        with _port_errors(host, port):
            listener.listen(settings.backlog)
        name = f"[{address}]" if address.version == 6 else address
        _log.info("listening on http://%s:%d, with the database %s", name, listener.getsockname()[1], store.name)
        server: uvicorn.Server = uvicorn.Server(settings)
        gc.freeze()  # A full collection would walk all that was imported, and stall every request meanwhile.
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        sys.setswitchinterval(_SWITCH_SECONDS)
        server.run([listener])


def work(target: str, threads: int | None, device: int | None) -> None:
    machine = _tunable(target, threads, device)
    with _until_stopped():
        from loopwright_workers.jobs.worker import run_worker

        run_worker(None, machine)


def _local_targets(names: Sequence[str]) -> list[AnyTarget]:
    if names:
        return list(dict.fromkeys(map(_tunable, names)))
    targets = [_tunable("cpu")]
    try:
        targets.append(_tunable("cuda"))
    except TargetError as error:
        _log.info("no worker for cuda: %s", error)
    return targets


def _tunable(name: str, threads: int | None = None, device: int | None = None) -> AnyTarget:
    target = tuning_target(name, threads, device)
    require_tunable(target)
    return target


@contextmanager
def _until_stopped() -> Iterator[None]:
    """SIGTERM and Ctrl-C both unwind the block, and are a normal end."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        yield


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    try:
        return ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        advice = "without tokens it listens only on a loopback address, and with them on any, such as 0.0.0.0"
        raise UsageError(f"cannot listen on {host!r}, which is no IP address; {advice}") from None


@contextmanager
def _port_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ServiceError(
            f"cannot listen on {host}, port {port}: {error.strerror}; choose another with --port"
        ) from None
