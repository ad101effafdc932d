"""A schedule's text: as people save it, the names that it uses, and its translation to other names."""

import pytest

from loopwright_compiler import compile_kernel, translate_schedule
from loopwright_runtime.errors import ScheduleError
from tests.compiler.support import AVX2, example, nest, parsed, problem_of

MATMUL = example("matmul.op")
CLEAN = "io, ii = C.split(i, 4)\nC.reorder(io, j, k, ii)\nC.unroll(ii)\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.rstrip(),
        '"""Tiles."""\n\n# Größe 4\n' + CLEAN.replace("\n", "  # why\n\n"),
        "".join(f"\t{line}\n" for line in CLEAN.splitlines()),
        "(io, ii) = C.split(\n    i,\n    factor=4,\n)\nC.reorder(io, j, k, ii); C.unroll(ii)",
    ],
    ids=["BOM and CRLF", "no last newline", "comments", "indented", "other spellings"],
)
def test_a_text_as_people_save_it_works_like_a_clean_one(text):
    assert nest(MATMUL, text) == nest(MATMUL, CLEAN) != nest(MATMUL)


def test_lines_are_counted_alike_with_a_bom_and_crlf():
    with pytest.raises(ScheduleError, match=r"^line 3, column 12: "):
        nest(MATMUL, "\ufeff# Threads\r\n\r\nC.parallel(q)\r\n")


@pytest.mark.parametrize("text", ["C.parallel(i", "C.parallel(i)\0", "import os", "C.parallel(i).unroll(j)"])
def test_what_is_no_step_is_a_schedule_error(text):
    with pytest.raises(ScheduleError):
        nest(MATMUL, text)


def test_inner_reductions_copies_and_borders_have_names():
    source = """def spread(X: f32[M, N]) -> f32[M, N]:
        Wide = mirror(X)
        Out[i, j] = max(Wide[i, k] for k in range(N + 1)) - min(X[r, j] for r in range(M))
        return Out
    """
    schedule = """
        Out_0.reorder(k, i)
        Out_1.reorder(r, j)
        Wide.reorder(i1, i0)
        Copy = X.cache_read("global", readers=[Out_1])
        Copy.reorder(i1, i0)
        row, = Out_0.axes
        step, = Out_0.reduce_axes
        Out_0.vectorize(step)
        Out_0.parallel(row)
    """
    stages = [line.split()[1] for line in nest(source, schedule).splitlines() if line.strip().startswith("produce")]
    assert sorted(stages) == ["Copy:", "Out:", "Out_0:", "Out_1:", "Wide:"]


TEMPLATE = """def {name}(X: f32[M, K], W: f32[K, N]) -> f32[M, N]:
    {Wide} = pad(X, 0)
    {Dot}[{i}, {j}] = 2 * sum({Wide}[{i}, {k} - 1] * W[{k}, {j}] for {k} in range(K))
    {Out}[{y}, {x}] = max({Dot}[{y}, {x}], 0)
    return {Out}
"""
ROLES = ["name", "Wide", "Dot", "Out", "i", "j", "k", "y", "x"]
ORIGINAL = TEMPLATE.format(**{role: role for role in ROLES})
SCHEDULE = """Cache = Out.cache_write("local")
yo, yi = Out.split(y, 4)
Out.parallel(yo)
Cache.compute_at(Out, yo)
Cache.vectorize(x)
Dot.inline()
ko, k = Dot_0.split(k, nparts=2)
Part = Dot_0.rfactor(ko, factor_axis=1)
Part.reorder(k, j)
Copy = W.cache_read("global", readers=[Part])
a, b = Copy.axes
Copy.layout(b, a, pad=1)
only, = Part.reduce_axes
Wide.compute_at(Part, only)
Wide.unroll(i1)
"""


def instructions(source, schedule):
    artifact = compile_kernel(problem_of(source, {"M": 9, "N": 10, "K": 6}), schedule, AVX2)
    return artifact.object_code.replace(artifact.manifest.symbol.encode(), b"")


@pytest.mark.parametrize(
    "names",
    [
        "name E S Y p q r s t",
        "name Out Wide Dot j k i x y",
        "name Copy Cache Part only a ko yo yi",
        "name Dot_0 Dot Part_ ko ko_ i1 yi yo",
    ],
    ids=["fresh", "swapped", "those that the schedule makes up", "that of an inner reduction"],
)
def test_a_translated_schedule_gives_the_same_code_there_and_back(names):
    other = TEMPLATE.format(**dict(zip(ROLES, names.split(), strict=True)))
    there = translate_schedule(SCHEDULE, parsed(ORIGINAL), parsed(other))
    back = translate_schedule(there, parsed(other), parsed(ORIGINAL))
    assert instructions(other, there) == instructions(ORIGINAL, SCHEDULE) == instructions(ORIGINAL, back)


def test_names_that_do_not_clash_come_back_as_they_were():
    other = parsed(TEMPLATE.format(**{role: f"{role}2" for role in ROLES}))
    there = translate_schedule(SCHEDULE, parsed(ORIGINAL), other)
    assert "Part = Dot2_0.rfactor(ko, factor_axis=1)" in there
    assert translate_schedule(there, other, parsed(ORIGINAL)) == SCHEDULE


def test_comments_stay_if_no_name_changes():
    renamed = parsed(MATMUL.replace("def matmul", "def product"))
    assert translate_schedule(f"# Tiles.\n{CLEAN}", parsed(MATMUL), renamed) == f"# Tiles.\n{CLEAN}"


def test_a_schedule_is_not_translated_to_another_operator():
    with pytest.raises(ValueError, match="different operators"):
        translate_schedule(CLEAN, parsed(MATMUL), parsed(ORIGINAL))
