"""`--no-skips`, for CI: a missing program or package must not pass for success."""

import re

import pytest

_EXCUSED = re.compile(r"real GPU|CUDA|cupy|ptxas|needs sm_|model-sized")


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips", action="store_true", help="fail where a test skips, but for GPU and model-sized ones"
    )


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _judged((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _judged((yield), collector.config)


def _judged(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("no_skips"):
        *_, reason = report.longrepr
        if not _EXCUSED.search(reason):
            report.outcome, report.longrepr = "failed", f"{reason} (an error, with --no-skips)"
    return report
