"""Winners made by hand."""

from dataclasses import replace

from tests.store.support import ZEN, challenger, start


def win(store, name, hardware=ZEN, version="1.0", **options):
    lease = start(store, hardware, **options)
    kernel = replace(challenger(name), compiler_version=version)
    winner = store.winners.promote(lease, kernel, replaces=store.winners.get(lease.job.key))
    store.queue.finish(lease)
    return winner
