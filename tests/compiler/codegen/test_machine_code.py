"""What the code for each instruction set is made of. None of it is run."""

import os
import re
import struct
import subprocess
import sys

import pytest

from loopwright_compiler import compile_kernel, lower_to_assembly
from loopwright_runtime.target import AARCH64, X86_64_V3, X86_64_V4, Target
from loopwright_tuner import default_schedule
from tests.compiler.support import CPU_EXAMPLES, EXAMPLES, example, problem_of, suite_problem

VECTORS = {X86_64_V3: r"%ymm\d", X86_64_V4: r"%zmm\d", AARCH64: r"\bv\d+\.(4s|16b)"}
FMA = {X86_64_V3: r"vfmadd\d+ps\s.*%ymm", X86_64_V4: r"vfmadd\d+ps\s.*%zmm", AARCH64: r"fmla\s+v\d+\.4s"}
MULTIPLYING = {"matmul", "dense_gelu", "conv_relu", "depthwise", "attention"}


def symbols(elf):
    """The names in a 64-bit ELF object's symbol table, each with whether the object defines it."""
    (table,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = [struct.unpack_from("<4xI16xQQI", elf, table + 64 * number) for number in range(count)]
    [(_, start, size, link)] = [section for section in sections if section[0] == 2]
    entries = struct.iter_unpack("<I2xH16x", elf[start + 24 : start + size])
    return {elf[sections[link][1] + name :].partition(b"\0")[0].decode(): section != 0 for name, section in entries}


def needs_nothing(artifact):
    names = symbols(artifact.object_code)
    assert names[f"{artifact.manifest.symbol}_run"]
    return [name for name, is_defined in names.items() if not is_defined] == []


@pytest.mark.parametrize("isa", [X86_64_V4, AARCH64], ids=lambda isa: isa.name)
@pytest.mark.parametrize("name", CPU_EXAMPLES)
def test_default_schedules_use_the_whole_vector_and_no_library(name, isa):
    problem, target = suite_problem(name), Target(isa, threads=4)
    schedule = default_schedule(problem, target)
    assert needs_nothing(compile_kernel(problem, schedule, target))
    assembly = lower_to_assembly(problem, schedule, target)
    # A window of the pool is five elements wide, so lanes along it need only half a zmm register.
    vectors = r"%[yz]mm\d" if (name, isa) == ("adaptive_pool", X86_64_V4) else VECTORS[isa]
    assert re.search(FMA[isa] if name in MULTIPLYING else vectors, assembly)


@pytest.mark.parametrize("isa", VECTORS, ids=lambda isa: isa.name)
def test_functions_conversions_fills_and_copies_need_no_library(isa):
    source = """def mixed(X: f64[N], H: f16[N], G: bf16[N], K: i64[N]) -> (f16[N], bf16[N], f64[N], u8[N], i64[N]):
        A[i], B[i], C[i] = sin(X[i]) + H[i] % G[i], X[i] ** H[i] + K[i], round(X[i]) // erf(X[i])
        Zeros[i] = 0
        Copy[i] = K[i]
        return A, B, C, Zeros, Copy
    """
    assert needs_nothing(compile_kernel(problem_of(source), "", Target(isa, threads=1)))


@pytest.mark.parametrize(("isa", "accumulators"), [(X86_64_V3, 12), (X86_64_V4, 6), (AARCH64, 24)])
def test_the_inner_loop_of_matmul_keeps_its_accumulators_in_registers(isa, accumulators):
    assembly = lower_to_assembly(suite_problem("matmul"), example("matmul.cpu.schedule"), Target(isa, threads=2))
    loops = [match[2] for match in re.finditer(r"(?ms)^(\.LBB\w+):((?:(?!^\.LBB).)*?)\s\1$", assembly)]
    whole_tiles = [body for body in loops if len(re.findall(FMA[isa], body)) == accumulators]
    assert whole_tiles
    for body in whole_tiles:
        assert not re.search(r"%rsp|\bsp\b|\bst[rp]\b|vmov\w+\s+%[yz]mm\d+, \S*\(", body), body


HASH_EVERY_KERNEL = """
from loopwright_compiler import compile_kernel
from loopwright_tuner import default_schedule
from tests.compiler.support import AVX2, example, problem_of, suite_problem

for problem in map(suite_problem, ["depthwise", "layernorm"]):
    print(compile_kernel(problem, default_schedule(problem, AVX2), AVX2).sha256)
print(compile_kernel(problem_of(example("resample.op")), example("resample.cpu.schedule"), AVX2).sha256)
"""


def test_every_process_makes_the_same_artifacts(capsys):
    def in_new_process(seed):
        command, environment = [sys.executable, "-c", HASH_EVERY_KERNEL], os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output(command, cwd=EXAMPLES.parent, env=environment, text=True)

    exec(HASH_EVERY_KERNEL, {})
    assert in_new_process("1") == in_new_process("2") == capsys.readouterr().out != ""
