"""Child processes that start warm. A process has one fork server, so this one list serves every test."""

import multiprocessing

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["alembic.command", "loopwright_store.dialects.postgresql", "tests.fuzz.check", "tests.store.support"]
)
