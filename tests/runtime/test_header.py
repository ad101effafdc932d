import shutil
import subprocess
from dataclasses import replace

import pytest

from loopwright_runtime.header import c_header
from loopwright_runtime.manifest import Fault
from tests.runtime.handwritten import scale_artifact

AWKWARD = "a */ #error escaped /* **// ??/\n#error escaped \\\n\u202e größe $symbol *\\\n/"


def test_the_header_documents_slots_and_statuses():
    lines = [" ".join(line.split()) for line in scale_artifact().header.splitlines()]
    assert "* arguments[1].size N" in lines
    assert "* arguments[2].f32 alpha (usually 1.0)" in lines
    assert "* arguments[4].input W: f32[N], constant" in lines
    assert "* arguments[6].result Y: f32[M, N]" in lines
    assert "* 2 X[Ids[i], j] is out of bounds (operator.op, line 3, column 23)" in lines


@pytest.mark.parametrize(("compiler", "standard"), [("cc", "c99"), ("c++", "c++11")])
def test_two_headers_compile_together_whatever_their_text(compiler, standard, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    plain = scale_artifact().manifest
    awkward = replace(plain, symbol="lw_other", name=AWKWARD, faults=(Fault("sizes", AWKWARD, 1, 1),))
    (tmp_path / "one.h").write_text(c_header(plain), encoding="ascii")
    (tmp_path / "two.h").write_text(c_header(awkward), encoding="ascii")
    (tmp_path / "main.c").write_text(
        '#include "one.h"\n#include "two.h"\n#include "one.h"\n'
        "typedef char slots_are_8_bytes[sizeof(lw_value) == 8 && lw_other_SLOTS == 7 ? 1 : -1];\n"
        "int both(const lw_value *slots) { return lw_scale_run(slots, 0, 0, 0) + lw_other_run(slots, 0, 0, 0); }\n"
    )
    flags = [f"-std={standard}", "-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only"]
    compiled = subprocess.run([compiler, *flags, "main.c"], cwd=tmp_path, capture_output=True, text=True)
    assert (compiled.returncode, compiled.stderr) == (0, "")


def test_the_header_states_ranges_and_fixed_numerics():
    header = c_header(replace(scale_artifact().manifest, size_ranges={"M": (1, 512)}, numerics="fixed"))
    assert "Range:     M from 1 to 512" in header
    assert "Numerics:  fixed" in header
    assert "Numerics" not in scale_artifact().header


@pytest.mark.skipif(not shutil.which("cc"), reason="needs cc")
def test_a_status_is_explained_in_its_very_words(tmp_path):
    text = f'{AWKWARD} "%s" \x011'
    (tmp_path / "main.c").write_text(
        c_header(replace(scale_artifact().manifest, faults=(Fault("sizes", text, 1, 2),)))
        + "#include <stdio.h>\nint main(void) { for (int n = 0; n < 3; n++) puts(lw_scale_explain(n)); }\n"
    )
    subprocess.run(["cc", "-std=c99", "-Wall", "-Werror", "main.c"], cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "a.out"], capture_output=True, check=True).stdout.decode()
    assert printed == f"success\n{text} (operator.op, line 1, column 2)\nunknown status\n"
