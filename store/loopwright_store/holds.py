"""Rolling a key back to an earlier winner, and keeping that one in service on every chip."""

import sys
from dataclasses import dataclass

from sqlalchemy import and_, or_, select, update

from loopwright_store import keys, succession, winners
from loopwright_store.database import Database
from loopwright_store.key import Key
from loopwright_store.models.kernels import ArtifactRow, KeyRow, WinnerRow
from loopwright_store.records import Winner
from loopwright_store.succession import IS_PRESENT, IS_REVOKED


@dataclass(frozen=True, slots=True)
class Holds:
    _database: Database

    def roll_back(self, key: Key, artifact: str | None = None) -> Winner | None:
        """Hold one of a settled key's winners: by default, the one before that which is served on the key's chip.

        The one that was served loses its place, so a release does not bring it back. None if there is no such winner,
        or only a revoked one.
        """
        with self._database.write() as session:
            query = select(WinnerRow).join(KeyRow).join(ArtifactRow).where(keys.is_key(key), ~IS_REVOKED)
            rows = sorted(session.scalars(query), key=lambda row: (not row.held, row.chip != key.chip, -row.id))
            served = next((row for row in rows if row.replaced_at is None), None)
            served_artifact, served_id = (served.artifact_sha256, served.id) if served else ("", sys.maxsize)
            if artifact is None:
                others = [row for row in rows if row.artifact_sha256 != served_artifact]
                chip = served.chip if served else key.chip
                on_its_chip = (row for row in others if row.chip == chip)
                chosen = succession.predecessor(served_id, on_its_chip) or succession.predecessor(served_id, others)
            else:
                chosen = next((row for row in rows if row.artifact_sha256 == artifact), None)
            if chosen is None:
                return None

            of_key = WinnerRow.key_id == chosen.key_id
            is_left = and_(
                WinnerRow.artifact_sha256 == served_artifact, WinnerRow.artifact_sha256 != chosen.artifact_sha256
            )
            succession.unseat(
                session, and_(of_key, WinnerRow.id != chosen.id, or_(is_left, WinnerRow.chip == chosen.chip))
            )
            session.execute(update(WinnerRow).where(of_key, WinnerRow.held).values(held=False))
            session.execute(update(WinnerRow).filter_by(id=chosen.id).values(held=True, replaced_at=None))
            return winners.record_of(session, chosen.id)

    def release(self, key: Key) -> Winner | None:
        """Let jobs challenge a settled key's held winner, which stays until one beats it. None if none is held."""
        with self._database.write() as session:
            row = session.scalar(select(WinnerRow).join(KeyRow).where(keys.is_key(key), IS_PRESENT, WinnerRow.held))
            if row is None:
                return None
            row.held = False
            session.flush()
            return winners.record_of(session, row.id)
