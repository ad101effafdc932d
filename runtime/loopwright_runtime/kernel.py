"""A kernel as Python sees it, on any device, and how its code is swapped while it is in use."""

import inspect
import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final

from loopwright_runtime import signature
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.caller import Caller
from loopwright_runtime.header import declaration
from loopwright_runtime.repertoire import Code, Extent, Loader, Repertoire, Sizes, Specialist, narrowed

_SIGNATURE: Final = inspect.signature(lambda *positional, out=None, **named: None)


class Kernel:
    """A compiled operator. Call it with arrays, by position or by name; it returns an array, or a tuple of them.

    A call releases the GIL, and any number of threads may call one kernel at once.
    """

    # As a slot, `__call__` is each kernel's own function: no method stands before it, and a swap is one assignment.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Callable[..., Any]

    def __init__(
        self, artifact: Artifact, loader: Loader | None = None, sizes: Mapping[str, Extent] | None = None
    ) -> None:
        """With `sizes`, it serves only those for good, however many more this artifact or a later one covers."""
        caller_type = _caller_type(artifact)
        code = Code(artifact, loader or caller_type.load)
        self.__setstate__(caller_type(Repertoire(narrowed(artifact.manifest, sizes or {}), code), {}))

    @property
    def name(self) -> str:
        return self._caller.manifest.name

    @property
    def artifact(self) -> str:
        """The SHA-256 of the kernel's `.lwk` file, which is its name in the service."""
        return self._artifact.sha256

    @property
    def source(self) -> str:
        """The operator's text."""
        return self._artifact.operator

    @property
    def schedule(self) -> str:
        """The schedule's text."""
        return self._artifact.schedule

    @property
    def target(self) -> str:
        return self._artifact.manifest.isa

    @property
    def threads(self) -> int:
        """The most threads that a call uses."""
        return self._artifact.manifest.threads

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes that were fixed when the kernel was built."""
        return dict(self._caller.manifest.fixed_sizes)

    @property
    def size_ranges(self) -> dict[str, tuple[int, int]]:
        """The least and the greatest value of each size that the kernel serves a range of."""
        return dict(self._caller.manifest.size_ranges)

    @property
    def numerics(self) -> str:
        """With "fixed", every kernel of the operator gives the same bits."""
        return self._artifact.manifest.numerics

    def artifact_for(self, /, **sizes: int) -> str:
        """The SHA-256 of the artifact that a call at these sizes runs. A client's kernel has others for hot shapes."""
        return self._caller.code_for(sizes).artifact.sha256

    def bind(self, /, **values: Any) -> "Kernel":
        """A kernel that takes only the remaining arguments.

        Arrays are copied, so later changes to them have no effect. Constant inputs are repacked once, not at each call.
        """
        kernel = object.__new__(Kernel)
        kernel._join(self._family, self._caller.bind(values))
        return kernel

    def check(self) -> None:
        """Wait for the kernel's work on GPUs, and raise, once, the `IndexError` that calls on device arrays have met.

        Kernels bound from one another answer for each other's calls. Any other call raises for itself, so on a CPU
        this does nothing.
        """
        self._caller.check()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `.lwk` file, atomically. Bound values are not part of it."""
        self._artifact.save(path)

    def __repr__(self) -> str:
        caller = self._caller
        manifest = caller.manifest
        results = ", ".join(declaration(tensor).partition(": ")[2] for tensor in manifest.results)
        returns = f"({results})" if manifest.returns_tuple else results
        threads = "" if manifest.is_gpu else ", 1 thread" if self.threads == 1 else f", {self.threads} threads"
        ranges = "".join(f", {name}={low}..{high}" for name, (low, high) in manifest.size_ranges.items())
        bound = f", {', '.join(caller.bound)} bound" if caller.bound else ""
        parameters = signature.describe(manifest, caller.bound)
        return f"<Kernel {manifest.name}({parameters}) -> {returns} for {self.target}{threads}{ranges}{bound}>"

    def __getstate__(self) -> Caller:
        return self._caller

    def __setstate__(self, caller: Caller) -> None:
        self._join(Family(caller.repertoire), caller)

    @property
    def _artifact(self) -> Artifact:
        return self._caller.repertoire.general.artifact

    def _join(self, family: "Family", caller: Caller) -> None:
        self.__signature__ = _SIGNATURE  # `inspect` cannot read one from a slot.
        self._family = family
        self._use(caller)
        family._admit(self)

    def _use(self, caller: Caller) -> None:
        self.__call__ = caller.entry()
        self._caller = caller


class Family:
    """A kernel and all those bound from it, which change their code together. It lives as long as any of them.

    Nothing here takes a lock, so a call or a `bind` never waits for a swap, and a fork cannot catch one held.
    """

    def __init__(self, repertoire: Repertoire) -> None:
        self._repertoire = repertoire
        self._members: dict[int, weakref.ref[Kernel]] = {}
        self._earlier_calls = Counter[Sizes]()

    @property
    def artifact(self) -> Artifact:
        return self._repertoire.general.artifact

    def swap(self, artifact: Artifact, specialists: Iterable[Specialist] = ()) -> None:
        """From now on run the first specialist that is wanted for a call's sizes, or else `artifact`.

        All linking and repacking comes first, so an error changes nothing. Calls in flight end on their old code.
        Only one thread may swap at a time.
        """
        repertoire = self._repertoire.succeeded_by(artifact, specialists)
        successors = [(kernel, kernel._caller.running(repertoire)) for kernel in self._kernels()]
        self._repertoire = repertoire
        for kernel, caller in successors:
            retired = kernel._caller
            kernel._use(caller)
            self._earlier_calls += retired.take_counts()
        for kernel in self._kernels():  # Some may have been bound meanwhile.
            self._bring_up_to_date(kernel)

    def take_counts(self) -> Counter[Sizes]:
        """How many calls there were at each combination of sizes since the last time. Racing calls may be missed."""
        counts, self._earlier_calls = self._earlier_calls, Counter()
        for kernel in self._kernels():
            counts += kernel._caller.take_counts()
        return counts

    def _admit(self, kernel: Kernel) -> None:
        members, key = self._members, id(kernel)
        members[key] = weakref.ref(kernel, lambda _: members.pop(key, None))
        # In this order, either a swap sees the kernel, or the kernel sees the swap.
        self._bring_up_to_date(kernel)

    def _bring_up_to_date(self, kernel: Kernel) -> None:
        while kernel._caller.repertoire is not self._repertoire:
            kernel._use(kernel._caller.running(self._repertoire))

    def _kernels(self) -> list[Kernel]:
        # Unlike a `WeakSet`, a dictionary is copied in one step, whatever other threads add to it.
        return [kernel for member in self._members.copy().values() if (kernel := member())]


def family_of(kernel: Kernel) -> Family:
    return kernel._family


def caller_of(kernel: Kernel) -> Caller:
    """What the kernel's calls go through at this moment."""
    return kernel._caller


def load(artifact: Artifact, sizes: Mapping[str, Extent] | None = None) -> Kernel:
    """A kernel that is linked at once, so that an artifact which this machine cannot run fails here, not at a call."""
    kernel = Kernel(artifact, sizes=sizes)
    kernel._caller.repertoire.general.program()
    return kernel


def _caller_type(artifact: Artifact) -> type[Caller]:
    if artifact.manifest.is_gpu:
        from loopwright_runtime.cuda.caller import GpuCaller

        return GpuCaller
    from loopwright_runtime.cpu_caller import CpuCaller

    return CpuCaller
