"""Kernels that the client compiles itself, for want of the service's."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from loopwright import __version__
from loopwright._client.process import waiting
from loopwright._client.request import Request
from loopwright._client.supply import Pin, Supply
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.cuda.target import AnyTarget
from loopwright_runtime.errors import ArtifactError, ScheduleError

if TYPE_CHECKING:
    from loopwright_compiler import Problem


class Builder:
    def __init__(self, supply: Supply) -> None:
        self._supply = supply

    def built_before(self, request: Request) -> Artifact | None:
        with suppress(ValueError, ArtifactError):
            if cache := self._supply.trusted_cache:
                return self._supply.stored(Pin.from_json(cache.note(_subject(request))), request.key)
        return None

    def build(self, request: Request) -> Artifact:
        from loopwright_tuner import default_schedule

        return self._kept(request, _compiled(request, default_schedule))

    def build_unrevoked(self, request: Request) -> Artifact | None:
        """Builds are reproducible, so the default schedule may give the very artifact that was revoked.

        Plain loops are no way out: a server that is a hundred times slower is down.
        """
        from loopwright_compiler import COMPILER_VERSION
        from loopwright_tuner import default_schedule

        revocations = self._supply.connection.pages("GET", "/v1/revocations", {})
        if any(each.get("compiler_version") == COMPILER_VERSION for each in revocations):
            return None
        for write in (default_schedule, _second_choice):
            with suppress(ScheduleError):
                if not self._supply.is_revoked((built := _compiled(request, write)).sha256):
                    return self._kept(request, built)
        return None

    def _kept(self, request: Request, artifact: Artifact) -> Artifact:
        if cache := self._supply.trusted_cache:
            cache.keep(artifact)
            cache.keep_note(_subject(request), Pin(artifact.sha256).to_json())
        return artifact


def _compiled(request: Request, write: Callable[["Problem", AnyTarget], str]) -> Artifact:
    from loopwright_compiler import compile_kernel

    with waiting():  # The parser and LLVM see to forks themselves, with locks that a fork may take before ours.
        problem = request.problem()
        return compile_kernel(problem, write(problem, request.target), request.target)


def _second_choice(problem: "Problem", target: AnyTarget) -> str:
    """The hardware model's runner-up at the knob that matters most, and its favourite at the others."""
    from loopwright_tuner import write_schedule
    from loopwright_tuner.space import Space

    space = Space(lambda chooser: write_schedule(problem, target, chooser))
    knobs = [knob for knob in space.walk(lambda _: 0).knobs if len(knob.options) > 1]
    heaviest = max(knobs, key=lambda knob: knob.weight, default=None)
    return space.walk(lambda knob: int(knob == heaviest)).schedule


def _subject(request: Request) -> object:
    return "build", __version__, request.target.chip, request.key.to_json()
