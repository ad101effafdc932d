"""Posting and reading operators."""

from fastapi import APIRouter

from loopwright_service import admission, answers, reading, sources, views
from loopwright_service.access import Reader, Submitter
from loopwright_service.bodies import JsonRoute
from loopwright_service.requests import NewOperator
from loopwright_service.routes.state import TheStore

router = APIRouter(prefix="/v1/operators", tags=["operators"], route_class=JsonRoute)


@router.post("")
@reading.in_lanes
def add_operator(body: NewOperator, _: Submitter, store: TheStore) -> answers.Operator:
    """Check an operator and remember it, so that jobs can name it by its id. Posting it again changes nothing."""
    with reading.limited():
        operator = sources.stored(body.source)
    store.operators.add(operator)
    return views.operator(body.source)


@router.get("/{operator_id}")
def get_operator(operator_id: str, _: Reader, store: TheStore) -> answers.Operator:
    """The first text that was posted with this id."""
    return views.operator(admission.posted_source(store, operator_id, missing_status=404))
