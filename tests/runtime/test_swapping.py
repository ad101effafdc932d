"""Changing the code of kernels that are in use."""

import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import loopwright as lw
from loopwright_runtime.cpu_caller import CpuCaller
from loopwright_runtime.kernel import caller_of, family_of, load
from loopwright_runtime.native import SizedNativeProgram
from tests.runtime.cuda.support import assert_same

# The mark says which artifact ran, and it passes through the prepared constants, so stale ones would show.
MARKED = """
def marked(X: f32[M, N], W: f32[N]) -> f32[M, N]:
    Packed[j] = W[j] + MARK
    Y[i, j] = X[i, j] * Packed[j]
    return Y
"""
W = np.arange(4, dtype=np.float32)


@cache
def artifact(mark, schedule="Packed.precompute()", target="cpu", source=MARKED, **sizes):
    """All pass for artifacts of one operator."""
    built = family_of(lw.build(source.replace("MARK", str(mark)), schedule, sizes, target, ["W"])).artifact
    return replace(built, manifest=replace(built.manifest, operator_id="same", name=f"marked{mark}"))


def rows(count):
    return np.ones((count, 4), np.float32)


def mark_of(layer, count=2, weights=W):
    (mark,) = np.unique(layer(rows(count)) - weights)
    return mark


@pytest.fixture
def preparers(monkeypatch):
    """The thread of each preparation."""
    threads, prepare = [], SizedNativeProgram.prepare
    monkeypatch.setattr(
        SizedNativeProgram, "prepare", lambda *call: threads.append(threading.get_ident()) or prepare(*call)
    )
    return threads


def test_a_swap_reaches_all_that_were_bound_and_repacks_for_them(preparers):
    kernel = load(artifact(1))
    first, second = kernel.bind(W=W), kernel.bind().bind(W=-W)
    family_of(first).swap(artifact(2))
    assert len(preparers) == 4
    assert (mark_of(first), mark_of(second, weights=-W), mark_of(lambda x: kernel(x, W))) == (2, 2, 2)
    assert len(preparers) == 4
    assert mark_of(kernel.bind(W=W)) == 2
    assert {kernel.artifact, first.artifact, second.artifact} == {artifact(2).sha256}
    assert kernel.name == "marked1"


def test_a_swap_prepares_for_the_sizes_seen_when_it_depends_on_them(preparers):
    sized = [replace(each, manifest=replace(each.manifest, prepare_sizes=("M", "N"))) for each in map(artifact, (1, 2))]
    layer = load(sized[0]).bind(W=W)
    assert (mark_of(layer, 2), mark_of(layer, 3)) == (1, 1)
    family_of(layer).swap(sized[1])
    preparers.clear()
    assert (mark_of(layer, 2), mark_of(layer, 3), preparers) == (2, 2, [])


def test_a_call_runs_the_first_artifact_that_covers_its_sizes(preparers):
    layer = load(artifact(1)).bind(W=W)
    special = [(each, {}) for each in (artifact(5, M=7, N=9), artifact(2, M=7, N=4), artifact(3, M=(5, 9)))]
    family_of(layer).swap(artifact(1), special)
    assert len(preparers) == 3
    assert [mark_of(layer, count) for count in (4, 5, 7, 9, 10)] == [1, 3, 2, 3, 1]
    assert [layer.artifact_for(M=7), layer.artifact_for(M=4)] == [special[1][0].sha256, layer.artifact]
    family_of(layer).swap(artifact(1), special[2:])
    assert (mark_of(layer, 7), len(preparers)) == (3, 3)
    assert mark_of(pickle.loads(pickle.dumps(layer)), 7) == 3
    with pytest.raises(TypeError, match="depends on M too"):
        layer.artifact_for()
    with pytest.raises(TypeError, match="no size 'K'"):
        layer.artifact_for(M=1, K=1)


def test_a_specialist_serves_only_the_sizes_that_it_is_wanted_for(preparers):
    layer, wide = load(artifact(1)).bind(W=W), artifact(3, M=(5, 9))
    family_of(layer).swap(artifact(1), [(wide, {"M": 6}), (wide, {"M": (8, 9)})])
    assert [mark_of(layer, count) for count in range(5, 11)] == [1, 3, 1, 3, 3, 1]
    assert len(preparers) == 2


def test_a_narrowed_kernel_takes_the_same_calls_before_and_after_a_swap():
    exact, ranged = (load(artifact(1), {"M": sizes, "N": 4}).bind(W=W) for sizes in (7, (5, 9)))
    for mark in (1, 3):
        assert (mark_of(exact, 7), mark_of(ranged, 5)) == (mark, mark)
        assert (exact.sizes, exact.size_ranges) == ({"M": 7, "N": 4}, {})
        assert (ranged.sizes, ranged.size_ranges) == ({"N": 4}, {"M": (5, 9)})
        with pytest.raises(ValueError, match=r"this kernel takes X: f32\[7, 4\]"):
            exact(rows(8))
        with pytest.raises(ValueError, match="gives M=10, but this kernel serves M from 5 to 9"):
            ranged(rows(10))
        for layer in (exact, ranged):
            family_of(layer).swap(artifact(3, M=(5, 9)))
    assert "M=5..9" in repr(ranged)
    with pytest.raises(lw.ArtifactError, match=r"does not serve M=4\.\.9"):
        load(artifact(3, M=(5, 9)), {"M": (4, 9)})


def test_a_range_that_leaves_out_small_sizes_is_prepared_in_bind(preparers):
    load(artifact(1, M=(100, 200))).bind(W=W)
    assert len(preparers) == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a: replace(a, manifest=replace(a.manifest, operator_id="other")), "its operator"),
        (lambda a: replace(a, manifest=replace(a.manifest, features=("warp9",))), "lacks warp9"),
        (lambda a: replace(a, object_code=b"junk"), "does not link"),
        (lambda a: artifact(3, M=(5, 9)), "does not serve every M"),
    ],
)
def test_a_refused_swap_changes_nothing(spoil, message):
    layer = load(artifact(1)).bind(W=W)
    with pytest.raises(lw.ArtifactError, match=message):
        family_of(layer).swap(spoil(artifact(2)))
    assert (mark_of(layer), family_of(layer).artifact) == (1, artifact(1))


def test_a_swap_that_fails_for_one_kernel_changes_none(monkeypatch):
    kernel = load(artifact(1))
    layers, prepare = [kernel.bind(W=W), kernel.bind(W=W)], SizedNativeProgram.prepare
    steps = iter([prepare, lambda *_: bytearray(1 << 62)])
    monkeypatch.setattr(SizedNativeProgram, "prepare", lambda *call: next(steps)(*call))
    with pytest.raises(MemoryError):
        family_of(kernel).swap(artifact(2))
    assert list(map(mark_of, layers)) == [1, 1]


@pytest.mark.parametrize("step", ["bind", "running"])
def test_a_kernel_bound_during_a_swap_is_not_left_behind(step, monkeypatch):
    kernel, layers, original = load(artifact(1)), [], getattr(CpuCaller, step)
    actions = {"bind": lambda: layers.append(kernel.bind(W=W)), "running": lambda: family_of(kernel).swap(artifact(2))}
    outer = actions.pop(step)

    def interrupted(*call):
        caller = original(*call)
        if actions:
            actions.popitem()[1]()
        return caller

    monkeypatch.setattr(CpuCaller, step, interrupted)
    outer()
    assert mark_of(layers[0]) == 2


def test_threads_call_through_many_swaps():
    layer, done = load(artifact(1)).bind(W=W), threading.Event()

    def call():
        marks = set()
        while not done.is_set():
            marks.add(mark_of(layer, 3000))
        return marks

    with ThreadPoolExecutor(4) as threads:
        callers = [threads.submit(call) for _ in range(4)]
        try:
            for turn in range(20):
                family_of(layer).swap(artifact(1 + turn % 2))
        finally:
            done.set()
    assert set().union(*(caller.result() for caller in callers)) <= {1, 2}


def test_old_code_and_dropped_kernels_go_at_once():
    gc.disable()
    try:
        layer = load(artifact(1)).bind(W=W)
        mark_of(layer)
        family, old = weakref.ref(family_of(layer)), weakref.ref(caller_of(layer).repertoire.general.program())
        in_flight = layer.__call__
        family().swap(artifact(2))
        assert mark_of(in_flight) == 1
        del in_flight
        assert old() is None
        del layer
        assert family() is None
    finally:
        gc.enable()


def test_calls_are_counted_by_their_sizes_across_kernels_and_swaps():
    kernel = load(artifact(1), {"N": 4})
    layer, family = kernel.bind(W=W), family_of(kernel)
    for count in (2, 2, 3):
        layer(rows(count))
    family.swap(artifact(2))
    assert_same(kernel(rows(2), W, M=2), layer(rows(2)))
    assert family.take_counts() == {(("M", 2), ("N", 4)): 4, (("M", 3), ("N", 4)): 1}
    assert not family.take_counts()
