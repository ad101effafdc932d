import os

import pytest

from loopwright_runtime import host
from loopwright_runtime.cuda.target import ARCHITECTURES
from loopwright_runtime.errors import TargetError
from loopwright_runtime.host import cgroup_quotas, host_target, resolve_target, usable_threads
from loopwright_runtime.target import INSTRUCTION_SETS


def test_cpu_is_this_machine():
    target = resolve_target("cpu")
    assert target == host_target() == resolve_target(target.isa.name)
    assert target.chip != "generic"
    assert 1 <= target.threads <= len(os.sched_getaffinity(0))
    assert 4096 <= target.l1_bytes < target.l2_bytes


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_every_instruction_set_can_be_named(name):
    target = resolve_target(name, threads=48)
    assert (target.isa.name, target.threads) == (name, 48)
    assert (target.chip == "generic") == (target.isa not in host.runnable_instruction_sets())


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_gpu_architecture_can_be_named(name):
    target = resolve_target(name)
    assert (target.isa.name, target.chip, target.threads) == (name, "generic", 1)
    assert target.launcher in host.runnable_instruction_sets()
    with pytest.raises(TargetError, match="does not apply"):
        resolve_target(name, threads=4)


@pytest.mark.parametrize("name", ["cuda:sm_70", "cuda:0", "sim", "x", None])
def test_other_targets_are_refused_with_the_choices(name):
    with pytest.raises(TargetError, match=r"unknown.*cpu:aarch64, cuda, cuda:sm_75"):
        resolve_target(name)


def test_a_processor_that_is_too_old_is_an_error(monkeypatch):
    monkeypatch.setattr(host, "_features", lambda: frozenset({"sse2"}))
    with pytest.raises(TargetError, match="cannot run"):
        host_target()


@pytest.mark.parametrize("threads", [0, -1, 1025, 2.0, "2", True])
def test_bad_thread_counts_are_refused(threads):
    with pytest.raises(TargetError, match="from 1 to 1024"):
        host_target(threads)


def test_the_environment_and_the_affinity_cap_the_threads(monkeypatch):
    monkeypatch.setattr(host, "cgroup_quotas", lambda *paths: [12])
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    monkeypatch.setenv("LOOPWRIGHT_THREADS", "3")
    assert usable_threads() == 3
    monkeypatch.setenv("LOOPWRIGHT_THREADS", "64")
    assert usable_threads() == 12
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 5})
    assert usable_threads() == 2
    monkeypatch.setenv("LOOPWRIGHT_THREADS", "many")
    with pytest.raises(TargetError, match="LOOPWRIGHT_THREADS"):
        usable_threads()


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, [2]),
        ("0::/", {"cpu.max": "50000 100000"}, [1]),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/hidden",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [4],
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
        ("", {}, []),
    ],
)
def test_cgroup_quotas(membership, files, expected, tmp_path):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cgroup_quotas(tmp_path / "membership", tmp_path)) == expected
