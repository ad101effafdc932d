"""Lock files, which all users of a host share."""

import os
from pathlib import Path


def open_lock_file(path: Path) -> int:
    # Linux refuses O_CREAT on another user's file in /tmp.
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    os.fchmod(descriptor, 0o666)
    return descriptor
