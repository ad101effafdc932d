"""Checking orders here, as the service would."""

from collections.abc import Iterable, Iterator

from loopwright._cli.batch.orders import Order
from loopwright._cli.batch.rows import Fault
from loopwright_compiler import Problem, specialize
from loopwright_runtime.errors import OperatorError, TuningError
from loopwright_service import limits
from loopwright_service.problems import Refusal
from loopwright_workers.checking import Hints, validate_hints


def faults_in(orders: Iterable[Order]) -> Iterator[Fault]:
    for order in orders:
        if isinstance(found := pose(order), Fault):
            yield found


def pose(order: Order) -> Problem | Fault:
    try:
        problem = specialize(order.operator, order.sizes, order.constant, order.numerics)
        problem.require_all_sizes()
        limits.check_job(problem)
        validate_hints(order.operator, problem.largest.sizes, Hints(order.ranges, {}))
    except OperatorError as error:
        return order.fault(error.cause, error.line, error.column)
    except TuningError as error:
        return order.fault(str(error))
    except Refusal as refusal:
        return order.fault(refusal.detail)
    return problem
