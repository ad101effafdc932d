"""`lw.build` and `lw.lower`: one schedule, with no measurement."""

from collections.abc import Iterable, Mapping

from loopwright._arguments import by_name, constant_names
from loopwright._targets import Destination
from loopwright_compiler import Problem, compile_kernel, lower_to_text, specialize
from loopwright_compiler.language import parse_operator
from loopwright_compiler.simulator import simulate
from loopwright_runtime import library
from loopwright_runtime.kernel import Kernel
from loopwright_runtime.numerics import DEFAULT_NUMERICS
from loopwright_runtime.sizes import GivenSize


def build(
    source: str,
    schedule: str | None = None,
    sizes: Mapping[str, GivenSize] | None = None,
    target: str = "cpu",
    constant: Iterable[str] = (),
    *,
    threads: int | None = None,
    numerics: str = DEFAULT_NUMERICS,
) -> Kernel:
    """Compile an operator. With no schedule it gets a fast default; the empty schedule gives plain loops.

    A size is a number, or a range such as `(1, 512)`. Those left out of `sizes` may have any value at each call.
    `constant` names the inputs that `Kernel.bind` may repack. With `numerics="fixed"`, no schedule changes a bit.
    The target "cuda" is this machine's GPU, and one such as "cuda:sm_90" needs none until the kernel is called.
    The target "sim" gives a slow kernel that checks every access, and runs GPU schedules too.
    """
    problem, destination = pose(source, sizes, constant, numerics), Destination.named(target, threads)
    if destination.is_simulator:
        return simulate(problem, destination.schedule(problem, schedule), destination.target.threads)
    return Kernel(compile_kernel(problem, destination.schedule(problem, schedule), destination.for_code()))


def lower(
    source: str,
    schedule: str | None = None,
    sizes: Mapping[str, GivenSize] | None = None,
    target: str = "cpu",
    constant: Iterable[str] = (),
    *,
    threads: int | None = None,
    numerics: str = DEFAULT_NUMERICS,
) -> str:
    """The loop nest that `build` would compile, as text for people to read."""
    problem, destination = pose(source, sizes, constant, numerics), Destination.named(target, threads)
    return lower_to_text(problem, destination.schedule(problem, schedule), destination.machine)


def pose(
    source: str, sizes: Mapping[str, GivenSize] | None, constant: Iterable[str] | None, numerics: str = DEFAULT_NUMERICS
) -> Problem:
    given = by_name(sizes, "sizes must map names to numbers or ranges, such as {'M': 128} or {'M': (1, 512)}")
    return specialize(parse_operator(library.expand(source)), given, constant_names(constant), numerics)
