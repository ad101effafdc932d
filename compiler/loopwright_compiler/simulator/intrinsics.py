"""Finds each hardware instruction its closure."""

from collections.abc import Callable

from loopwright_compiler.ir.bulk import AwaitPhase, BulkLoad, InitializeBarriers, Release
from loopwright_compiler.ir.intrinsic import Intrinsic
from loopwright_compiler.ir.matrix import (
    CommitProducts,
    FenceRegisters,
    FenceShared,
    LoadMatrices,
    Product,
    WaitForProducts,
)
from loopwright_compiler.simulator import matrices, signals
from loopwright_compiler.simulator.frame import Evaluator, Execute, Frame
from loopwright_compiler.simulator.gpu import BATCH, WARP
from loopwright_compiler.simulator.hazards import Products


def executor(statement: Intrinsic, evaluator: Evaluator) -> Execute:
    match statement:
        case Product():
            return matrices.product(statement, evaluator)
        case LoadMatrices():
            return matrices.load_matrices(statement, evaluator)
        case FenceShared():
            return _fence_shared
        case FenceRegisters():
            return _by_groups_of_warps("a fence of registers", Products.fence_registers)
        case CommitProducts():
            return _by_groups_of_warps("a commit of products", Products.commit)
        case WaitForProducts(pending):
            return _by_groups_of_warps("a wait for products", lambda products, frame: products.wait(frame, pending))
        case InitializeBarriers():
            return signals.initialize(statement, evaluator)
        case BulkLoad():
            return signals.load(statement, evaluator)
        case AwaitPhase():
            return signals.await_phase(statement, evaluator)
        case Release():
            return signals.release(statement, evaluator)
    raise TypeError(f"{statement} is not an instruction")


def _fence_shared(frame: Frame) -> None:
    frame[BATCH].products.fence_shared(frame)
    frame[BATCH].transfers.fence(frame)


def _by_groups_of_warps(meeting: str, act: Callable[[Products, Frame], None]) -> Execute:
    def run(frame: Frame) -> None:
        frame[BATCH].count_teams(frame, 4 * WARP, meeting)
        act(frame[BATCH].products, frame)

    return run
