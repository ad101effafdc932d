import re

import pytest

from loopwright_compiler.language import canonical_source, parse_operator
from tests.compiler.language.support import EVERY_FORM, EXAMPLES, around

MATMUL = """def matmul(A: f32[M, K], B: f32[K, N]) -> f32[M, N]:
    C[i, j] = sum(A[i, k] * B[k, j] for k in range(K))
    return C
"""


def id_of(source):
    return parse_operator(source).id


def test_ids_are_stored_and_never_change():
    assert id_of(MATMUL) == "op1-5e73f1a813a8baeb9c9cbf2ab70c0708"
    assert id_of(EVERY_FORM) == "op1-ca9ddf3c99dbe384b6748b7d9cb42b85"


def test_names_and_spelling_do_not_count():
    renames = {"forms": "g", "half": "h", "E": "P", "P": "E", "i": "zeile", "k": "ß", "a": "b", "b": "a", "Y": "s0"}
    renamed = re.sub(r"\w+", lambda word: renames.get(word[0], word[0]), EVERY_FORM)
    respelled = renamed.replace("1e-5", "0.00001").replace("Uses", "Has").replace("(M + 1) // 2", "((M+0x1)//2) # Up.")
    assert id_of(respelled) == id_of(EVERY_FORM)
    assert id_of(around("sum(k for k in range(2)) + sum(k for k in range(3))")) == id_of(
        around("sum(j for j in range(2)) + sum(k for k in range(3))")
    )


def test_everything_else_counts():
    changes = [
        ("Ids", "Keys"),
        ("G: size, S: size = 2", "S: size, G: size = 2"),
        ("S: size = 2", "S: size = 3"),
        ("1e-5", "1e-6"),
        ("u8[M]", "i8[M]"),
        ("f64[()]", "f32[()]"),
        ("S > 0", "S >= 0"),
        ("mirror", "repeat_edge"),
        ("P[i, k]", "P[k, i]"),
        ("P[i, k]", "E[i, k]"),
        ("a[1] < b[1]", "b[1] < a[1]"),
        ("** 2", "** 2.0"),
        ("init=(eps, 0),", ""),
        (" if not isnan(A[i, k])", ""),
        ("argmin", "argmax"),
    ]
    ids = {id_of(EVERY_FORM), *(id_of(EVERY_FORM.replace(*change)) for change in changes)}
    assert len(ids) == len(changes) + 1


@pytest.mark.parametrize("source", [EVERY_FORM, *EXAMPLES], ids=lambda source: source[4:14])
def test_canonical_text_is_the_same_operator(source):
    canonical = canonical_source(source)
    before, after = parse_operator(source), parse_operator(canonical)
    assert after.id == before.id
    assert [stage.position.line for stage in after.stages] == [stage.position.line for stage in before.stages]
    assert canonical_source(canonical) == canonical


def test_canonical_names_avoid_the_parameters():
    source = "def f(s0: f32[v0], v2: f32) -> f32[v0]:\n Ä[ö] = sum(s0[k] for k in range(ö)) * v2\n return Ä"
    assert canonical_source(source).split("\n")[1:] == [" s1[v1] = sum(s0[v3] for v3 in range(v1)) * v2", " return s1"]
