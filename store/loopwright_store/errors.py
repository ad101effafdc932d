"""What can go wrong in the store."""


class StoreError(Exception):
    """The base of the store's errors. Its text is fit to show to a user."""


class DatabaseError(StoreError):
    """The database cannot be opened, read or written."""


class DatabaseUnavailableError(DatabaseError):
    """Waiting may help: the database is down, busy or out of space. A write cut off as it committed may have held."""


class UnknownSchemaError(DatabaseError):
    """The database comes from a newer release or from another program. It was left untouched."""


class LeaseLostError(StoreError):
    """The job is no longer this attempt's. Nothing was written, and the attempt should stop."""


class JobCancelledError(LeaseLostError):
    """The job was cancelled while this attempt ran it."""


class QueueFullError(StoreError):
    """The owner has as many queued jobs as it may. Nothing was written."""


class IdempotencyError(StoreError):
    """An idempotency key came again with another request. Nothing was written."""
