"""`kernel.h`: the declarations and the manual that a C or C++ caller of `kernel.o` needs."""

import re
from collections.abc import Iterator
from string import Template
from typing import Final

from loopwright_runtime import c_helpers
from loopwright_runtime.manifest import FAULT_DETAILS, Manifest, Tensor
from loopwright_runtime.names import in_ascii
from loopwright_runtime.numerics import FIXED_NUMERICS

OPENING: Final = "/* A Loopwright kernel."

_HEADER: Final = Template("""\
$opening Link $file; it needs only $needs.
 *
$description
 *
 * Tensors are row-major, dense and aligned to their element. Results overlap neither inputs nor each other.
 *
 * To call it:
$steps */
#ifndef ${symbol}_H
#define ${symbol}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef LW_TYPES_1
#define LW_TYPES_1

/* One argument. f16 and bf16 hold the number's bits. */
typedef union lw_value {
    int64_t size;
    const void *input;
    void *result;
    uint8_t boolean;
    int8_t i8;
    uint8_t u8;
    int16_t i16;
    uint16_t u16;
    int32_t i32;
    uint32_t u32;
    int64_t i64;
    uint16_t f16;
    uint16_t bf16;
    float f32;
    double f64;
} lw_value;

/* Your threads. `run` must call task(closure, slot) once for each slot in [0, slots), on any threads and in any
 * order, and return when all those calls have. The tasks share out the work and never wait for each other, so fewer
 * threads than slots will do. To reach your own state from `run`, make the lw_pool the first member of a struct.
 * With a null pool, the calling thread does all the work. With OpenMP, the body of `run` is:
 *
 *     #pragma omp parallel for
 *     for (int32_t slot = 0; slot < slots; slot++) task(closure, slot);
 */
typedef struct lw_pool lw_pool;
struct lw_pool {
    void (*run)(lw_pool *pool, void (*task)(void *closure, int32_t slot), void *closure, int32_t slots);
};

#endif

enum {
    /* Places in `arguments`. */
$places

    ${symbol}_SLOTS = $slots, /* The length of `arguments`, which also serves as `sizes`. */
    ${symbol}_DIMENSIONS = $dimensions, /* The length of `dimensions`: those of every input, then of every result. */
    ${symbol}_DETAILS = $details /* The length of `details`: after a fault, the numbers in its message. */
};

int32_t ${symbol}_shapes(const lw_value *sizes, int64_t *dimensions, int64_t *details);
int64_t ${symbol}_prepared_bytes(const lw_value *sizes);
int64_t ${symbol}_workspace_bytes(const lw_value *sizes);
$functions
$helpers
#ifdef __cplusplus
}
#endif

#endif
""")

_CPU_STEPS: Final = """\
 *   1. Ask is_supported(). Where it gives 0, any other function but explain() may stop at an illegal instruction.
 *   2. Fill the slots, and allocate prepared_bytes() and workspace_bytes(), each aligned to 64 bytes.
 *      A block of 0 bytes may be null.
 *   3. If the sizes can vary, call shapes(): it checks them and tells every tensor's dimensions.
 *      When every result is empty, stop here.
 *   4. Call prepare(), which repacks the constant inputs into `prepared`.
 *   5. Call run() as often as you like, with every slot filled, the constant inputs' too. Calls at the same time share
 *      `prepared`, but each needs its own workspace. Other sizes may need a larger one: ask workspace_bytes() again.
 *
 * The kernel allocates nothing, starts no thread and keeps no state. For more threads than the caller's, see lw_pool.
"""

_CPU_FUNCTIONS: Final = Template("""\
int32_t ${symbol}_prepare(const lw_value *arguments, void *prepared, void *workspace, lw_pool *pool);
int32_t ${symbol}_run(const lw_value *arguments, const void *prepared, void *workspace, lw_pool *pool);
""")

_GPU_STEPS: Final = """\
 *   1. Ask is_supported(), which checks the host's processor. Make a CUDA context current: with the runtime API,
 *      cudaSetDevice() does. The driver must support CUDA 12.
 *   2. Fill the slots, which are in host memory and point to tensors in device memory. Allocate prepared_bytes() and
 *      workspace_bytes() of device memory, each aligned to 256 bytes. A block of 0 bytes may be null.
 *   3. If the sizes can vary, call shapes(): it checks them and tells every tensor's dimensions.
 *      When every result is empty, stop here.
 *   4. Call prepare(), which repacks the constant inputs into `prepared`.
 *   5. Call run() as often as you like. Calls on different streams share `prepared`, once it is ready, but each needs
 *      its own workspace.
 *
 * prepare() and run() enqueue their work on the stream and never wait, so a graph can capture them.
 *
 * load() has the driver compile the kernel, which can be slow. The first call does so if you have not. Call unload()
 * only when no stream or graph holds the kernel's work.
"""

_FAULT_RECORD: Final = (
    "A bad index from tensor values reads 0, and run() still returns 0. If a result needed that read, the GPU stores",
    "the status in the fault record, unless one is there already. Set the record to 0 before the first run(), and read",
    "it once the stream has finished. Only you clear it, so calls and graphs on any streams may share one.",
)

_GPU_FUNCTIONS: Final = Template("""\
struct CUstream_st; /* Both CUstream and cudaStream_t point to one. */

int32_t ${symbol}_load(void);
int32_t ${symbol}_unload(void);
int32_t ${symbol}_prepare(const lw_value *arguments, void *prepared, void *workspace, struct CUstream_st *stream);
int32_t ${symbol}_run(const lw_value *arguments, const void *prepared, void *workspace, struct CUstream_st *stream);
""")


def c_header(manifest: Manifest, file: str = "kernel.o", artifact: str | None = None) -> str:
    """`file` holds the code. Only plain names become code; all other text stays inside one comment, or in strings."""
    if file.endswith(".so"):
        helpers = c_helpers.DECLARATIONS.substitute(symbol=manifest.symbol)
    else:
        helpers = c_helpers.definitions(manifest, linkage="static inline ")
    slots = list(_slots(manifest))
    tensors = (*manifest.inputs, *manifest.results)
    return _HEADER.substitute(
        opening=OPENING,
        file=file,
        places="\n".join(f"    {manifest.symbol}_{name} = {index}," for index, (name, _, _) in enumerate(slots)),
        helpers=helpers,
        description="\n".join(f" * {_as_comment(line)}".rstrip() for line in _describe(manifest, artifact)),
        needs="the C library and the CUDA driver (-lcuda)" if manifest.is_gpu else "the C library",
        steps=_GPU_STEPS if manifest.is_gpu else _CPU_STEPS,
        functions=(_GPU_FUNCTIONS if manifest.is_gpu else _CPU_FUNCTIONS).substitute(symbol=manifest.symbol),
        symbol=manifest.symbol,
        slots=len(slots),
        dimensions=sum(len(tensor.shape) for tensor in tensors),
        details=FAULT_DETAILS,
    )


def _describe(manifest: Manifest, artifact: str | None) -> Iterator[str]:
    yield f"Operator:  {manifest.name}"
    if artifact:
        yield f"Artifact:  {artifact}"
    processor = f"{manifest.launcher or manifest.isa} (needs {', '.join(manifest.features)})"
    if manifest.is_gpu:
        later = "and no newer GPU" if manifest.architecture_specific else "or newer"
        yield f"Runs on:   {manifest.isa} {later}, called from {processor}"
    else:
        yield f"Runs on:   {processor}"
        yield f"Threads:   up to {manifest.threads}"
    if manifest.fixed_sizes:
        yield "Sizes:     " + ", ".join(f"{name} = {value}" for name, value in sorted(manifest.fixed_sizes.items()))
    for name, (low, high) in manifest.size_ranges.items():
        yield f"Range:     {name} from {low} to {high}"
    if manifest.numerics == FIXED_NUMERICS:
        yield "Numerics:  fixed, so an upgrade gives the same bits"
    yield ""
    yield "Slots:"
    for index, (_, member, meaning) in enumerate(_slots(manifest)):
        yield f"  {f'arguments[{index}].{member}':<24}{meaning}"
    yield ""
    yield "Call prepare() again when any of these changes:"
    constants = [tensor.name for tensor in manifest.inputs if tensor.constant]
    yield "  " + (", ".join([*constants, *manifest.prepare_sizes]) or "(nothing)")
    yield ""
    yield "Statuses of shapes(), prepare() and run(). After any but 0, the results hold nothing of use."
    yield "Another artifact may number them differently. explain() gives these texts; $0 to $2 are `details`."
    if manifest.is_gpu:
        yield " <0  minus the CUresult of a call to the driver"
    for status, text in c_helpers.statuses(manifest):
        yield f"  {status}  {text}"
    if manifest.has_fault_record:
        yield from ("", *_FAULT_RECORD)


def _slots(manifest: Manifest) -> Iterator[tuple[str, str, str]]:
    """Each one's name in C, its member of `lw_value`, and its meaning. An upgrade may call a result otherwise."""
    for size in manifest.free_sizes:
        yield f"ARG_{in_ascii(size.name)}", "size", size.name
    for scalar in manifest.scalars:
        member = "boolean" if scalar.dtype.kind == "bool" else scalar.dtype.name
        usually = "" if scalar.default is None else f" (usually {scalar.default})"
        yield f"ARG_{in_ascii(scalar.name)}", member, scalar.name + usually
    for tensor in manifest.inputs:
        yield f"ARG_{in_ascii(tensor.name)}", "input", declaration(tensor) + (", constant" if tensor.constant else "")
    for index, tensor in enumerate(manifest.results):
        yield f"RESULT_{index}", "result", declaration(tensor)
    if manifest.has_fault_record:
        yield "FAULT_RECORD", "result", "the fault record: an int32_t in device memory"


def declaration(tensor: Tensor) -> str:
    """A tensor as an operator would declare it."""
    return f"{tensor.name}: {tensor.dtype.name}[{', '.join(map(str, tensor.shape)) or '()'}]"


def _as_comment(text: str) -> str:
    """Printable ASCII that cannot open or close a comment, form a trigraph or join the next line."""
    printable = re.sub(r"[^ -\[\]-~]", lambda match: f"<U+{ord(match[0]):04X}>", text)
    return re.sub(r"\*(?=/)|/(?=\*)|\?(?=\?)", r"\g<0> ", printable)
