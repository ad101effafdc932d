"""Runs one case in this process, and compares the simulator and native code with the reference."""

import os
import re
import signal
import time
import traceback
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np

from loopwright_compiler import compile_kernel, specialize
from loopwright_compiler.driver import machine_of
from loopwright_compiler.language import parse_operator
from loopwright_compiler.lower.program import CompilerBug
from loopwright_compiler.reference import evaluate, find_mismatch, size_value
from loopwright_compiler.simulator import MACHINE, simulate
from loopwright_runtime.errors import Error, OperatorError, ScheduleError
from loopwright_runtime.host import resolve_target, runnable_instruction_sets
from loopwright_runtime.kernel import Kernel
from loopwright_tuner.schedules import default_schedule, write_schedule
from loopwright_workers.trials.guarded import GuardedArray, Placement
from tests.fuzz.case import Failure, Outcome
from tests.fuzz.contractions import random_contraction, random_softmax
from tests.fuzz.coverage import coverage_of
from tests.fuzz.data import arguments_for, rough_arguments_for
from tests.fuzz.operators import random_operator
from tests.fuzz.variants import other_calls, own_variant, random_variants, with_spans
from tests.gpu import mock
from tests.gpu.bare import Bare, StatusError
from tests.gpu.checking import run_on_device

_SIMULATOR_SECONDS = 2
"""A schedule that recomputes a lot can take the simulator minutes. The report counts those that were cut short."""


class _Wrong(Exception):
    """A finding of the fuzzer's own: its cause, and the details."""


class _OutOfTime(BaseException):
    pass


def check(job, announce=lambda phase, case: None):
    """The outcome of a case, or of the one that a seed gives. `announce` hears of each phase before it starts."""
    return _Run(announce).outcome_of(job)


def is_for_gpu(seed):
    return _random_case(Random(seed), seed).gpu


def is_for_tensor_cores(seed):
    return seed % 17 == 16


def gist(message):
    """A message's first clause, without the names and numbers that differ from case to case."""
    clause = re.sub(r"\[.*\]|\(.*\)", "", message.partition("\n")[0].partition(";")[0])
    clause = re.sub(r"-?\b([A-Za-z]?\d[\w.]*|[ijlm]|[A-Z]|\w+_\w*\d|threadIdx\.\w|blockIdx\.\w)\b", "_", clause)
    return re.sub(r"_(, _)+", "_", clause)[:130]


class _Run:
    def __init__(self, announce):
        self._announce = announce
        self._outcome = Outcome(None)
        self._phase = None
        self._bound = {}

    def outcome_of(self, job):
        outcome = self._outcome
        try:
            self._run(job)
        except _Wrong as wrong:
            outcome.failure = Failure(f"{self._phase}: {wrong.args[0]}", wrong.args[1])
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            place = f"{Path(frames[-1].filename).name}:{frames[-1].name}"
            is_explained = isinstance(error, Error | CompilerBug)
            summary = gist(getattr(error, "cause", str(error))) if is_explained else place
            if isinstance(error, OperatorError) and not _is_meaningful(outcome.case):
                # Another cause, so that shrinking does not turn a wrong refusal into a right one.
                summary += "; the reference fails too"
            calls = [f"  {frame.filename}:{frame.lineno}, in {frame.name}\n" for frame in frames[-5:]]
            detail = "".join([*calls, f"{type(error).__name__}: {str(error)[:1500]}"])
            outcome.failure = Failure(f"{self._phase}: {type(error).__name__}: {summary}", detail)
        return outcome

    @contextmanager
    def _in(self, phase):
        self._phase, start, seconds = phase, time.process_time(), self._outcome.seconds
        self._announce(phase, self._outcome.case)
        try:
            yield
        finally:
            seconds[phase] = seconds.get(phase, 0) + time.process_time() - start

    def _run(self, job):
        outcome, random = self._outcome, Random(job) if isinstance(job, int) else None
        with self._in("generate"):
            case = outcome.case = _random_case(random, job) if random else job
        with self._in("operator"):
            operator = parse_operator(case.operator)
            problem = specialize(operator, case.given_sizes, case.constant, case.numerics)
        target = resolve_target(case.isa, None if case.gpu else case.threads)
        if case.tuner_seed is not None:
            if case.threads == 3 and not case.gpu:  # Then the rules take these small tensors for large ones.
                target = replace(target, l1_bytes=32, l2_bytes=16)
            with self._in("tuner"):
                choose = _chooser(case.tuner_seed)
                schedule = (
                    write_schedule(problem, target, choose) if case.tuner_seed else default_schedule(problem, target)
                )
                case = outcome.case = replace(case, schedule=schedule)
        elif random and not (case.emulated and case.seed % 3):
            with self._in("generate"):
                schedule = random_variants(random, case, problem, has_cpu=machine_of(target).has_cpu)
                case = outcome.case = replace(case, schedule=schedule)
        try:
            simulated, native = self._kernels(problem, target)
        except ScheduleError as error:
            if case.tuner_seed is not None:
                raise _Wrong(f"the tuner's schedule is refused: {gist(error.cause)}", str(error)) from error
            if not error.line:
                raise _Wrong(f"a refusal has no line: {gist(error.cause)}", str(error)) from error
            outcome.refusal = gist(error.cause)
            return
        with self._in("generate"):
            outcome.coverage = coverage_of(*own_variant(case, problem))
            calls = [case, *other_calls(case, problem)]
        self._compare("simulator", simulated, operator, case)
        if case.emulated:
            self._emulate(problem, target)
        for call in calls if native else calls[1:3]:
            self._compare("native" if native else "simulator", native or simulated, operator, call)
        for call in calls[:2] if case.numerics == "fixed" else ():
            with (
                self._in("plain loops"),
                suppress(_OutOfTime, IndexError),
                _time_limit(0 if native else _SIMULATOR_SECONDS),
            ):
                arguments = rough_arguments_for(call, operator)
                kernels = native or simulated, _plain_loops(call, operator)
                require_same_bits(*[self._call(kernel, call, operator, arguments) for kernel in kernels])

    def _emulate(self, problem, target):
        case = self._outcome.case
        with self._in("compile"):
            artifact = compile_kernel(problem, case.schedule, target)
        self._outcome.notes.update(
            f"with {word}" for word in ("mma.sync", "wgmma", "cp.async.bulk") if word in artifact.ptx
        )
        os.environ.update(mock.machine())
        mock.library().mock_recover()
        self._compare("emulator", Kernel(artifact), problem.operator, case)

    def _kernels(self, problem, target):
        case, native = self._outcome.case, None
        if not case.gpu:
            with self._in("compile"):
                native = Kernel(compile_kernel(problem, case.schedule, target))
        with self._in("lower"):
            machine = MACHINE if machine_of(target).has_cpu else machine_of(target)
            simulated = simulate(problem, case.schedule, machine=machine)
        return simulated, native

    def _compare(self, phase, kernel, operator, case):
        notes, arguments = self._outcome.notes, arguments_for(case, operator)
        seconds = _SIMULATOR_SECONDS * (3 if case.emulated else 1)
        try:
            with self._in(phase), _time_limit(seconds if phase == "simulator" else 0):
                results = (_call_on_device if phase == "emulator" else self._call)(kernel, case, operator, arguments)
        except _OutOfTime:
            notes.add("too long to simulate")
            return
        except IndexError as error:
            with self._in("reference"):
                needs_bad_read = _raises_index_error(operator, case.sizes, arguments)
            self._phase = phase
            if not needs_bad_read:
                raise error
            notes.add("rightly raised IndexError")
            return
        with self._in("reference"):
            try:
                cause, detail = "wrong result", find_mismatch(operator, case.sizes, arguments, results)
            except IndexError as error:
                cause, detail = "no IndexError", f"the reference says: {error}"
        self._phase = phase
        if detail:
            raise _Wrong(cause, detail)
        values = np.concatenate([result.astype(np.float64).ravel() for result in results])
        if not np.any(np.isfinite(values) & (values != 0)):
            notes.add("results empty, or all 0, inf or NaN")

    def _call(self, kernel, case, operator, arguments):
        """Constants are bound once for all the calls that they fit."""
        constants = {name: arguments[name] for name in case.constant if case.seed % 3}
        key = kernel, *[(array.shape, array.tobytes()) for array in constants.values()]
        if constants and key not in self._bound:
            self._bound[key] = kernel.bind(**_guarded(constants, case))
        others = {name: value for name, value in arguments.items() if name not in constants}
        return _call(self._bound.get(key, kernel), case, operator, others)


def _plain_loops(case, operator):
    """For the host, with the sizes open that the case fixes and the other way round, as variants have them."""
    try:
        problem = specialize(operator, {name: case.sizes[name] for name in (*case.symbolic, *case.spans)}, (), "fixed")
    except OperatorError:  # Some reads are in bounds only at these sizes.
        problem = specialize(operator, case.sizes, (), "fixed")
    return simulate(problem, "") if case.gpu else Kernel(compile_kernel(problem, "", resolve_target("cpu", 1)))


def require_same_bits(results, expected):
    """Which NaN it is may differ."""
    for result, plain in zip(results, expected, strict=True):
        bits = [np.where(array != array, np.zeros_like(array), array).tobytes() for array in (result, plain)]
        if bits[0] != bits[1] or not np.array_equal(result != result, plain != plain):
            raise _Wrong("other bits under fixed numerics", f"{result} against {plain}")


def _random_case(random, seed):
    if is_for_tensor_cores(seed):
        return random_contraction(random, seed)
    if seed % 17 == 8:
        return random_softmax(random, seed)
    case = replace(random_operator(random), seed=seed, threads=random.choice([2, 3]))
    case = replace(case, numerics="fixed" if seed % 7 == 6 else "default")
    case = with_spans(random, case) if seed % 5 == 4 else case
    form = random.random()
    if form < 0.33:
        # The first has no asynchronous copies. The last means the simulator's machine, where CPU steps may join in.
        return replace(case, gpu=True, isa="cuda:sm_75" if form < 0.08 else "cuda:sm_90" if form < 0.15 else "cpu")
    instruction_sets = runnable_instruction_sets()
    case = replace(case, isa=instruction_sets[int(random.random() * len(instruction_sets))].name)
    if form < 0.38:
        return replace(case, tuner_seed=0)
    if form < 0.45:
        return replace(case, symbolic=(), tuner_seed=seed + 1)
    return case


def _chooser(seed):
    def choose(knob):
        random = Random(f"{seed} {knob.name}")
        return random.randrange(knob.count) if seed and random.random() < 0.6 else 0

    return choose


def _is_meaningful(case):
    try:
        operator = parse_operator(case.operator)
        harmless = replace(case, ranges=dict.fromkeys(case.ranges, (0, 0)))
        evaluate(operator, case.sizes, arguments_for(harmless, operator))
    except (OperatorError, IndexError, ValueError):
        return False
    return True


def _raises_index_error(operator, sizes, arguments):
    try:
        evaluate(operator, sizes, arguments)
    except IndexError:
        return True
    return False


def _placement(case):
    return Placement.LOW if case.seed % 4 == 0 else Placement.HIGH


def _guarded(arguments, case):
    return {
        name: GuardedArray.frozen_copy(value, _placement(case)).array if isinstance(value, np.ndarray) else value
        for name, value in arguments.items()
    }


def _call(kernel, case, operator, arguments):
    """Each array has one end against a page that faults, and each result starts as a value that is seldom right."""
    placement, named = _placement(case), _guarded(arguments, case)
    named |= {name: size for name, size in case.sizes.items() if name not in kernel.sizes}
    outputs = [
        GuardedArray(result.dtype.numpy, tuple(size_value(extent, case.sizes) for extent in result.shape), placement)
        for result in operator.results
    ]
    for output in outputs:
        output.bytes[:] = 0x5A
    results = tuple(output.array for output in outputs)
    kernel(**named, out=results)
    for output in outputs:
        if where := output.trespass():
            raise _Wrong("a write outside a result", where)
    return results


def _call_on_device(kernel, case, operator, arguments):
    sizes = {name: case.sizes[name] for name in case.symbolic}
    try:
        with Bare() as cuda:
            return run_on_device(cuda, kernel, operator, case.sizes, arguments | sizes, misaligned=case.seed % 5 == 0)
    except StatusError:
        complaint = mock.library().mock_complaint().decode()
        raise _Wrong(gist(re.sub(r"^\w+: \w+: |, in thread .*", "", complaint)), complaint) from None


@contextmanager
def _time_limit(seconds):
    """In processor time, so that a busy machine changes nothing. 0 is no limit."""

    def interrupt(*_):
        raise _OutOfTime

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
