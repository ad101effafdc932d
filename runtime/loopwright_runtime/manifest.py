"""What an artifact says about its kernel: how to call it, and where it runs.

`kernel.o` exports five functions, each named `<symbol>_<function>`:

    int32_t shapes(const lw_value *sizes, int64_t *dimensions, int64_t *details);
    int64_t prepared_bytes(const lw_value *sizes);
    int64_t workspace_bytes(const lw_value *sizes);
    int32_t prepare(const lw_value *arguments, void *prepared, void *workspace, lw_pool *pool);
    int32_t run(const lw_value *arguments, const void *prepared, void *workspace, lw_pool *pool);

An `lw_value` is an 8-byte slot. `arguments` holds `free_sizes` (int64), then `scalars` (each in its own type, at the
start of its slot), then pointers to `inputs`, then pointers to `results`; so it also serves as `sizes`. Tensors are
row-major, dense and aligned to their element. `prepared` and `workspace` are aligned to 64 bytes, and may be null
when their size is 0.

A status of 0 is success, and `n` is `faults[n - 1]`. `shapes` checks the sizes, and writes the dimensions of every
input, then of every result. On a fault it writes up to `FAULT_DETAILS` numbers for the message instead. `run` repeats
that check. `prepare` and `prepared_bytes` read only the constant inputs and the sizes in `prepare_sizes`, so one
`prepared` block serves all calls that agree on those. `workspace_bytes` covers both `prepare` and `run`; with the
other sizes at 0 it covers `prepare`. `run` takes every input, the constant ones too.

    struct lw_pool { void (*run)(lw_pool *, void (*task)(void *closure, int32_t slot), void *closure, int32_t slots); };

The pool calls `task` once for each slot in `[0, slots)`, on any threads, in any order or all at once, and returns when
all calls have. The tasks share the work among themselves: one that starts late finds none left. With a null pool the
caller's thread does everything.

For a GPU, `kernel.o` is host code that embeds the PTX and calls the CUDA driver, in whatever context is current.
`prepare` and `run` take a `CUstream` in the pool's place. Tensors, `prepared` and `workspace` are in device memory,
the last two aligned to 256 bytes. A negative status is minus a `CUresult`. There are two more functions:

    int32_t load(void);
    int32_t unload(void);

`load` hands the PTX to the driver. Any thread may call it at any time, and `run` does if nobody has. `prepare` and
`run` only enqueue work, so a graph can capture them, and their status tells only of `sizes` faults.

If there are `faults` of another kind, `arguments` ends with one more slot, after the results. It points to the fault
record, an `int32_t` in device memory that the caller owns and starts at 0. A bad index reads 0, and if a result needed
that read, the work of `run` stores the fault's status in the record, unless one is there already. Only the caller
clears it, so calls on any streams, and a graph's replays, may share one.
"""

from dataclasses import dataclass, field
from typing import Final, Literal

from loopwright_runtime.dtypes import DType
from loopwright_runtime.numerics import DEFAULT_NUMERICS

FAULT_DETAILS: Final = 3


@dataclass(frozen=True, slots=True)
class Tensor:
    """An input or a result. A dimension is a number, or for display the text of an expression of free sizes."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...]
    constant: bool = False


@dataclass(frozen=True, slots=True)
class SizeSource:
    """A size is `inputs[input].shape[axis] - offset`."""

    input: str
    axis: int
    offset: int


@dataclass(frozen=True, slots=True)
class FreeSize:
    """A size that each call settles: from the first of its sources, or by name when it has none."""

    name: str
    sources: tuple[SizeSource, ...]


@dataclass(frozen=True, slots=True)
class Scalar:
    name: str
    dtype: DType
    default: int | float | bool | None


@dataclass(frozen=True, slots=True)
class Fault:
    """Why a call can fail. `$0`, `$1` and `$2` in the message stand for the details that `shapes` wrote.

    `sizes`: they break an assertion, give a negative dimension, or lead a read out of bounds (an `OperatorError`).
    `index`: an index taken from tensor values is out of bounds (an `IndexError`).
    `limit`: a loop bounded by tensor values is longer than the built-in cap (an `IndexError` too).
    """

    kind: Literal["sizes", "index", "limit"]
    message: str
    line: int
    column: int


@dataclass(frozen=True, slots=True)
class Manifest:
    name: str
    operator_id: str
    symbol: str
    compiler_version: str
    isa: str
    features: tuple[str, ...]
    threads: int
    parameters: tuple[str, ...]
    """The operator's parameters in the order written: inputs, scalars and sizes, fixed ones included."""
    inputs: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    returns_tuple: bool
    scalars: tuple[Scalar, ...]
    fixed_sizes: dict[str, int]
    free_sizes: tuple[FreeSize, ...]
    prepare_sizes: tuple[str, ...]
    faults: tuple[Fault, ...]
    launcher: str | None = None
    """For a GPU: the instruction set of `kernel.o`, which `features` then belong to."""
    size_ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The lowest and highest value of some `free_sizes`. Any other is a fault of the kind `sizes`."""
    numerics: str = DEFAULT_NUMERICS
    architecture_specific: bool = False
    """For a GPU: the kernel has instructions that later architectures lack, so it runs on `isa` and no newer one."""

    @property
    def is_gpu(self) -> bool:
        return self.launcher is not None

    @property
    def has_fault_record(self) -> bool:
        return self.is_gpu and any(fault.kind != "sizes" for fault in self.faults)
