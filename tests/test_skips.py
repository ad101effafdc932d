import subprocess
import sys
from pathlib import Path

TESTS = """
import pytest

def test_program(): pytest.skip("needs jq")
@pytest.mark.skipif(True, reason="needs two cores")
def test_marked(): pass
def test_gpu(): pytest.skip("needs a real GPU")
@pytest.mark.xfail
def test_known(): assert False
"""


def test_in_ci_only_gpu_and_model_sized_tests_may_skip(tmp_path, monkeypatch):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_all.py").write_text("import pytest; pytest.importorskip('absent')")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    command = [sys.executable, "-m", "pytest", "-p", "tests.skips", "--no-skips", "--continue-on-collection-errors"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 1 skipped, 1 xfailed, 2 errors" in output
