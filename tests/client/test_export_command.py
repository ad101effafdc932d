"""C and C++ programs, compiled against what `loopwright export` writes, and run."""

import ctypes
import json
import os
import platform
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

import loopwright as lw
from loopwright._cli import app
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.host import runnable_instruction_sets
from loopwright_runtime.target import INSTRUCTION_SETS
from tests.client.support import MATMUL, code_blocks
from tests.runtime.handwritten import scale_artifact

pytestmark = pytest.mark.skipif(not (shutil.which("cc") and shutil.which("c++")), reason="needs cc and c++")

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
PROGRAM, OPENMP_POOL = code_blocks("docs/artifacts.md", "c")


def export(*arguments, **environment):
    return CliRunner().invoke(app, ["export", *arguments], env=environment, catch_exceptions=False)


def output_of(*command):
    finished = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (finished.returncode, finished.stderr) == (0, "")
    return finished.stdout


def save_matmul(path, schedule=None, rows=(1, 64), **options):
    lw.build(MATMUL, schedule, sizes={"M": rows, "K": 3, "N": 2}, constant=["B"], **options).save(path)


def test_the_manuals_commands_and_program_work(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    Path("main.c").write_text(PROGRAM)
    subprocess.run(["sh", "-ec", "".join(code_blocks("docs/artifacts.md", "sh"))], check=True)
    assert output_of("./main") == "4 5 10 11\n"

    Path("main.c").write_text(PROGRAM.replace(", NULL)", ", &pool)").replace("int main", f"{OPENMP_POOL}\nint main"))
    save_matmul("upgrade.lwk", "C.parallel(i)", threads=3)
    assert export("upgrade.lwk").exit_code == 0
    output_of("cc", "-std=c11", *STRICT, "-fopenmp", "main.c", "matmul.o", "-o", "main")
    assert output_of("./main") == "4 5 10 11\n"


def test_an_unpacked_artifact_links_as_it_is():
    save_matmul("k.lwk")
    zipfile.ZipFile("k.lwk").extractall()
    symbol = Artifact.load("k.lwk").manifest.symbol
    Path("main.c").write_text(PROGRAM.replace("matmul.h", "kernel.h").replace("matmul_", f"{symbol}_"))
    output_of("cc", *STRICT, "main.c", "kernel.o", "-o", "main")
    assert output_of("./main") == "4 5 10 11\n"


def test_a_shared_library_is_replaced_under_a_built_program():
    Path("main.c").write_text(PROGRAM)
    save_matmul("narrow.lwk", rows=(3, 9))
    document = json.loads(export("narrow.lwk", "--shared", "--out", "a b/lib", "--json").stdout)
    assert document["library"] == str(Path("a b/lib/libmatmul.so").absolute())
    assert document["artifact"] in Path(document["header"]).read_text()
    output_of("cc", *STRICT, "-Ia b/lib", "main.c", "-La b/lib", "-lmatmul", "-Wl,-rpath,a b/lib", "-o", "main")
    refused = subprocess.run(["./main"], capture_output=True, text=True)
    assert (refused.returncode, "serves M from 3 to 9" in refused.stderr) == (1, True)

    save_matmul("wide.lwk", "")
    export("wide.lwk", "--shared", "--out", "a b/lib")
    assert output_of("./main") == "4 5 10 11\n"


BOTH = r"""
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>
#include "plain.h"
#include "threaded.h"

struct Pool : lw_pool {
    std::atomic<int> tasks{0};
    Pool() {
        run = [](lw_pool *pool, void (*task)(void *, int32_t), void *closure, int32_t slots) {
            std::vector<std::thread> threads;
            for (int32_t slot = slots; slot--; ++static_cast<Pool *>(pool)->tasks)
                threads.emplace_back(task, closure, slot);
            for (auto &thread : threads) thread.join();
        };
    }
};

#define MULTIPLY(name, c) { \
    lw_value arguments[name##_SLOTS]; \
    arguments[name##_ARG_M].size = 40; \
    arguments[name##_ARG_A].input = a; \
    arguments[name##_ARG_B].input = b; \
    arguments[name##_RESULT_0].result = c; \
    void *prepared = aligned_alloc(64, name##_prepared_bytes(arguments)); \
    void *workspace = aligned_alloc(64, name##_workspace_bytes(arguments)); \
    if (name##_prepare(arguments, prepared, workspace, &pool)) return 1; \
    if (name##_run(arguments, prepared, workspace, &pool)) return 1; \
    std::printf("%d ", pool.tasks.load()); \
}

int main() {
    Pool pool;
    float a[40][3], b[3][2] = {{1, 0}, {0, 1}, {1, 1}}, c[40][2], d[40][2];
    for (int i = 0; i < 120; i++) a[i / 3][i % 3] = i;
    MULTIPLY(plain, c)
    MULTIPLY(threaded, d)
    for (int i = 0; i < 40; i++) std::printf("%g %g %g %g ", c[i][0], c[i][1], d[i][0], d[i][1]);
}
"""


def test_two_artifacts_of_one_operator_share_a_program_and_its_threads():
    save_matmul("plain.lwk", "")
    save_matmul("threaded.lwk", "C.parallel(i)", threads=3)
    for name in ("plain", "threaded"):
        assert export(f"{name}.lwk", "--name", name).stdout.startswith(f"Wrote {name}.h and {name}.o")
    Path("main.cpp").write_text(BOTH)
    output_of("c++", "-std=c++11", *STRICT, "-pthread", "main.cpp", "plain.o", "threaded.o", "-o", "main")
    products = [6 * i + 2 + j for i in range(40) for j in (0, 1, 0, 1)]
    assert list(map(int, output_of("./main").split())) == [0, 3, *products]


@pytest.mark.parametrize(("isa", "features"), [*((name, ()) for name in INSTRUCTION_SETS), (None, ("warp9",))])
def test_the_processor_check_agrees_with_the_loader(isa, features):
    artifact = scale_artifact()
    manifest = replace(artifact.manifest, isa=isa or artifact.manifest.isa, features=features)
    replace(artifact, manifest=manifest).save("k.lwk")
    export("k.lwk", "--shared")
    is_runnable = isa in [each.name for each in runnable_instruction_sets()]
    assert ctypes.CDLL(str(Path("libscale.so").absolute())).scale_is_supported() == is_runnable


def test_a_kernel_for_another_machine_is_exported_but_needs_its_own_linker():
    save_matmul("k.lwk", "", target="cpu:aarch64" if platform.machine() == "x86_64" else "cpu:x86-64-v3")
    assert export("k.lwk").exit_code == 0
    assert " T matmul_run\n" in output_of("nm", "matmul.o")
    refused = export("k.lwk", "--shared", "--out", "lib")
    assert (refused.exit_code, "set CC to a compiler for cpu:" in refused.stderr) == (1, True)
    assert not Path("lib").exists()


@pytest.mark.parametrize(
    ("arguments", "environment", "code", "message"),
    [
        (["none.lwk"], {}, 2, "cannot read none.lwk: No such file"),
        (["mine.h"], {}, 1, "not a Loopwright artifact"),
        (["hollow.lwk"], {}, 1, "kernel.o is no ELF object"),
        (["k.lwk", "--name", "../up"], {}, 2, "'../up' cannot name a kernel in C"),
        (["k.lwk", "--name", "größe"], {}, 2, "cannot name a kernel in C; give --name"),
        (["k.lwk", "--name", ""], {}, 2, "cannot name a kernel in C"),
        (["k.lwk", "--name", "mine"], {}, 2, "mine.h exists, and is not a kernel's header"),
        (["k.lwk", "--out", "mine.h"], {}, 2, "it is a file, and --out names a folder"),
        (["k.lwk", "--shared"], {"CC": "no-such-compiler -O2"}, 1, "cannot run no-such-compiler"),
        (["k.lwk", "--shared"], {"CC": "cc '"}, 2, "CC is not a command"),
    ],
)
def test_a_bad_request_says_why_and_writes_nothing(arguments, environment, code, message):
    scale_artifact().save("k.lwk")
    replace(scale_artifact(), object_code=scale_artifact().object_code[:200]).save("hollow.lwk")
    Path("mine.h").write_text("int mine;\n")
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    refused = export(*arguments, **environment)
    assert (refused.exit_code, message in refused.stderr) == (code, True), refused.stderr
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before
