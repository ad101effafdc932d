"""`loopwright export`."""

import json
import os
import re
import shlex
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Final

from loopwright._cli import files
from loopwright._cli.failures import UsageError, printable
from loopwright_runtime import c_helpers, elf, header
from loopwright_runtime.errors import Error
from loopwright_runtime.files import write_atomically
from loopwright_runtime.manifest import Manifest

_NAME: Final = re.compile(r"[A-Za-z][0-9A-Z_a-z]{0,99}")


def export(file: Path, name: str | None, folder: Path, *, is_shared: bool, as_json: bool) -> None:
    artifact = files.read_artifact(file)
    name = artifact.manifest.name if name is None else name
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} cannot name a kernel in C; give --name up to 100 ASCII letters, digits and underscores, with a"
            " letter first"
        )
    header_path, code_path = folder / f"{name}.h", folder / (f"lib{name}.so" if is_shared else f"{name}.o")
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"cannot write into {folder}: it is a file, and --out names a folder")
    if header_path.is_file() and not header_path.read_bytes().startswith(header.OPENING.encode()):
        raise UsageError(f"{header_path} exists, and is not a kernel's header; choose another --name or --out")

    manifest, old = replace(artifact.manifest, symbol=name), f"{artifact.manifest.symbol}_".encode()
    code = elf.with_global_names(
        artifact.object_code,
        lambda symbol: f"{name}_".encode() + symbol.removeprefix(old) if symbol.startswith(old) else symbol,
    )
    if is_shared:
        code = _shared_library(manifest, code, code_path.name)
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(code_path, code)
    write_atomically(header_path, header.c_header(manifest, code_path.name, artifact.sha256).encode())

    if as_json:
        paths = {"header": str(header_path.absolute()), "library" if is_shared else "object": str(code_path.absolute())}
        print(json.dumps({"artifact": artifact.sha256, "name": name, "target": manifest.isa, **paths}, indent=2))
    else:
        print(printable(f"Wrote {header_path} and {code_path} (artifact {artifact.sha256[:12]}, for {manifest.isa})"))


def _shared_library(manifest: Manifest, code: bytes, file_name: str) -> bytes:
    """It holds the helpers too, so that they stay true when only the library is replaced."""
    try:
        driver = shlex.split(os.environ.get("CC", "")) or ["cc"]
    except ValueError as error:
        raise UsageError(f"CC is not a command: {error}") from None
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "kernel.o").write_bytes(code)
        Path(scratch, "helpers.c").write_text(f"#include <stdint.h>\n{c_helpers.definitions(manifest, linkage='')}")
        paths = [str(Path(scratch, each)) for each in (file_name, "kernel.o", "helpers.c")]
        try:
            command = [*driver, "-shared", "-fPIC", f"-Wl,-soname,{file_name}", "-o", *paths]
            linked = subprocess.run(command, capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise Error(
                f"cannot run {driver[0]}: {error.strerror}; install a C compiler, name one in CC, or leave out --shared"
            ) from None
        if linked.returncode:
            raise Error(
                f"{driver[0]} could not link the library; set CC to a compiler for {manifest.launcher or manifest.isa}."
                f" It said:\n{linked.stderr.strip()}"
            )
        return Path(paths[0]).read_bytes()
