"""Budgets of time, as people write them."""

import numbers
import re
from typing import Final

MAX_SECONDS: Final = 24 * 60 * 60

_UNIT_SECONDS: Final = {
    "ms": 0.001,
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
}
_PART: Final = re.compile(r"([0-9]++\.?+[0-9]*+|\.[0-9]++)\s*+([a-z]*+)\s*+")
_DURATION: Final = re.compile(rf"(?:{_PART.pattern})++")


def seconds_in(text: str) -> float | None:
    """None if the text is no time. Of several parts, as in `1h30m`, each needs its unit."""
    text = text.strip().lower()
    parts = _PART.findall(text) if _DURATION.fullmatch(text) else []
    if not parts or not all(unit in _UNIT_SECONDS and (unit or len(parts) == 1) for _, unit in parts):
        return None
    return sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in parts)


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
