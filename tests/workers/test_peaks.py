"""A processor's peak rates are covered where they are shown, in `tests/dashboard`."""

import os

from loopwright_runtime.host import tuning_target
from loopwright_store import Store
from loopwright_workers import peaks
from loopwright_workers.jobs import surveyor
from loopwright_workers.jobs.attempt import hardware_of
from tests.client.support import children


def test_a_gpus_rates_follow_from_its_clocks(mock_gpu):
    target = tuning_target("cuda")
    lanes = target.multiprocessors * (64 if target.isa.capability <= 80 else 128)
    # The mock has clocks of 1 GHz, and a bus of 256 bits.
    assert peaks.rated(target) == {"basis": "rated", "operations_per_second": lanes * 2e9, "bandwidths": [(0, 64e9)]}


def test_a_survey_makes_way_for_a_job_and_is_done_later(sqlite_url, tmp_path, monkeypatch):
    monkeypatch.setattr(surveyor, "_IDLE_SECONDS", 0)
    target, before = tuning_target("cpu"), children(os.getpid())
    with Store(sqlite_url) as store:
        idler = surveyor.Surveyor(store, hardware_of(target), target, str(tmp_path))
        for _ in range(2):
            idler.use_idle_time()
            assert len(children(os.getpid())) == len(before) + 1
            idler.make_way()
            assert children(os.getpid()) == before
