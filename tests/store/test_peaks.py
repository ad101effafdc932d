from dataclasses import replace

from loopwright_store import Peak
from tests.store.support import ZEN


def test_each_rate_keeps_its_highest_measurement_and_an_estimate_gives_way(store):
    estimate = Peak("estimated", 900.0, {1: 900.0})
    store.peaks.add(ZEN, estimate)
    assert store.peaks.get(ZEN) == estimate
    store.peaks.add(ZEN, Peak("measured", 100.0, {1: 5.0, 2: 4.0}))
    store.peaks.add(ZEN, Peak("measured", 90.0, {1: 6.0, 2: 3.0}))
    store.peaks.add(ZEN, estimate)
    assert store.peaks.get(ZEN) == Peak("measured", 100.0, {1: 6.0, 2: 4.0})
    assert store.peaks.get(replace(ZEN, threads=1)) is None
