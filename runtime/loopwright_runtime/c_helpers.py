"""The two functions of a kernel's C interface that are C themselves, and not in `kernel.o`."""

from collections.abc import Iterator
from string import Template
from typing import Final

from loopwright_runtime.manifest import Manifest
from loopwright_runtime.target import AARCH64, INSTRUCTION_SETS

DECLARATIONS: Final = Template("""\
int ${symbol}_is_supported(void);
const char *${symbol}_explain(int32_t status);
""")

_DEFINITIONS: Final = Template("""\
${linkage}int ${symbol}_is_supported(void) {
$check
}

${linkage}const char *${symbol}_explain(int32_t status) {
    switch (status) {
$cases
    default: return $otherwise;
    }
}
""")

# `__builtin_cpu_supports` knows other features in each compiler and release. This is the same in all.
_X86_CHECK: Final = Template("""\
#ifdef __x86_64__
    uint32_t eax, ebx, ecx, edx;
    __asm__("cpuid" : "=a"(eax), "=b"(ebx), "=c"(ecx), "=d"(edx) : "a"(0u), "c"(0u));
    if (eax < 7u) return 0;
$leaves
    /* The operating system must save the vector registers too. */
    __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0u));
    return (eax & $registers) == $registers;
#else
    return 0;
#endif""")

_X86_LEAF: Final = Template("""\
    __asm__("cpuid" : "=a"(eax), "=b"(ebx), "=c"(ecx), "=d"(edx) : "a"($leaf), "c"(0u));
    if (($register & $mask) != $mask) return 0;""")

_AARCH64_CHECK: Final = """\
#ifdef __aarch64__
    return 1;
#else
    return 0;
#endif"""

_CPUID_BITS: Final = {
    (1, "ecx"): {"fma": 12, "sse4.2": 20, "movbe": 22, "popcnt": 23, "osxsave": 27, "avx": 28, "f16c": 29},
    (7, "ebx"): {
        "bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31
    },
    (0x80000001, "ecx"): {"lzcnt": 5},
}  # fmt: skip
_AVX_REGISTERS: Final = 0x06
_AVX512_REGISTERS: Final = 0xE6

_CANNOT_COMPILE: Final = (209, 218)  # CUDA_ERROR_NO_BINARY_FOR_GPU, CUDA_ERROR_INVALID_PTX

# ISO C promises no string of more than 4095 bytes, and pedantic compilers say so.
_LONGEST_MESSAGE: Final = 1000


def definitions(manifest: Manifest, linkage: str) -> str:
    failure = '"a call to the CUDA driver failed; the status is minus its CUresult"'
    return _DEFINITIONS.substitute(
        linkage=linkage,
        symbol=manifest.symbol,
        check=_processor_check(manifest),
        cases="\n".join(f"    case {status}: return {_as_string(text)};" for status, text in statuses(manifest)),
        otherwise=f'status < 0 ? {failure} : "unknown status"' if manifest.is_gpu else '"unknown status"',
    )


def statuses(manifest: Manifest) -> Iterator[tuple[int, str]]:
    if manifest.architecture_specific:
        cause = f"the driver cannot compile this kernel, which runs on {manifest.isa} and no other GPU; tune it again"
        yield from [(-result, cause) for result in _CANNOT_COMPILE]
    yield 0, "success"
    for status, fault in enumerate(manifest.faults, 1):
        yield status, f"{fault.message} (operator.op, line {fault.line}, column {fault.column})"


def _processor_check(manifest: Manifest) -> str:
    isa = INSTRUCTION_SETS.get(manifest.launcher or manifest.isa)
    features = {*manifest.features, *(isa.features if isa else ())}
    if isa == AARCH64 and features == set(AARCH64.features):
        return _AARCH64_CHECK
    if isa is None or features.difference(*_CPUID_BITS.values()):
        return "    return 0; /* It needs features that this release of Loopwright cannot test for. */"
    features.add("osxsave")  # Without it, asking about the registers is an illegal instruction.
    masks = {place: sum(1 << bits[name] for name in bits.keys() & features) for place, bits in _CPUID_BITS.items()}
    return _X86_CHECK.substitute(
        leaves="\n".join(
            _X86_LEAF.substitute(leaf=f"{leaf:#x}u", register=register, mask=f"{mask:#x}u")
            for (leaf, register), mask in masks.items()
        ),
        registers=f"{_AVX512_REGISTERS if 'avx512f' in features else _AVX_REGISTERS:#x}u",
    )


def _as_string(text: str) -> str:
    """A literal of the text's UTF-8, in which nothing can end the string or form a trigraph."""
    data = text[:_LONGEST_MESSAGE].encode(errors="replace")
    characters = (chr(byte) if 32 <= byte < 127 and byte not in b'"?\\' else f"\\{byte:03o}" for byte in data)
    return f'"{"".join(characters)}"'
