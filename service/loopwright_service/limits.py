"""The service's limits and defaults. docs/http.md states them."""

from typing import Final

BODY_BYTES: Final = 64 << 20
BODY_PUNCTUATION: Final = 200_000
"""Commas and opening brackets. Each can become an object, so only sample inputs may fill a large body."""

TENSOR_BYTES: Final = 4 << 30
THREADS: Final = 1024
PRIORITY: Final = 1000
BUDGET_SECONDS: Final = 24 * 60 * 60
WAIT_SECONDS: Final = 600
PAGE_ITEMS: Final = 1000

DEFAULT_BUDGET_SECONDS: Final = 30.0
DEFAULT_PAGE_ITEMS: Final = 100

RETRY_SECONDS: Final = 5 * 60
"""For this long after a job fails, a miss reports that job instead of queueing another."""
