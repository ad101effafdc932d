"""What lowering hands to code generation and to the simulator."""

from dataclasses import dataclass

from loopwright_compiler.ir.expr import Expr, Var
from loopwright_compiler.ir.matrix import Instruction
from loopwright_compiler.ir.stmt import Stmt
from loopwright_compiler.pipeline.stage import Pipeline, Requirement, Tensor
from loopwright_runtime.cuda.target import ARCHITECTURES, Architecture


@dataclass(frozen=True, slots=True)
class Machine:
    """What lowering needs to know of a target. `shared_bytes` are those of one block of a GPU."""

    name: str
    vector_bytes: int
    has_gpu: bool = False
    shared_bytes: int = max([architecture.shared_bytes_per_block for architecture in ARCHITECTURES.values()])
    has_cpu: bool = True
    capability: int = 90
    """The GPU's. The simulator takes the one that has every instruction."""

    @staticmethod
    def of_gpu(architecture: Architecture) -> "Machine":
        return Machine(
            architecture.name,
            vector_bytes=16,
            has_gpu=True,
            shared_bytes=architecture.shared_bytes_per_block,
            has_cpu=False,
            capability=architecture.capability,
        )

    @property
    def has_asynchronous_copies(self) -> bool:
        return self.capability >= 80

    @property
    def has_bulk_copies(self) -> bool:
        return self.capability >= 90

    def has_instruction(self, instruction: Instruction) -> bool:
        return self.has_gpu and (self.capability == 90 if instruction.is_asynchronous else self.capability >= 80)


@dataclass(frozen=True, slots=True, eq=False)
class Routine:
    """A body that runs if `has_work` holds, once the requirements have been met."""

    body: Stmt
    has_work: Expr
    requirements: tuple[Requirement, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Program:
    """`prepare` fills the `prepared` tensors from the constant inputs, knowing only `prepare_sizes`.

    `run` computes the results, and leaves in FAULT_FLAG, which starts at 0, the number of the fault to report.
    """

    pipeline: Pipeline
    prepared: tuple[Tensor, ...]
    prepare_sizes: tuple[Var, ...]
    prepare: Routine
    run: Routine


class CompilerBug(Exception):
    """A pass broke one of the compiler's own rules."""
