"""One case from start to end: build, tune, check, set the peers up, and only then race."""

import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray

import loopwright as lw
from benchmarks import peers
from benchmarks.checks import check_ours, objection
from benchmarks.devices import Device
from benchmarks.formulas import Formulas, formulas
from benchmarks.results import EARLY_SECONDS, Row, Tuning
from benchmarks.suite import BenchmarkError, Case
from benchmarks.timing import Call, race
from loopwright_store import Store


@dataclass(frozen=True)
class Plan:
    """With no `budget`, the final kernel has `schedule`, or else the default one."""

    budget: float | None
    schedule: str | None
    compiled: bool
    tvm: bool
    rounds: int


def measure(case: Case, device: Device, plan: Plan) -> Row:
    build = partial(lw.build, case.source, sizes=case.sizes, target=device.target, constant=case.constant)
    start = time.perf_counter()
    kernels = {"default": build()}
    build_seconds, tuning = time.perf_counter() - start, None
    if plan.budget is None:
        kernels["final"] = kernels["default"] if plan.schedule is None else build(schedule=plan.schedule)
    else:
        winners, tuning = _tune(case, device.target, plan.budget)
        kernels |= winners

    inputs = case.inputs()
    tensors = {name: torch.tensor(array, device=device.target) for name, array in inputs.items()}
    arguments = {name: device.argument(tensor) for name, tensor in tensors.items()}
    # Equal kernels race once, so that noise cannot set them apart.
    roles = {kernel.artifact: role for role, kernel in kernels.items()}
    calls = {role: _bound(kernels[role], case, arguments) for role in roles.values()}
    results = {role: _on_host(call()) for role, call in calls.items()}
    check_ours(case, inputs, results, whole=plan.budget is not None and device.target == "cpu")

    ways = formulas(case.operator, case.sizes)
    expected = results[roles[kernels["final"].artifact]]
    rivals, left_out = _admit(peers.makers(case, ways, tensors, plan.compiled), expected, ways)
    if not rivals:
        raise BenchmarkError(f"{case.name}: no peer agrees with our result: {left_out}")
    if plan.tvm and plan.budget is not None:
        from benchmarks.tvm_peer import tune_with_tvm

        maker = partial(tune_with_tvm, case, inputs, device.threads, plan.budget)
        admitted, refused = _admit({"tvm": maker}, expected, Formulas(ways.plain, slack=ways.slack))
        calls, left_out = calls | admitted, left_out | refused

    read, written = case.traffic(inputs)
    is_half = all(array.dtype == np.float16 for array in inputs.values())
    calls["compute"], operations = device.half_products() if is_half else device.multiply_adds()
    calls["memory"], moved = device.stream(read, written)
    times = race(calls, rivals, device.turn, plan.rounds)
    ours = {role: times[roles[kernel.artifact]] for role, kernel in kernels.items()}
    return Row(
        group=case.group,
        sizes=case.sizes,
        schedule=kernels["final"].schedule,
        ours=ours | {name: times[name] for name in calls.keys() & {"tvm"}},
        peers={name: times[name] for name in rivals},
        left_out=left_out,
        operations=case.problem.operations,
        bytes_moved=read + written,
        operations_per_second=operations / statistics.median(times["compute"]),
        bytes_per_second=moved / statistics.median(times["memory"]),
        build_seconds=build_seconds,
        tuning=tuning,
    )


def _tune(case: Case, target: str, budget: float) -> tuple[dict[str, lw.Kernel], Tuning]:
    """From a database of its own, so that no case learns from another. That also tells what had won when."""
    with (
        tempfile.TemporaryDirectory() as home,
        patch.dict(os.environ, LOOPWRIGHT_HOME=home, LOOPWRIGHT_DATABASE_URL=f"sqlite:///{home}/loopwright.db"),
    ):
        start = time.perf_counter()
        result = lw.tune(case.source, case.sizes, target, budget, case.constant, ranges=case.ranges)
        seconds = time.perf_counter() - start
        if result.interrupted:
            raise KeyboardInterrupt
        kernels = {"final": result.kernel}
        with Store(None) as store:
            job = store.jobs.get(result.job)
            assert job is not None
            moment = job.created_at + timedelta(seconds=EARLY_SECONDS)
            early = next((winner for winner in store.winners.history(job.key) if winner.created_at <= moment), None)
            if budget > EARLY_SECONDS and early and (artifact := store.artifacts.get(early.artifact)):
                kernels = {"early": lw.load(artifact), **kernels}
            ends = sorted(trial.elapsed_seconds for trial in store.trials.history(job.key))
    gaps = [later - earlier for earlier, later in itertools.pairwise(ends)]
    return kernels, Tuning(seconds, result.trials, statistics.median(gaps) if gaps else None)


def _bound(kernel: lw.Kernel, case: Case, arguments: Mapping[str, Any]) -> Call:
    layer = kernel.bind(**{name: arguments[name] for name in case.constant}) if case.constant else kernel
    return partial(layer, *[value for name, value in arguments.items() if name not in case.constant])


def _admit(
    makers: Mapping[str, Callable[[], Call]], expected: NDArray[Any], ways: Formulas
) -> tuple[dict[str, Call], dict[str, str]]:
    """The calls that run and agree with our result, and what is wrong with each of the others."""
    calls, left_out = {}, {}
    for name, make in makers.items():
        try:
            call = make()
            fault = objection(expected, ways.to_ours(_on_host(call())), ways.slack)
        except Exception as error:  # A library may raise anything.
            fault = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        if fault:
            left_out[name] = fault
        else:
            calls[name] = call
    return calls, left_out


def _on_host(result: Any) -> NDArray[Any]:
    if isinstance(result, np.ndarray | np.generic):
        return np.asarray(result)
    return torch.from_dlpack(result).cpu().numpy()
