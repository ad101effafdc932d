"""`loopwright doctor`."""

import json
import os
import platform
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Final, Literal

from loopwright import __version__
from loopwright._cli import summary
from loopwright._cli.failures import FAILED, printable
from loopwright._client.connection import RequestError
from loopwright._client.settings import named_url, open_supply
from loopwright_compiler import COMPILER_VERSION
from loopwright_runtime.cuda.device import devices
from loopwright_runtime.cuda.driver import NoGpuError, driver, show_version
from loopwright_runtime.errors import Error, TargetError
from loopwright_runtime.host import device_target, host_target
from loopwright_store import DatabaseUnavailableError, StoreError, examine
from loopwright_workers.hardware import require_tunable

_PATIENCE_SECONDS: Final = 3


@dataclass(frozen=True, slots=True)
class Finding:
    """What is `absent` is optional, and nothing asks for it."""

    status: Literal["ok", "absent", "problem"]
    message: str
    details: dict[str, object] = field(default_factory=dict)


def run(url: str | None, *, as_json: bool) -> None:
    checks: dict[str, Callable[[], Finding]] = {
        "software": _software,
        "cpu": _cpu,
        "gpu": _gpu,
        "database": _database,
        "service": partial(_service, url),
    }
    findings = {}
    for name, check in checks.items():
        findings[name] = finding = _attempt(check)
        if not as_json:
            print(printable(f"{finding.status:<9}{name:<10}{' '.join(finding.message.split())}"), flush=True)
    is_well = all(finding.status != "problem" for finding in findings.values())
    if as_json:
        print(json.dumps({"ok": is_well, **{name: asdict(finding) for name, finding in findings.items()}}, indent=2))
    if not is_well:
        sys.exit(FAILED)


def _attempt(check: Callable[[], Finding]) -> Finding:
    """Our errors say what to do, and hold no secret."""
    try:
        return check()
    except (Error, StoreError, ValueError) as error:
        return Finding("problem", str(error))


def _software() -> Finding:
    versions = {"loopwright": __version__, "compiler": COMPILER_VERSION, "python": platform.python_version()}
    versions |= {name: version(name) for name in ("llvmlite", "numpy")}
    return Finding("ok", ", ".join(f"{name} {number}" for name, number in versions.items()), dict(versions))


def _cpu() -> Finding:
    target = host_target()
    message = f"{target.chip}: {target.isa.name}, {summary.count(target.threads, 'thread')}"
    if target.threads < (cores := os.cpu_count() or 1):
        message += f" of {cores} (limited by affinity, a cgroup's quota or LOOPWRIGHT_THREADS)"
    return Finding("ok", message, {"target": target.isa.name, "chip": target.chip, "threads": target.threads})


def _gpu() -> Finding:
    try:
        targets = [device_target(device) for device in devices()]
    except NoGpuError as error:
        return Finding("absent", f"{error}; kernels for a named GPU, such as cuda:sm_90, can still be built")
    cuda = show_version(driver().version)
    gpus = "; ".join(f"GPU {target.device} is {target.chip}: {target.isa.name}" for target in targets)
    listed = [{"device": target.device, "target": target.isa.name, "chip": target.chip} for target in targets]
    message, details = f"{gpus}; the driver supports CUDA {cuda}", {"cuda": cuda, "devices": listed}
    try:
        require_tunable(targets[0])
    except TargetError as error:
        return Finding("problem", f"{message}; kernels run, but {error}", {**details, "pycuda": False})
    return Finding("ok", f"{message}; PyCUDA loads", {**details, "pycuda": True})


def _database() -> Finding:
    try:
        found = examine()
    except DatabaseUnavailableError as error:
        return Finding("problem", f"{error}; see that its server runs, and check LOOPWRIGHT_DATABASE_URL")
    name, is_file = found.database, found.database.startswith("/")
    details: dict[str, object] = {"name": name, "schema": found.before, "needed_schema": found.after}
    if is_file and (obstacle := _unwritable(Path(name))):
        return Finding("problem", f"{name} cannot be written, since {obstacle}; change LOOPWRIGHT_HOME", details)
    if found.before is None:
        return Finding("absent", f"{name} has no schema yet; the first command that needs it will create it", details)
    if found.before == found.after:
        return Finding("ok", f"{name} has schema {found.after}", details)
    older = f"{name} has schema {found.before}, and this release needs {found.after}"
    if is_file:
        return Finding("ok", f"{older}; the first command that opens it will upgrade it", details)
    return Finding("problem", f"{older}; stop its servers and workers, then run `loopwright migrate`", details)


def _unwritable(file: Path) -> str | None:
    """SQLite writes beside its file too."""
    folder = next(parent for parent in file.parents if os.access(parent, os.F_OK))
    if not folder.is_dir():
        return f"{folder} is no folder"
    closed = [path for path in (folder, file) if os.access(path, os.F_OK) and not os.access(path, os.W_OK)]
    return f"{closed[0]} is read-only to this user" if closed else None


def _service(url: str | None) -> Finding:
    connection = open_supply(url, timeout=_PATIENCE_SECONDS, retries=0).connection
    details: dict[str, object] = {"url": connection.url}
    try:
        connection.send("GET", "/readyz").json()
        workers = list(connection.pages("GET", "/v1/workers", {}))
    except RequestError as error:
        if error.status is not None:
            return Finding("problem", f"{connection.url} refuses: {error}", details)
        advice = "start one with `loopwright serve`, or name another in LOOPWRIGHT_URL"
        return Finding("absent" if named_url(url) is None else "problem", f"{error}; {advice}", details)
    finally:
        connection.close()
    targets = sorted({worker["target"] for worker in workers})
    details |= {"workers": len(workers), "targets": targets}
    if not workers:
        return Finding("problem", f"{connection.url} has no worker, so jobs wait; run `loopwright worker`", details)
    return Finding("ok", f"{connection.url} has {summary.count(len(workers), 'worker')}: {', '.join(targets)}", details)
