import re
from pathlib import Path

import numpy as np
import pytest

from loopwright_compiler.language import parse_operator
from loopwright_compiler.reference import evaluate
from loopwright_runtime.manifest import SizeSource
from tests.compiler.language.support import EVERY_FORM, show, typed


def test_signature():
    operator = parse_operator(EVERY_FORM)
    assert operator.name == "forms"
    assert operator.docstring == "Uses each statement and most expressions."
    assert operator.parameters == ("A", "Ids", "G", "S", "eps")
    assert [(scalar.name, scalar.default) for scalar in operator.scalars] == [("eps", 1e-5)]
    assert [(size.size.name, size.sources, size.default) for size in operator.sizes] == [
        ("M", (SizeSource("A", 0, 0), SizeSource("Ids", 0, 0)), None),
        ("K", (SizeSource("A", 1, 1),), None),
        ("G", (), None),
        ("S", (), 2),
    ]
    assert [stage.names for stage in operator.stages] == [("E",), ("P",), ("Top", "At"), ("Y",), ("Total",)]
    assert [(result.name, [*map(show, result.shape)]) for result in operator.results] == [
        ("Y", ["floordiv(add(M, 1), 2)"]),
        ("At", ["M"]),
        ("Total", []),
    ]
    assert operator.returns_tuple
    assert [assertion.text for assertion in operator.assertions] == ["M % G == 0 and S > 0"]


@pytest.mark.parametrize(
    ("dimension", "offset"),
    [("N", 0), ("2 + N", 2), ("N - 1", -1), ("N + 2 * 3 - 1", 5), ("2 * N", None), ("9 - N", None)],
)
def test_a_size_is_shown_alone_or_plus_a_constant(dimension, offset):
    (size,) = parse_operator(f"def f(A: f32[{dimension}]) -> f32[()]:\n Y = A[0]\n return Y").sizes
    assert size.sources == (() if offset is None else (SizeSource("A", 0, offset),))


def test_a_name_only_in_a_result_is_a_size_that_the_caller_gives():
    operator = parse_operator("def ramp() -> f32[N]:\n Y[i] = i / N\n return Y")
    assert [(size.size.name, size.sources) for size in operator.sizes] == [("N", ())]
    assert evaluate(operator, {"N": 4}, {})[0].tolist() == [0, 0.25, 0.5, 0.75]


def test_named_sizes_and_stages_of_rank_0():
    operator = parse_operator(
        """
        def f(A: f32[()], B: f32[H, W]) -> (f32[h, w], i32[()]):
            h, w = H // 2, W // 2
            area = h * w
            scale = 1 / area
            Twice[()] = A + A[()]
            Y[y, x] = Twice * scale[()]
            return Y, area
        """
    )
    assert [stage.names for stage in operator.stages] == [("scale",), ("Twice",), ("Y",), ("area",)]
    y, area = evaluate(operator, {"H": 4, "W": 5}, {"A": np.array(3, np.float32), "B": np.zeros((4, 5), np.float32)})
    assert y.tolist() == [[1.5, 1.5], [1.5, 1.5]]
    assert area == 4


def test_the_values_of_a_tuple_reduction_share_it():
    top, at = parse_operator(EVERY_FORM).stages[2].values
    assert top.reduction is at.reduction
    assert [(value.item, value.dtype.name) for value in (top, at)] == [(0, "f32"), (1, "i64")]
    assert [*map(show, top.reduction.reducer.identity)] == ["-inf:f32", "-1:i64"]


def test_loops():
    first, second = typed("sum(1 for j in range(N) if j != i if j > 1 for k in range(j, U8[j], 1 + 1))").reduction.loops
    assert [*map(show, (first.start, first.stop, first.condition))] == ["0", "N", "(gt(j, 1) if ne(j, i) else False)"]
    assert second.start is first.variable
    assert (show(second.stop), second.step, second.condition) == ("index(U8[j])", 2, None)


def test_functions_and_values_have_separate_names():
    source = "def f(A: f32[N], pad: size = 1) -> f32[N]:\n E = pad(A, 0)\n max[i] = max(E[i - pad], 0)\n return max"
    assert evaluate(parse_operator(source), {"N": 3, "pad": 1}, {"A": np.float32([-1, 2, 3])})[0].tolist() == [0, 0, 2]


@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (3, 5)])
@pytest.mark.parametrize(
    ("call", "options"),
    [("mirror(A)", {"mode": "reflect"}), ("repeat_edge(A)", {"mode": "edge"}), ("pad(A, -3)", {"constant_values": -3})],
)
def test_boundaries_match_numpy(call, options, shape):
    source = f"def f(A: f16[H, W]) -> f16[H + 22, W + 22]:\n E = {call}\n Y[y, x] = E[y - 11, x - 11]\n return Y"
    values = np.arange(np.prod(shape), dtype=np.float16).reshape(shape)
    (result,) = evaluate(parse_operator(source), dict(zip("HW", shape, strict=True)), {"A": values})
    np.testing.assert_array_equal(result, np.pad(values, 11, **options))


def test_a_read_knows_its_text_and_place():
    read = typed("F32[i +  # why\n  1]")
    assert (read.text, read.position.line, read.position.column) == ("F32[i + 1]", 2, 12)


def test_the_operators_in_the_manual_are_valid():
    manual = (Path(__file__).parents[3] / "docs" / "language.md").read_text()
    sources = re.findall(r"```python\n(def .*?)```", manual, re.DOTALL)
    assert len(sources) >= 4
    for source in sources:
        assert parse_operator(source).warnings == ()
