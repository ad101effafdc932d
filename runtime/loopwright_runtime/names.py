"""Names of sizes and inputs that arrive as strings."""

import re
import unicodedata


def as_identifier(name: str) -> str:
    """The name as an operator knows it. Python's syntax reads the micro sign as a Greek mu, for example."""
    return unicodedata.normalize("NFKC", name)


def in_ascii(name: str) -> str:
    """For where no other letters may stand: in C, and in PyTorch's schemas."""
    return re.sub(r"[^0-9A-Z_a-z]", lambda match: f"u{ord(match[0]):04x}", name)
