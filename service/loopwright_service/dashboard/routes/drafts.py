"""What the pages know before there is a job: who calls, what there is to choose from, and what is wrong so far."""

from typing import Any, Final

from fastapi import APIRouter, Request
from pydantic import Field, TypeAdapter

from loopwright_runtime import library
from loopwright_runtime.errors import OperatorError
from loopwright_runtime.numerics import DEFAULT_NUMERICS
from loopwright_runtime.sizes import Size, ends, read_size, size_to_json
from loopwright_service import limits, reading, sources, views
from loopwright_service.access import Reader, Submitter
from loopwright_service.bodies import JsonRoute
from loopwright_service.fleet import Fleet
from loopwright_service.problems import Refusal
from loopwright_service.requests import TARGETS, Body, Range
from loopwright_service.routes.state import TheStore
from loopwright_store import Key

_BOUNDS: Final[TypeAdapter[list[float]]] = TypeAdapter(Range)

router = APIRouter(route_class=JsonRoute)


class Draft(Body):
    """As typed. It may still hold names from an earlier text, which are passed over."""

    source: str
    sizes: dict[str, str] = Field({})
    ranges: dict[str, str] = Field({})
    constant: list[str] = Field([])
    numerics: str = DEFAULT_NUMERICS


@router.get("/session")
async def get_session(caller: Reader, request: Request) -> dict[str, Any]:
    return {"scope": caller.scope, "has_token": caller.id is not None, "version": request.app.version}


@router.get("/choices")
def get_choices(_: Reader, store: TheStore) -> dict[str, Any]:
    return {
        "library": [
            {"name": name, "summary": library.summary(name), "source": library.source(name)} for name in library.names()
        ],
        "targets": TARGETS,
        "staffed": sorted({hardware.isa for hardware in Fleet.read(store).living}),
    }


@router.post("/check")
@reading.in_lanes
def check_draft(draft: Draft, _: Submitter) -> dict[str, Any]:
    """A fault is an ordinary answer here, and nothing is stored. `job` is there once a job would be accepted."""
    answer: dict[str, Any] = {"operator": None, "field_errors": {}, "error": None, "job": None}
    try:
        with reading.limited():
            _check(draft, answer)
    except OperatorError as error:
        answer["error"] = {"detail": error.cause, "line": error.line, "column": error.column}
    except Refusal as refusal:
        answer["error"] = {"detail": refusal.detail, "line": None, "column": None}
    return answer


def _check(draft: Draft, answer: dict[str, Any]) -> None:
    """Fills in the answer as far as it gets."""
    source = library.expand(draft.source)
    answer["operator"] = operator = views.operator(source)
    sizes: dict[str, Size] = {}
    for name, default in operator.sizes.items():
        if (given := draft.sizes.get(name, "").strip() or default) is not None:
            try:
                sizes[name] = read_size(given)
            except ValueError:
                answer["field_errors"][name] = "Give a whole number, or a range from low to high such as 1..512."
    answer["scalars"] = scalars = [scalar.name for scalar in sources.parse(source).scalars]
    ranges: dict[str, list[float]] = {}
    for name in (*(tensor.name for tensor in operator.inputs), *scalars):
        if text := draft.ranges.get(name, "").strip():
            try:
                ranges[name] = _BOUNDS.validate_python([_number(end) for end in text.split("..")])
            except ValueError:
                answer["field_errors"][name] = "Give the lowest and the highest test value, such as 0.1..10."
    if answer["field_errors"] or len(sizes) < len(operator.sizes):
        return
    constant = tuple(tensor.name for tensor in operator.inputs if tensor.name in draft.constant)
    key = Key(operator.id, {name: ends(size) for name, size in sizes.items()}, "cpu", None, constant, draft.numerics)
    problem = sources.specialized(source, key)
    limits.check_job(problem)
    answer["cost"] = {"operations": problem.operations, "bytes": problem.bytes_moved}
    answer["job"] = {
        "source": source,
        "sizes": {name: size_to_json(size) for name, size in sizes.items()},
        "ranges": ranges,
        "constant": constant,
        "numerics": draft.numerics,
    }


def _number(text: str) -> float:
    return int(text) if text.strip().lstrip("+-").isdecimal() else float(text)
