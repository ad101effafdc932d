"""When a search has gone on for long enough without a gain."""

from typing import Final

from loopwright_workers.tuning.report import Entry

CANDIDATES_WITHOUT_GAIN: Final = 150


class Patience:
    """It lasts for that many candidates after each new winner, or for as many as it took to find that winner."""

    def __init__(self) -> None:
        self._winner: Entry | None = None
        self._candidates = self._won_at = 0

    def count(self, winner: Entry | None) -> None:
        """One more candidate has been tried, and this is the winner now."""
        self._candidates += 1
        if winner is None or winner is not self._winner:
            self._winner, self._won_at = winner, self._candidates

    @property
    def is_spent(self) -> bool:
        return self._candidates - self._won_at >= max(CANDIDATES_WITHOUT_GAIN, self._won_at)
