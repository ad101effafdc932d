"""How far the last bits of a result may depend on the schedule."""

from typing import Final

DEFAULT_NUMERICS: Final = "default"
FIXED_NUMERICS: Final = "fixed"
"""Every schedule gives the same bits."""

NUMERICS: Final = (DEFAULT_NUMERICS, FIXED_NUMERICS)


def known_numerics(name: str) -> str:
    if name not in NUMERICS:
        raise ValueError(f"numerics must be {' or '.join(map(repr, NUMERICS))}, not {name!r}")
    return name
