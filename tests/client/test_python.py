import os
import zipfile
from importlib.metadata import version

import numpy as np
import pytest

import loopwright as lw
from tests.client.support import MATMUL, ROOT, assert_multiplies, code_blocks, matrices, run_script

SIZES = {"M": 5, "K": 7, "N": 3}
SHIFT = "def shift(X: f32[N]) -> f32[N]:\n    Y[i] = X[i + 1]\n    return Y\n"
IMPORTED = "import sys; print(*sorted({name.partition('.')[0] for name in sys.modules}))"


def test_every_public_name_exists():
    assert all(hasattr(lw, name) for name in lw.__all__)
    assert dir(lw) == sorted(lw.__all__)
    assert not hasattr(lw, "nothing")
    assert lw.__version__ == version("loopwright")


@pytest.mark.parametrize("schedule", [None, ""])
@pytest.mark.parametrize("sizes", [None, {"K": 7}, SIZES])
def test_build(schedule, sizes):
    assert_multiplies(lw.build(MATMUL, schedule, sizes), 5, 7, 3)


def test_a_kernel_says_what_it_was_built_from():
    schedule = "io, ii = C.split(i, 2)\nC.parallel(io)\n"
    kernel = lw.build(MATMUL, schedule, {"K": 7}, constant="B", threads=3)
    assert isinstance(kernel, lw.Kernel)
    assert (kernel.name, kernel.source, kernel.schedule) == ("matmul", MATMUL, schedule)
    assert (kernel.sizes, kernel.threads) == ({"K": 7}, 3)
    assert "parallel" in lw.lower(MATMUL, schedule, threads=3)
    assert "parallel" not in lw.lower(MATMUL, "")


def test_several_results_and_results_of_rank_zero():
    kernel = lw.build(
        "def spread(X: f32[N]) -> (f32[()], f32[()]):\n"
        "    low = min(X[i] for i in range(N))\n"
        "    high = max(X[i] for i in range(N))\n"
        "    return low, high\n"
    )
    x = np.float32([3, -1, 4])
    low, high = kernel(x)
    assert (low.shape, low, high) == ((), -1, 4)
    assert kernel(x[:0]) == (np.inf, -np.inf)
    assert kernel(x + 1, out=(low, high)) == (low, high) == (0, 5)
    with pytest.raises(ValueError, match="overlaps"):
        kernel(x, out=(low, low))
    with pytest.raises(TypeError, match="a tuple of 2 arrays"):
        kernel(x, out=low)


def test_a_kernel_for_another_machine_is_saved_but_not_loaded():
    other = "cpu:x86-64-v3" if os.uname().machine == "aarch64" else "cpu:aarch64"
    lw.build(MATMUL, sizes=SIZES, target=other).save("other.lwk")
    with pytest.raises(lw.ArtifactError, match=f"built for {other}"):
        lw.load("other.lwk")
    with pytest.raises(lw.TargetError):
        lw.tune(MATMUL, SIZES, target=other, budget=1)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (
            lambda: lw.build("def f(X: f32[N]) -> f32[N]:\n    Y[i] = Q[i]\n    return Y"),
            lw.OperatorError,
            "line 2, column 12",
        ),
        (lambda: lw.build(MATMUL, "C.unroll(q)"), lw.ScheduleError, "line 1, column"),
        (lambda: lw.build(SHIFT, sizes={"N": 4}), lw.OperatorError, "line 2, column 12"),
        (lambda: lw.build(SHIFT)(np.ones(4, "f4")), lw.OperatorError, "line 2, column 12"),
        (lambda: lw.build(MATMUL, sizes=[1, 2]), TypeError, "sizes must map"),
        (lambda: lw.build(MATMUL, constant=[np.ones(3)]), TypeError, "constant must list the names"),
        (lambda: lw.build(MATMUL, constant=5), TypeError, "constant must list the names"),
        (lambda: lw.tune(MATMUL, SIZES, ranges=["A"]), TypeError, "ranges must map"),
        (lambda: lw.tune(MATMUL, SIZES, inputs=np.ones(3)), TypeError, "inputs must be the path"),
        (lambda: lw.build(MATMUL, target="cuda:sm_70"), lw.TargetError, "unknown target"),
        (lambda: lw.build(MATMUL, "")(np.ones((2, 2)), np.ones((2, 2))), TypeError, "A must be float32, not float64"),
        (lambda: lw.build(MATMUL, "", SIZES)(*matrices(5, 6, 3)), ValueError, r"takes A: f32\[5, 7\]"),
        (lambda: lw.tune(MATMUL, {"M": 1, "N": 1}), lw.OperatorError, r"\bK\b"),
        (lambda: lw.tune(MATMUL, SIZES, budget=0), ValueError, "more than 0"),
        (lambda: lw.tune(MATMUL, SIZES, budget=None), TypeError, "number of seconds"),
        (lambda: lw.load(b"text"), lw.ArtifactError, "not a Loopwright artifact"),
    ],
)
def test_a_mistake_gets_one_clear_error(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_an_unusable_database_is_a_service_error(monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_DATABASE_URL", "nonsense")
    with pytest.raises(lw.ServiceError, match="database URL"):
        lw.tune(MATMUL, SIZES, budget=1)


def test_an_artifact_runs_in_a_process_with_no_service_database_or_compiler(home):
    lw.build(MATMUL, sizes={"K": 7}).save("matmul.lwk")
    a, b = matrices(50, 7, 30)
    np.savez("inputs", A=a, B=b)
    script = "import numpy as np, loopwright as lw\nnp.save('c', lw.load('matmul.lwk')(**np.load('inputs.npz')))\n"
    imported = run_script(script + IMPORTED, env=os.environ | {"PATH": ""}).split()
    np.testing.assert_array_equal(np.load("c.npy"), a @ b)
    assert [name for name in imported if name.startswith("loopwright")] == ["loopwright", "loopwright_runtime"]
    assert not home.exists()


def test_building_imports_no_server_database_or_search():
    imported = run_script(f"import loopwright as lw\nlw.build({MATMUL!r})\nlw.tune\n{IMPORTED}").split()
    assert "loopwright_compiler" in imported
    assert not {"fastapi", "sqlalchemy", "optuna", "typer"} & set(imported)


def test_the_manual_runs_as_an_unguarded_script():
    assert run_script("print('started')\n" + "".join(code_blocks("docs/python.md", "python"))).count("started") == 1


def test_tune_returns_a_kernel_and_a_schedule_that_rebuilds_it():
    result = lw.tune(MATMUL, {"M": 33, "K": 17, "N": 9}, budget="1s", ranges={"A": (0, 1)})
    assert isinstance(result, lw.TuneResult)
    assert result.seconds > 0
    assert result.trials == sum(result.outcomes.values()) > 0
    assert_multiplies(result.kernel, 33, 17, 9)
    assert_multiplies(lw.build(MATMUL, result.schedule, result.kernel.sizes), 33, 17, 9)


@pytest.mark.parametrize("from_file", [False, True])
def test_names_are_read_as_pythons_syntax_reads_them(from_file):
    micro, size = "\N{MICRO SIGN}", "e\N{COMBINING ACUTE ACCENT}"
    source = f"def f({micro}: f32[{size}]) -> f32[{size}]:\n    Y[i] = 2 * {micro}[i]\n    return Y"
    values = {micro: np.float32([1, 2, 3])}
    np.savez("samples", **values)
    inputs = "samples.npz" if from_file else values
    kernel = lw.tune(source, {size: 3}, budget=0.01, constant=[micro], ranges={micro: (1, 3)}, inputs=inputs).kernel
    assert kernel(**values).tolist() == kernel.bind(**values)().tolist() == [2, 4, 6]
    with pytest.raises(TypeError, match="twice"):
        kernel(**values, μ=values[micro])


def test_the_wheel_holds_every_package_and_its_data(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        packed = set(archive.namelist())
    packages = [marker.parent for marker in ROOT.glob("*/loopwright*/py.typed")]
    files = [(package, path) for package in packages for path in package.rglob("*") if path.is_file()]
    sources = {str(path.relative_to(package.parent)) for package, path in files if "__pycache__" not in path.parts}
    assert len(packages) == 8
    assert "loopwright_runtime/pool.ll" in sources
    assert any(name.startswith("loopwright_migrations/versions/") for name in sources)
    assert sources <= packed
