"""Every sample in the manual runs, or says why it cannot. docs/testing.md has the rules."""

import re
import shutil
from dataclasses import replace
from subprocess import CalledProcessError

import pytest
from typer import BadParameter

import loopwright as lw
from tests.client.support import ROOT
from tests.manual.commands import check_flags
from tests.manual.pages import PAGES, prose, read, samples_in

ELSEWHERE = {
    ("docs/artifacts.md", "c"): "client/test_export_command.py",
    ("docs/artifacts.md", "sh"): "client/test_export_command.py",
    ("docs/gpu.md", "c"): "runtime/cuda/test_kernels.py",
    ("docs/gpu.md", "python"): "runtime/cuda/test_kernels.py",
    ("docs/http.md", "sh"): "client/test_serve_command.py",
    ("docs/library.md", "python"): "runtime/library/test_names.py",
    ("docs/python.md", "python"): "client/test_python.py",
    ("docs/pytorch.md", "python"): "client/test_torch.py",
    ("docs/ranges.md", "python"): "compiler/test_variants.py",
    ("docs/serving.md", "python"): "client/serving/test_locks.py",
    ("docs/serving.md", "sh"): "client/serving/test_locks.py",
}
"""These tests take all of a page's samples in one language, and check what they give."""

_USES_THE_SERVICE = re.compile(r":8470|LOOPWRIGHT_URL|lw\.Client|loopwright (?:submit|jobs|fetch|lock|history)")


@pytest.mark.parametrize("page", PAGES)
def test_the_samples_run(page, new_reader):
    samples = [
        replace(sample, excuse=sample.excuse or ELSEWHERE.get((page, sample.language)))
        for sample in samples_in(read(page), page)
    ]
    code = "".join(sample.text for sample in samples if sample.language in ("sh", "python") and not sample.excuse)
    if missing := [program for program in ("curl", "jq") if f"{program} " in code and not shutil.which(program)]:
        pytest.skip(f"needs {' and '.join(missing)}")
    with new_reader(bool(_USES_THE_SERVICE.search(code))) as reader:
        for sample in samples:
            reader.follow(sample)
    for mention in re.findall(r"`loopwright\s+(?!artifact signature)([^`]+)`", prose(read(page))):
        check_flags(mention.split())


@pytest.mark.parametrize(("page", "language"), ELSEWHERE)
def test_another_test_takes_what_is_left_to_it(page, language):
    test = (ROOT / "tests" / ELSEWHERE[page, language]).read_text()
    assert re.search(rf'code_blocks\("{page}", "{language}"\)(?!\[)', test)


@pytest.mark.parametrize(
    ("page", "failure"),
    [
        ("```rust\nfn main() {}\n```", AssertionError),
        ("```toml\nsize = 1\n```", AssertionError),
        ("<!-- file: unused.toml -->\n```toml\nsize = 1\n```", AssertionError),
        ("```json\n{,}\n```", ValueError),
        ("```sh\nfalse | true\ntrue\n```", AssertionError),
        ("```sh\nloopwright check absent.op\n```", AssertionError),
        ("```sh\nmake nothing\n```", CalledProcessError),
        ("```sh\npip install '.[nothing]'\n```", AssertionError),
        ("```sh\nloopwright serve --port many &\n```", BadParameter),
        ("<!-- not run: why -->\n```sh\nloopwright tune x.op --fast\n```", AssertionError),
        ("<!-- not run: why -->\n```sh\ndocker compose run admin loopwright token make\n```", AssertionError),
        ("<!-- not run: -->\n```sh\nfalse\n```", AssertionError),
        ("- item\n\n  ```python\n  missing()\n  ```", NameError),
        ("```python\ndef f(A: f32[N]) -> f32[N]:\n    B[i] = A[i + 1]\n    return B\n```", lw.OperatorError),
        ("```python\nC.parallel(nothing)\n```", AssertionError),
    ],
)
def test_a_sample_that_fails_or_that_nothing_runs_is_noticed(page, failure, new_reader):
    (sample,) = samples_in(page)
    with pytest.raises(failure), new_reader() as reader:
        reader.follow(sample)
