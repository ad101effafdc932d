"""The most that each kind of hardware has been seen to do."""

from dataclasses import asdict, dataclass

from loopwright_store.database import Database
from loopwright_store.key import Hardware
from loopwright_store.models.jobs import PeakRow
from loopwright_store.records import Peak


@dataclass(frozen=True, slots=True)
class Peaks:
    _database: Database

    def add(self, hardware: Hardware, peak: Peak) -> None:
        """Each rate keeps its highest reading, since other work on the machine can only lower one.

        An estimate may err either way, so it stands only until there is a measurement, or a newer estimate.
        """
        with self._database.write() as session:
            row = session.get(PeakRow, asdict(hardware))
            known = peak if row is None or row.basis == "estimated" else _record(row)
            if peak.basis == "estimated" and known is not peak:
                return
            rates = {size: max(rate, known.bandwidths.get(size, 0.0)) for size, rate in peak.bandwidths.items()}
            session.merge(
                PeakRow(
                    **asdict(hardware),
                    basis=peak.basis,
                    operations_per_second=max(peak.operations_per_second, known.operations_per_second),
                    bandwidths=sorted(rates.items()),
                )
            )

    def get(self, hardware: Hardware) -> Peak | None:
        with self._database.read() as session:
            row = session.get(PeakRow, asdict(hardware))
            return None if row is None else _record(row)


def _record(row: PeakRow) -> Peak:
    return Peak(row.basis, row.operations_per_second, dict(row.bandwidths))
