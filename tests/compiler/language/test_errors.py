import random
import re

import pytest

from loopwright_compiler.language import MAX_DEPTH, canonical_source, parse_operator, tree
from loopwright_compiler.language.walk import post_order
from loopwright_runtime.errors import OperatorError
from tests.compiler.language.support import EVERY_FORM, EXAMPLES, around, refusal


def assert_refused_at_mark(marked, words):
    """`¦` stands just before the place that the error must name."""
    before = marked[: marked.index("¦")].split("\n")
    error = refusal(marked.replace("¦", ""))
    assert words in error.cause
    assert (error.line, error.column) == (len(before), len(before[-1]) + 1)


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("¦epsilon", "did you mean `eps`?"),
        ("¦sqr(2)", "did you mean `sqrt`?"),
        ("¦where(i, 1, 2)", "a if condition else b"),
        ("¦np.exp(1)", "no attributes"),
        ("¦F32(i)", "read it as `F32[...]`"),
        ("1 + ¦Y[i - 1]", "its own definition"),
        ("¦F32[i, i]", "1 dimension but is read with 2 indices"),
        ("¦F32", "read with 0 indices"),
        ("¦F32[i][i]", "A[i, j]"),
        ("F32[¦i / 2]", "divide with `//`"),
        ("F32[¦i > 2]", "is a bool"),
        ("F32[¦1:]", "no slices"),
        ("¦eps[i]", "takes no index"),
        ("¦F32[i] & 1", "needs integers"),
        ("¦BOOL[i] - BOOL[i]", "not defined on bools"),
        ("¦I32[i] ** -1", "negative power"),
        ("¦9**9**9", "64 bits"),
        ("¦1 << 63", "64 bits"),
        ("¦N << 99999999999", "64 bits"),
        ("¦9223372036854775808", "64 bits"),
        ("¦'text'", "a literal must be"),
        ("¦i in (1, 2)", "compare with"),
        ("¦(1, 2) if i else 3", "number of values"),
        ("¦max(F32[i])", "several values or a generator"),
        ("¦clamp(1, 2)", "3 arguments"),
        ("¦exp(1, 2)", "1 argument"),
        ("¦sum(F32)", "one generator"),
        ("¦pad(F32, 0)[i]", "a stage of its own"),
        ("sum(k for k in ¦F32)", "range(stop)"),
        ("sum(k for k in range(N, 0, ¦-1))", "positive constant"),
        ("sum(k for k in range(0, 9, ¦N))", "positive constant"),
        ("sum(1 for ¦i in range(N))", "already a variable"),
        ("sum(sum(1 for ¦k in range(N)) for k in range(N))", "already a variable"),
        ("sum(1 for ¦N in range(N))", "already a size"),
        ("sum(k for k in range(¦k))", "not defined"),
        ("sum(1 for k in range(N)) + ¦k", "not defined"),
        ("argmax(j for j in range(N) for ¦k in range(N))", "one `for`"),
        ("¦reduce(max, 0, (k for k in range(N)))", "takes a lambda"),
        ("reduce(¦lambda a: a, 0, (k for k in range(N)))", "two parameters"),
        ("reduce(lambda a, b: a + b, 0, (k for k in range(N)), ¦start=1)", "`init`"),
    ],
)
def test_expression(expression, words):
    assert_refused_at_mark(around(expression), words)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("Y[i] = ¦T[i]; T[i] = 1; return Y", "not defined until line 2"),
        ("Y[i] = 1; ¦Y[i] = 2; return Y", "defined once"),
        ("¦A[i] = 1; return A", "already an input"),
        ("¦pi = 3; return pi", "already a constant"),
        ("Y[i, ¦i] = 1; return Y", "already a variable"),
        ("Y[¦i + 1] = 1; return Y", "must be a new name"),
        ("¦i[i] = 1; return i", "both the stage and its index"),
        ("Y[i], ¦Z[j] = 1, 2; return Y", "share their indices"),
        ("¦Y[i], Z[i] = 1; return Y", "2 names on the left but 1 value"),
        ("¦Y[i] += 1; return Y", "in place"),
        ("¦Y[i] = 1", "add `return Y`"),
        ("Y[i] = 1; ¦return Y; Z[i] = 1", "last statement"),
        ("return ¦A", "write `Y[i0] = A[i0]`"),
        ("return ¦A[0]", "names of stages"),
        ("Y[i] = 1; ¦return Y, Y", "returns 2 values but `->` declares 1"),
        ("Y[i, j] = 1; return ¦Y", "2 indices but its result has 1 dimension"),
        ("Y[i] = A[i] / 2; return ¦Y", "write `i32(...)`"),
        ("assert ¦A[0] > 0; return A", "only sizes"),
        ("T[i] = 1; E = mirror(¦T); return E", "extends an input"),
        ("E = ¦pad(A); return E", "pad(A, 0)"),
        ("E = pad(A, ¦A[0]); return E", "only literals"),
        ("E = pad(A, ¦256); return E", "cannot hold 256"),
    ],
)
def test_statement(body, words):
    assert_refused_at_mark(f"def f(A: u8[N]) -> i32[N]:\n    {body}\n", words)


@pytest.mark.parametrize(
    ("head", "words"),
    [
        ("def f(¦A) -> f32[N]:", "needs a type"),
        ("def f(A: ¦float32[N]) -> f32[N]:", "did you mean `f32`?"),
        ("def f(A: f32[N], ¦A: f32) -> f32[N]:", "already an input"),
        ("def f(¦out: f32[N]) -> f32[N]:", "`out=`"),
        ("def f(*¦A: f32[N]) -> f32[N]:", "list each one"),
        ("def f(A: f32[¦-1]) -> f32[N]:", "cannot be -1"),
        ("def f(A: f32[¦N / 2]) -> f32[N]:", "divide with `//`"),
        ("def f(n: i32) -> f32[¦n]:", "`K: size`"),
        ("def f(S: size = ¦-1) -> f32[N]:", "from 0 up"),
        ("def f(s: u8 = ¦256) -> f32[N]:", "cannot hold 256"),
        ("def f(S: size, s: f32 = ¦S) -> f32[N]:", "must be a literal"),
        ("¦def f(A: f32[N]):", "does not declare its results"),
        ("def f() -> ¦f32:", "f32[()]"),
        ("¦import math\ndef f() -> f32[N]:", "no import"),
        ("def g(): pass\n¦def f() -> f32[N]:", "one `def`"),
        ("@¦jit\ndef f() -> f32[N]:", "decorators"),
    ],
)
def test_signature(head, words):
    assert_refused_at_mark(f"{head}\n    Y[i] = 1\n    return Y\n", words)


def test_empty_text():
    assert_refused_at_mark("¦# Nothing here.\n", "no `def`")


def chain(first, link, length, last="Y[i] = n{}"):
    lines = [first, *(link.format(step + 1, step) for step in range(length)), last.format(length), "return Y"]
    return "def f(A: f32[N]) -> f32[N]:\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize(
    "source",
    [
        around(" + ".join(f"0.5 * F32[i + {tap}]" for tap in range(900))),
        around("".join(f"{step} if i == {step} else " for step in range(900)) + "0"),
        around(" and ".join(f"i != {step}" for step in range(900))),
        around("1 + eps * (" * 45 + "1" + ")" * 45),
        chain("T0[i] = A[i]", "T{0}[i] = T{1}[i] + T{1}[i + 1]", 254, "Y[i] = T{}[i]"),
    ],
    ids=["sum", "table", "conditions", "polynomial", "stages"],
)
def test_long_operators_are_real_use(source):
    assert parse_operator(canonical_source(source)).id == parse_operator(source).id


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (around("eps" + " + eps" * MAX_DEPTH), "operations deep"),
        (chain("n0 = N", "n{} = n{} + 1", MAX_DEPTH), "operations deep"),
        (chain("n0 = N", "n{0} = n{1} * n{1}", 60), "multiplies over"),
        (chain("n0 = N", "n{} = n{} ** 9", 9), "multiplies over"),
        (chain("n0 = N", "n{0} = n{1} + n{1}", 60), "written out"),
        (around("(0 < " * 60 + "i" + " < 1)" * 60), "written out"),
        (chain("T0[i] = A[i]", "T{0}[i] = T{1}[i]", 255, "Y[i] = T{}[i]"), "more stages than the limit of 256"),
        (around("f'" + "{i}" * 20_000 + "'"), "braces"),
        (around("-" * 500 + "i"), "nested over"),
        (around("sum(1" + "".join(f" for k{n} in range(2)" for n in range(40)) + ")"), "variables"),
        (around("(" + "1, " * 65 + ")[0]"), "1 to 64 values"),
    ],
    ids=lambda value: value[-20:],
)
def test_blow_ups_are_refused(source, words):
    assert words in refusal(source).cause


def assert_well_typed(operator):
    for stage in operator.stages:
        assert all(value.dtype != tree.INDEX for value in stage.values)
        for node in post_order(stage.values):
            match node:
                case tree.Read(_, indices):
                    assert all(index.dtype == tree.INDEX for index in indices)
                case tree.Apply(_, operands):
                    (dtype,) = {operand.dtype for operand in operands}
                    assert dtype.name not in ("f16", "bf16")
                    assert node.dtype.name in (dtype.name, "bool")
                case tree.Conditional(condition, then, otherwise):
                    assert condition.dtype.name == "bool"
                    assert then.dtype == otherwise.dtype == node.dtype


TOKEN = re.compile(r"\w+|\s+|\*\*|//|[<>=!]=|->|.")
# Tokens of one kind replace each other, so that many mutants get past Python's parser.
KINDS = [
    "0 1 -1 0.5 300 1e999 9223372036854775807 True None nan inf () (1,2) [] ... 'x' f'{ß}' 1j i k N A a b *a ß".split(),  # noqa: SIM905
    "max sum any argmax reduce range pad mirror clamp floor isnan exp abs bool u8 i64 bf16 f64 size lambda".split(),  # noqa: SIM905
    "+ - * / // % ** & | ^ << >> @ < == , . : = := ;".split() + [" and ", " if i else ", " in ", "\n", "\\", "\0"],  # noqa: SIM905, RUF005
]


def mutant(generator, source):
    tokens = TOKEN.findall(source)
    for _ in range(generator.choice([1, 1, 2, 3])):
        at = generator.randrange(len(tokens))
        is_word, is_called = tokens[at].isalnum(), tokens[at + 1 : at + 2] == ["("]
        alike = generator.choice(KINDS[is_called if is_word else 2])
        tokens[at] = generator.choice([alike, alike, alike, alike, "", generator.choice(tokens)])
    return "".join(tokens)


def test_mutants_are_typed_or_refused_with_a_place():
    generator = random.Random(1)
    accepted = 0
    for _ in range(2000):
        source = mutant(generator, generator.choice([EVERY_FORM, generator.choice(EXAMPLES)]))
        try:
            operator = parse_operator(source)
        except OperatorError as error:
            assert 1 <= error.column <= len(source.split("\n")[error.line - 1]) + 1, source
        else:
            accepted += 1
            assert_well_typed(operator)
            assert parse_operator(canonical_source(source)).id == operator.id
    assert accepted > 50
