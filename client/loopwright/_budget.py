"""Budgets of time, as people write them."""

import numbers
import re
from typing import Final

MAX_SECONDS: Final = 24 * 60 * 60

_UNIT_SECONDS: Final = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}
_DURATION: Final = re.compile(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*(ms|s|m|min|h|)\s*")


def seconds_in(text: str) -> float | None:
    """None if the text is no time."""
    match = _DURATION.fullmatch(text.lower())
    return float(match[1]) * _UNIT_SECONDS[match[2]] if match else None


def budget_seconds(budget: float | str) -> float:
    """A number of seconds, or a text such as `30`, `30s`, `2m` or `1.5h`."""
    if isinstance(budget, str):
        if (seconds := seconds_in(budget)) is None:
            raise ValueError(f"the budget {budget!r} is not a time; write it like 30, 30s, 2m or 1h")
    elif isinstance(budget, numbers.Real) and not isinstance(budget, bool):
        seconds = budget
    else:
        raise TypeError(f"the budget must be a number of seconds or a text such as '30s', not {type(budget).__name__}")
    if not 0 < seconds <= MAX_SECONDS:
        raise ValueError(f"the budget must be more than 0 and at most 24 hours, not {budget!r}")
    return float(seconds)
