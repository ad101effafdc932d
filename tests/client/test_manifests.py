"""What `submit` makes of a manifest, as `--dry-run` lists it."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from loopwright._cli import app
from loopwright._cli.batch.values import SETTINGS
from tests.client.support import MATMUL

SCALE = "def scale(X: f32[{0}, {1}]) -> f32[{0}, {1}]:\n    Y[i, j] = X[i, j] * 2\n    return Y\n"
SHEET = "operator,M,N,K,budget,constant\nmatmul.op,1 2,8,4,2m,B\nlib:softmax,1..16,8,,,\n"
MEANT = [
    ("matmul", {"M": 1, "K": 4, "N": 8}, 120, ["B"]),
    ("matmul", {"M": 2, "K": 4, "N": 8}, 120, ["B"]),
    ("softmax", {"M": {"min": 1, "max": 16}, "N": 8}, 30, []),
]
FIRST = {"operator": "matmul.op", "M": [1, 2], "N": 8, "K": 4, "budget": "2m", "constant": ["B"]}
SECOND = {"operator": "lib:softmax", "sizes": {"M": {"min": 1, "max": 16}, "N": 8}, "target": None}
TABLES = (
    'operator = "matmul.op"\nM = [1, 2]\nK = 4\nbudget = 120\nconstant = "B"\n',
    'operator = "lib:softmax"\nM = "1..16"\n',
)


def run(name, text, *flags):
    """The manifest is not in the current folder, and its operators are beside it."""
    folder = Path("model")
    folder.mkdir(exist_ok=True)
    (folder / "matmul.op").write_text(MATMUL)
    (folder / "cased.op").write_text(SCALE.format("Rows", "ROWS"))
    (folder / "clash.op").write_text(SCALE.format("M", "budget"))
    (folder / "broken.op").write_text("def broken(X: f32[N]) -> f32[N]:\n    Y[i] = X[i + 1]\n    return Y\n")
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    result = CliRunner().invoke(app, ["submit", str(folder / name), "--dry-run", "--json", *flags])
    return result, json.loads(result.stdout)


def jobs_of(*arguments):
    result, document = run(*arguments)
    assert result.exit_code == 0, result.stderr
    return [(job["name"], job["sizes"], job["budget_seconds"], job["constant"]) for job in document["jobs"]]


def faults_of(name, text):
    result, document = run(name, text)
    assert result.exit_code == 2
    faults = [(fault["line"], fault["message"]) for fault in document["error"]["faults"]]
    assert all(f"model/{name}{f':{line}' if line else ''}: error: " in result.stderr for line, _ in faults)
    return faults


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("clean.csv", SHEET),
        ("windows.CSV", "\ufeff" + SHEET.replace("\n", "\r\n")),
        ("mac.csv", SHEET.replace("\n", "\r")),
        ("tabs.tsv", SHEET.replace(",", "\t")),
        ("semicolons.csv", "sep=;\n" + SHEET.replace(",", ";").replace("1 2", "1,2")),
        ("title.csv", "Operator,,,\nOur model, as of May\n# format_version = 1\n\n" + SHEET.replace("\n", "\n,,,\n\n")),
        ("spaces.csv", SHEET.replace(",", " , ").replace("\n", " ,,\n").replace("1..16", "1 .. 16")),
        ("case.csv", SHEET.replace("operator,M,N,K,budget,constant", "OPERATOR,m,n,K,Budget,Constant")),
        ("floats.csv", SHEET.replace(",8,", ",8.0,").replace("1 2", '"[1, 2]"')),
        ("list.json", json.dumps([FIRST, SECOND])),
        ("object.json", "\ufeff" + json.dumps({"version": 1, "jobs": [FIRST, SECOND]}, indent=2).replace("\n", "\r\n")),
        ("aliases.json", json.dumps([FIRST, SECOND]).replace("budget", "budget_seconds").replace("ant", "ants")),
        ("named.json", json.dumps({"first {": FIRST, 'second "': SECOND})),
        ("arrays.toml", "N = 8\n[[job]] # [it's] {\n{}[[job]]\n{}".replace("{}", "%s") % TABLES),
        ("named.toml", "[defaults]\nN = 8\n[jobs.first]\n{}[jobs.second]\n{}".format(*TABLES)),
        (
            "sizes.toml",
            "\ufeff[a]\n{}[a.sizes]\nN = 8\n[b]\n{}sizes = {{ n = 8 }}".format(*TABLES).replace("\n", "\r\n"),
        ),
    ],
)
def test_every_spelling_gives_the_same_jobs(name, text):
    assert jobs_of(name, text) == MEANT


def test_lists_give_all_combinations_and_tables_of_sizes_only_their_own():
    text = 'operator = "lib:softmax"\nsizes = [{M = [1, 2], N = [3, 4]}, {M = 5, N = 6}]'
    assert [tuple(job[1].values()) for job in jobs_of("one.toml", text)] == [(1, 3), (1, 4), (2, 3), (2, 4), (5, 6)]


@pytest.mark.parametrize(("threads", "bounds"), [(2.0, ["0.5", "10"]), ("2", "0.5..10")])
def test_numbers_may_be_in_quotes(threads, bounds):
    assert SETTINGS["threads"](threads) == 2 and type(SETTINGS["threads"](threads)) is int
    assert SETTINGS["ranges"]({"X": bounds}) == {"X": (0.5, 10)}


def test_a_dry_run_saves_its_summary():
    _, document = run("a.csv", SHEET, "--summary", "new/a.json")
    assert json.loads(Path("new/a.json").read_text()) == document and document["format_version"] == 1


def test_flags_fill_in_what_rows_leave_out():
    flags = "--size", "K=3", "N=5", "--budget", "5s"
    assert jobs_of("jobs.csv", "operator,M,N,budget\nmatmul.op,1,2,\nlib:softmax,1,,7\n", *flags) == [
        ("matmul", {"M": 1, "K": 3, "N": 2}, 5, []),
        ("softmax", {"M": 1, "N": 5}, 7, []),
    ]
    result, _ = run("jobs.csv", SHEET, "--size", "Q=1")
    assert result.exit_code == 2 and "--size names Q" in result.stderr


def test_names_that_could_be_confused_work_when_spelled_out():
    assert jobs_of("a.csv", "operator,ROWS,Rows\ncased.op,1,2\n")[0][1] == {"Rows": 2, "ROWS": 1}
    text = 'operator = "clash.op"\nbudget = 5\nsizes = {M = 1, budget = 2}'
    assert jobs_of("a.toml", text) == [("scale", {"M": 1, "budget": 2}, 5, [])]


def test_every_bad_row_of_a_sheet_is_reported_at_its_line():
    rows = {
        "missing.op,1,1,1": "cannot read model/missing.op",
        "lib:matmull,1,1,1": "did you mean lib:matmul",
        "matmul.op,1 2 3,1,": "the size K has no value",
        "lib:softmax,1,1,1": "softmax has no size 'K'",
        "broken.op,,4": "reads outside X",
        "matmul.op,1,1,1,tpu": "the target 'tpu'",
        "matmul.op,1,1,1,,soon": "the budget 'soon'",
        "matmul.op,1,1,1,,,Q": "'Q' cannot be constant",
        "matmul.op,1,1,1,,,,2": "column 8, which has no name",
        "matmul.op,-1,1,1": "the size M must be a whole number",
        "matmul.op,9..1,1,1": "empty range",
        "matmul.op,999999,999999,1": "the limit for a job is 16 GiB",
        ",1,1,1": "names no operator",
    }
    faults = faults_of(
        "a.csv",
        "\n".join(['"A title\nof two lines"', "operator,M,N,K,target,budget,constant", "matmul.op,1,1,1", "", *rows]),
    )
    assert [line for line, _ in faults] == list(range(6, 6 + len(rows)))
    for (_, message), cause in zip(faults, rows.values(), strict=True):
        assert cause in message


@pytest.mark.parametrize("cell", ["1,024", "128,256", "1.024", "1 024", "1\u00a0500", "1'024", "128,0", "1E+03"])
def test_a_number_that_could_be_read_two_ways_is_refused(cell):
    [(line, message)] = faults_of("a.csv", f"operator;M;N\nlib:softmax;{cell};8\n")
    assert line == 2 and repr(cell) in message and ("ambiguous" in message or "rounded" in message)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "operator,rows\ncased.op,1\n", {2: "could be the size Rows or ROWS"}),
        ("a.csv", "operator,M,budget\nclash.op,1,2\n", {2: "has a size budget too"}),
        ("a.csv", "operator,M,N,n\nlib:softmax,1,2,3\n", {2: "N is given twice"}),
        ("a.csv", "\noperator,M,N,M\nlib:softmax,1,2,3\n", {2: "two columns are named M"}),
        ("a.csv", "operator,M,N,threads\nlib:softmax,1,2,3\n", {2: "use --threads"}),
        ("a.csv", "lib:softmax,1,2\noperator,M,N\nlib:softmax,1,2\n", {1: "above the header"}),
        ("a.csv", "operator,M,N,budget\nlib:softmax,[1,2],8\n", {2: "the list that starts '[1' is cut"}),
        ("a.csv", "operator,M,N,Constants\nlib:softmax,1,2,X\n", {2: "did you mean constant?"}),
        ("a.csv", "operator,M,N\nsoftmax,1,2\n", {2: "write lib:softmax"}),
        ("a.yaml", "jobs:\n- operator: lib:softmax\n", {None: "a manifest's name ends in .toml, .json"}),
        ("a.toml", 'operator = "lib:softmax"\nM = 1\nN = 1\nseed = 1', {1: "use --seed"}),
        ("a.toml", 'operator = "lib:softmax"\nM = 1\nN = 1\nthreads = 1.5', {1: "a whole number"}),
        ("a.csv", "lib:softmax,1,2\n", {1: "no header"}),
        ("a.csv", "operator,M\n", {None: "lists no job"}),
        ("a.csv", SHEET.encode("utf-16"), {None: "not UTF-8"}),
        ("a.csv", "format_version=2\n" + SHEET, {1: "upgrade Loopwright"}),
        ("a.toml", "version = 2\n[[jobs]]\nnew = true", {None: "upgrade Loopwright"}),
        ("a.toml", "[a]\nM = 1\nM = 2\n", {3: "not TOML"}),
        ("a.toml", 'budgte = 1\n[a]\noperator = "lib:softmax"\nM = 1\nN = 1', {1: "'budgte' is no setting"}),
        (
            "a.toml",
            'operator = "lib:softmax"\n[[jobs]]\nname = """\n[[jobs]]\n"""\nM = [\n[1, 2]]\n\n[[jobs]]\nM = 1',
            {2: "list within a list", 9: "N has no value"},
        ),
        ("a.toml", 'jobs = [\n{operator = 1},\n{operator = "matmul.op", threads = 0}]', {2: "a text", 3: "threads"}),
        ("a.json", '[\n{"operator": "lib:softmax", "M": 1.5, "N": 1},\n\n{}]', {2: "not 1.5", 4: "no operator"}),
        ("a.json", '[\n{"operator": "lib:softmax",\n"M": 1, "M": 2}]', {2: "M is given twice"}),
        ("a.json", '[\n{"M": 1}\n{"M": 2}]', {3: "not JSON"}),
        ("a.json", "[]", {None: "lists no job"}),
        pytest.param("a.json", "[" * 100_000, {None: "too deeply"}, id="deep"),
        pytest.param("a.json", " " * (1 << 20) + "[]", {None: "limit of 1 MiB"}, id="large"),
        pytest.param("a.csv", "operator\n" + "x\n" * 2001, {None: "limit of 2,000"}, id="long"),
        pytest.param(
            "a.json", json.dumps(FIRST | {name: [*range(1000)] for name in "MNK"}), {1: "1,000,000,000"}, id="wide"
        ),
    ],
)
def test_a_fault_has_its_line_and_cause(name, text, expected):
    faults = faults_of(name, text)
    assert [line for line, _ in faults] == list(expected)
    assert all(expected[line] in message for line, message in faults), faults
