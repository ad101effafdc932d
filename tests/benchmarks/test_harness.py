"""The benchmark's own logic. Nothing here needs the libraries that it races."""

import hashlib
import os
import threading
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

import loopwright as lw
from benchmarks.chart import svg
from benchmarks.checks import check_ours, objection
from benchmarks.race import parse
from benchmarks.report import markdown
from benchmarks.results import Results, Row, Setting, Tuning
from benchmarks.suite import EXAMPLES, BenchmarkError, all_cases, select
from benchmarks.timing import host_turn, race, wait_for_quiet

SETTING = Setting("cpu", "A <chip> & more", 2, 60.0, True, {"torch": "2"})


def row(final, peer, group="suite"):
    return Row(
        group=group,
        sizes={"M": 8},
        schedule="",
        ours={"final": [final, final, 9.0], "default": [2 * final], "early": [1.25 * final]},
        peers={"PyTorch": [0.0001, 5.0, 5.0], "PyTorch (dot)": [4.0], "NumPy": [peer]},
        left_out={"ONNX Runtime": "its result is off"},
        operations=100,
        bytes_moved=50,
        operations_per_second=1e6,
        bytes_per_second=1e5,
        build_seconds=0.1,
        tuning=Tuning(59.0, 200, 0.2),
    )


RESULTS = Results(SETTING, 2e-6, {"argmax": row(0.001, 0.008), "matmul": row(0.002, 0.001)})


def test_every_example_is_a_case_whose_sizes_fit_it():
    cases = [*all_cases("cpu").values(), *all_cases("cuda").values()]
    assert {case.operator for case in cases} == {path.stem for path in EXAMPLES.glob("*.op")}
    assert all(case.problem.bytes_moved > 1 << 19 for case in cases)


def test_cases_are_chosen_by_group_by_name_and_with_other_sizes():
    chosen = select(["odd", "matmul_1000", "softmax:N=7"], "cpu")
    assert [(case.name, case.operator, case.group) for case in chosen] == [
        ("matmul_1000", "matmul", "odd"),
        ("matmul_127x509x251", "matmul", "odd"),
        ("softmax:N=7", "softmax", "other"),
    ]
    assert chosen[2].sizes == {"M": 4096, "N": 7}


@pytest.mark.parametrize("request_", ["matmul_f16", "added:M=1", "matmul:Q=1", "matmul:M", "matmul:M=0", "matmul:M=x"])
def test_a_bad_case_is_refused_with_what_would_work(request_):
    with pytest.raises(BenchmarkError, match=r"choose from suite|one of M, N, K"):
        select([request_], "cpu")


@pytest.mark.parametrize("words", ["--budget 0", "--budget nan", "--quick --budget 5", "--rounds 0", "--quick --tvm"])
def test_options_that_cannot_work_are_refused(words):
    with pytest.raises(SystemExit):
        parse(words.split())


def test_only_the_rows_that_are_picked_count_as_traffic():
    [case] = select(["embedding_bag:V=1000,D=4,B=2,L=3"], "cpu")
    inputs = {**case.inputs(), "Ids": np.array([[5, 5, 7], [7, 5, 999]], np.int32)}
    assert case.traffic(inputs) == (3 * 16 + 6 * 4, 2 * 16)


@pytest.mark.parametrize("case", select(["added"], "cpu"), ids=lambda case: case.name)
def test_an_added_operator_passes_the_check_and_a_spoilt_result_fails_it(case):
    case = replace(case, sizes={size: 3 + 2 * number for number, size in enumerate(case.sizes)})
    inputs = case.inputs()
    right = lw.build(case.source, sizes=case.sizes, constant=case.constant)(**inputs)
    wrong = right.copy()
    wrong.flat[-1] += 1
    for whole in (True, False):
        check_ours(case, inputs, {"default": right}, whole)
        with pytest.raises(BenchmarkError, match="the final kernel is wrong"):
            check_ours(case, inputs, {"default": right, "final": wrong}, whole)


def test_a_peer_must_do_the_same_job():
    a, b = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
    ours = a @ b
    assert objection(ours, a[:, ::-1].copy() @ b[::-1].copy()) is None
    ten_bit_inputs = a.astype(np.float16).astype(np.float32) @ b.astype(np.float16).astype(np.float32)
    assert "off by" in objection(ours, ten_bit_inputs)
    assert "off by nan" in objection(ours, ours * np.nan)
    assert "row-major" in objection(ours, np.asfortranarray(ours))
    assert "float64" in objection(ours, ours.astype(np.float64))
    small = np.array([0, 9], np.uint8)
    assert objection(small + 1, small)
    assert objection(small + 1, small, slack=1) is None


def test_contenders_take_turns_and_only_hopeless_peers_drop_out():
    order = []

    def turn(call):
        order.append(call())
        return {"ours": 50.0, "best": 1.0, "near": 2.0, "slow": 3.0}[order[-1]]

    calls = {name: lambda name=name: name for name in ("ours", "best", "near", "slow")}
    times = race({"ours": calls.pop("ours")}, calls, turn, rounds=4)
    assert " ".join(order) == "ours best near slow slow near best ours ours best near near best ours"
    assert times == {"ours": [50.0] * 4, "best": [1.0] * 4, "near": [2.0] * 4, "slow": [3.0] * 2}


def test_no_turn_starts_while_another_thread_spins():
    stop = threading.Event()

    def spin():
        while not stop.is_set():
            hashlib.pbkdf2_hmac("sha256", b"", b"", 500_000)

    spinner = threading.Thread(target=spin)
    spinner.start()
    try:
        with pytest.raises(BenchmarkError, match="never stop spinning"):
            wait_for_quiet(patience_seconds=0.05)
    finally:
        stop.set()
        spinner.join()
    wait_for_quiet()


def test_a_turn_has_a_core_of_its_own_and_gives_it_back():
    cores, seen = os.sched_getaffinity(0), []
    host_turn(lambda: seen.append(os.sched_getaffinity(0)), warm_seconds=0, seconds=0)
    assert seen[-1] == {min(cores)}
    assert os.sched_getaffinity(0) == cores


def test_figures_come_from_medians_and_the_limit_that_binds():
    measured = row(0.001, 0.008)
    assert (measured.best_peer, measured.ratio) == ("NumPy", 8)
    assert (measured.share("default"), measured.share("early"), measured.share("tvm")) == (0.5, 0.8, None)
    assert measured.limit == ("memory", 0.5)
    assert replace(measured, operations=800).limit == ("compute", pytest.approx(0.8))


def test_the_report_keeps_the_suites_order_and_admits_to_missing_cases():
    lines = [[cell.strip() for cell in line.strip("|").split("|")] for line in markdown(RESULTS).splitlines()]
    assert lines[4:6] == [
        ["`matmul`", "2", "4000", "1", "**0.50**", "TVM 0.54", "25% of memory"],
        ["`argmax`", "1", "4000", "8", "**8.00**", "TVM 5.0, Halide 2.6", "50% of memory"],
    ]
    assert ["Speed-up, the suite in f32 and u8", "only 2 of 10", "2.00", "0.50, `matmul`"] in lines
    assert ["Speed-up, those with a vendor's kernel", "only 1 of 7", "0.50", "0.50, `matmul`"] in lines
    assert ["- `matmul`, ONNX Runtime: its result is off"] in lines


def test_the_chart_has_a_bar_for_each_case_on_a_log_scale():
    chart = ElementTree.fromstring(svg(RESULTS))
    slower, faster = [(float(bar.get("x")), float(bar.get("width"))) for bar in chart.findall("{*}rect")]
    assert sum(slower) == pytest.approx(faster[0], abs=0.2)
    assert faster[1] == pytest.approx(3 * slower[1], abs=0.5)
    assert SETTING.device in "".join(chart.itertext())


def test_a_run_goes_on_only_from_results_that_were_measured_alike(tmp_path):
    path = tmp_path / "new" / "run.json"
    assert Results.continuing(path, SETTING) == Results(SETTING)
    RESULTS.save(path)
    assert Results.continuing(path, SETTING) == RESULTS
    with pytest.raises(BenchmarkError, match=r"budget was 60\.0, and is 5"):
        Results.continuing(path, replace(SETTING, budget=5))
    for text, words in [
        ("[1", "not a file of results"),
        ("[]", "not a file of results"),
        ('{"format": 2}', "format 2"),
    ]:
        path.write_text(text)
        with pytest.raises(BenchmarkError, match=words):
            Results.continuing(path, SETTING)
