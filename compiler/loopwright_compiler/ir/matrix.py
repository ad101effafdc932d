"""The tensor cores' instructions, and how they deal a matrix out to a team of threads.

A team is the threads along `threadIdx.x`: a warp, or a group of four. Of every 16 rows and 8 columns, a warp's lane
`l` holds the rows `l // 4` and `l // 4 + 8`, and the two columns from `2 * (l % 4)`. A group's warps take 16 rows each.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Final, TypeAlias

from loopwright_compiler.ir.expr import Buffer, Expr, Load, Var
from loopwright_compiler.ir.intrinsic import Intrinsic, Operands
from loopwright_compiler.language.tree import Position

# These are bound further in than any loop, and so have the ids after the loops'.
ROW, COLUMN, TERM = [Var((1 << 24) - 3 + n, label) for n, label in enumerate(("row", "column", "term"))]

TERMS: Final = 16


@dataclass(frozen=True, slots=True)
class Instruction:
    """Adds the product of `rows` by TERMS and TERMS by `columns` 16-bit floats to `f32` totals."""

    rows: int
    columns: int

    @property
    def threads(self) -> int:
        return 2 * self.rows

    @property
    def is_asynchronous(self) -> bool:
        """Whether it is `wgmma`, which reads shared memory by itself and finishes later."""
        return self.rows == 64

    @property
    def name(self) -> str:
        return f"{'wgmma' if self.is_asynchronous else 'mma'}_m{self.rows}n{self.columns}k{TERMS}"


MMA: Final = Instruction(16, 8)
INSTRUCTIONS: Final = {one.name: one for one in (MMA, *[Instruction(64, columns) for columns in range(8, 257, 8)])}


@dataclass(frozen=True, slots=True)
class Descriptor(Operands):
    """How `wgmma` finds a matrix in shared memory, whose buffer starts at a multiple of 1,024 bytes.

    `start` is the element at the descriptor's address, to which the hardware applies the swizzle. `swizzle_bytes` is
    32, 64, 128, or 0 for none. Terms lie side by side, unless it `is_transposed`.
    """

    start: Load
    leading_bytes: int
    stride_bytes: int
    swizzle_bytes: int
    is_transposed: bool = False


@dataclass(frozen=True, slots=True)
class Feeds(Operands):
    """What each thread hands to the instruction: registers, an element at a time in the order of NVIDIA's fragments."""

    total: tuple[Load, ...]
    left: tuple[Load, ...] | Descriptor
    right: tuple[Load, ...] | Descriptor

    @property
    def expressions(self) -> tuple[Expr, ...]:
        left, right = [(side.start,) if isinstance(side, Descriptor) else side for side in (self.left, self.right)]
        return (*self.total, *left, *right)


@dataclass(frozen=True, slots=True)
class Product(Intrinsic):
    """`total += left * right` at every ROW, COLUMN and TERM. The whole team must arrive, and agree on the operands.

    The three expressions say what is meant. Where they name a thread's own buffer, it is that of the thread which holds
    the element. An operand may read elements that hold no value, and then its rows or columns of the total hold none.
    `feeds` say what the hardware is given, once a late pass has chosen. The simulator holds the two against each other.
    """

    instruction: Instruction
    total: Load
    left: Expr
    right: Expr
    feeds: Feeds | None = None
    at: Position | None = None

    @property
    def expressions(self) -> tuple[Expr, ...]:
        """Spelled out, since passes ask each of hundreds of products again and again."""
        return (self.total, self.left, self.right, *(self.feeds.expressions if self.feeds else ()))

    @property
    def written(self) -> tuple[Buffer, ...]:
        return (self.total.buffer,)

    @property
    def own_variables(self) -> Mapping[Var, int]:
        return {ROW: self.instruction.rows, COLUMN: self.instruction.columns, TERM: TERMS}

    @property
    def described(self) -> tuple[Buffer, ...]:
        """The shared buffers that it is fed by descriptors."""
        sides = (self.feeds.left, self.feeds.right) if self.feeds else ()
        return tuple([side.start.buffer for side in sides if isinstance(side, Descriptor)])

    @property
    def registers(self) -> frozenset[Buffer]:
        """The buffers that it is fed from registers."""
        sides = (self.feeds.total, self.feeds.left, self.feeds.right) if self.feeds else ()
        return frozenset([element.buffer for side in sides if isinstance(side, tuple) for element in side])

    def describe(self, text: Callable[[Expr], str]) -> str:
        return f"{self.instruction.name}({text(self.total)}, {text(self.left)}, {text(self.right)})"


@dataclass(frozen=True, slots=True)
class LoadMatrices(Intrinsic):
    """`ldmatrix`: a whole warp loads one, two or four matrices of 8 by 8 from shared memory.

    Lane `8 * m + r` gives in `row` the first element of row `r` of matrix `m`, aligned to 16 bytes. Each lane gets two
    `targets` a matrix: its two columns of its row, or those of the transpose. Elements may hold no value.
    """

    targets: tuple[Load, ...]
    row: Load
    is_transposed: bool = False

    @property
    def written(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys([target.buffer for target in self.targets]))

    def describe(self, text: Callable[[Expr], str]) -> str:
        name = f"ldmatrix_x{len(self.targets) // 2}{'_transposed' * self.is_transposed}"
        return f"{text(self.targets[0])}, ... = {name}({text(self.row)})"


@dataclass(frozen=True, slots=True)
class FenceRegisters(Intrinsic):
    """`wgmma.fence`: comes between the ordinary accesses to a register and an asynchronous product that uses it.

    The hardware fences them all. `registers` tell code generation which accesses must not move past it.
    """

    registers: tuple[Buffer, ...] = ()

    def describe(self, text: Callable[[Expr], str]) -> str:
        return "fence registers"


@dataclass(frozen=True, slots=True)
class FenceShared(Intrinsic):
    """`fence.proxy.async`: orders this thread's accesses to shared memory before asynchronous ones that follow.

    Those are a product's read of what it wrote, and a bulk copy's write over what it read. If another thread starts
    them, a barrier or a release must come after the fence.
    """

    def describe(self, text: Callable[[Expr], str]) -> str:
        return "fence shared memory"


@dataclass(frozen=True, slots=True)
class CommitProducts(Intrinsic):
    """Makes a group of the asynchronous products that the team has started since its last group."""

    def describe(self, text: Callable[[Expr], str]) -> str:
        return "commit products"


@dataclass(frozen=True, slots=True)
class WaitForProducts(Intrinsic):
    """The team waits for all its groups but the latest `pending`.

    Until then nothing may write what a product reads, and only further products of its shape may touch its totals.
    `registers` tell code generation which accesses must not move before it.
    """

    pending: int
    registers: tuple[Buffer, ...] = ()

    def describe(self, text: Callable[[Expr], str]) -> str:
        return f"wait for products({self.pending})"


MatrixStatement: TypeAlias = Product | LoadMatrices | FenceRegisters | FenceShared | CommitProducts | WaitForProducts
