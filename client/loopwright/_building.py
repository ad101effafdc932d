"""`lw.build` and `lw.lower`: one schedule, with no measurement."""

from collections.abc import Iterable, Mapping

from loopwright_compiler import Problem, compile_kernel, lower_to_text, specialize
from loopwright_compiler.language import parse_operator
from loopwright_runtime.host import resolve_target
from loopwright_runtime.kernel import Kernel
from loopwright_runtime.target import Target
from loopwright_tuner import default_schedule


def build(
    source: str,
    schedule: str | None = None,
    sizes: Mapping[str, int] | None = None,
    target: str = "cpu",
    constant: Iterable[str] = (),
    *,
    threads: int | None = None,
) -> Kernel:
    """Compile an operator. With no schedule it gets a fast default; the empty schedule gives plain loops.

    Sizes left out of `sizes` are settled at each call. `constant` names the inputs that `Kernel.bind` may repack.
    """
    problem, machine = pose(source, sizes, constant), resolve_target(target, threads)
    return Kernel(compile_kernel(problem, _or_default(schedule, problem, machine), machine))


def lower(
    source: str,
    schedule: str | None = None,
    sizes: Mapping[str, int] | None = None,
    target: str = "cpu",
    constant: Iterable[str] = (),
    *,
    threads: int | None = None,
) -> str:
    """The loop nest that `build` would compile, as text for people to read."""
    problem, machine = pose(source, sizes, constant), resolve_target(target, threads)
    return lower_to_text(problem, _or_default(schedule, problem, machine), machine)


def pose(source: str, sizes: Mapping[str, int] | None, constant: Iterable[str] | None) -> Problem:
    if not isinstance(sizes, Mapping | None):
        raise TypeError(f"sizes must map names to numbers, such as {{'M': 128}}, not be a {type(sizes).__name__}")
    names = [constant] if isinstance(constant, str) else list(constant or ())
    return specialize(parse_operator(source), sizes or {}, names)


def _or_default(schedule: str | None, problem: Problem, target: Target) -> str:
    return default_schedule(problem, target) if schedule is None else schedule
