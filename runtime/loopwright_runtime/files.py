"""Writing a file so that a reader sees all of it or none."""

import os
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    destination = Path(os.path.realpath(path))  # Write through a symbolic link, and keep the link.
    if destination.exists() and not destination.is_file():
        path.write_bytes(data)  # A device or a pipe must not be replaced; a folder raises.
        return
    temporary = destination.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(destination)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if temporary.exists():
            temporary.unlink()
