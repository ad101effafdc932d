"""Names of sizes and inputs that arrive as strings."""

import unicodedata


def as_identifier(name: str) -> str:
    """The name as an operator knows it. Python's syntax reads the micro sign as a Greek mu, for example."""
    return unicodedata.normalize("NFKC", name)
