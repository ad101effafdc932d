"""How long a job's page takes to become usable when the job has very many trials.

    python -m benchmarks.dashboard [--trials 10000] [--rounds 5]

The trials are made up, from an operator's default schedule, and stored in a throw-away SQLite file. Each round is a
browser profile with an empty cache, and the first also meets a server that has just started. It needs `chromium` on
the PATH, and exits with 1 if the slowest round misses the target.
"""

import argparse
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Final

from playwright.sync_api import Browser, sync_playwright
from sqlalchemy import insert, update

import loopwright as lw
from benchmarks.service import serving
from loopwright_compiler import COMPILER_VERSION, translate_schedule
from loopwright_runtime import library
from loopwright_service import sources
from loopwright_store import Challenger, Hardware, JobRequest, Key, Peak, Store
from loopwright_store.dialects import connect
from loopwright_store.models.jobs import JobRow, TrialRow

_MOST_SECONDS: Final = 2.0
_SIZES: Final = {"M": 512, "N": 512, "K": 512}
_KNOBS: Final = [f"stage{stage}.{name}" for stage in (0, 2) for name in ("tile", "unroll", "order", "block0", "block1")]
_FAILURES: Final = ("timed_out", "refused", "crashed")
_FLAGS: Final = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


def fill(store: Store, count: int) -> str:
    """The id of a job that has ended with so many trials."""
    source = library.source("dense_relu")
    kernel, operator = lw.build(source, sizes=_SIZES), sources.stored(source)
    schedule = translate_schedule(kernel.schedule, sources.parse(source), sources.parse(operator.canonical_source))
    hardware = Hardware(kernel.target, "a made-up chip", kernel.threads)
    store.operators.add(operator)
    store.peaks.add(hardware, Peak("measured", 2e11, {0: 1e11}))
    request = JobRequest(Key(operator.id, _SIZES, hardware.isa, hardware.threads), source, count / 5)
    job, lease = store.queue.submit_and_claim(request, hardware)
    assert lease is not None
    store.winners.promote(lease, Challenger(b"no code", COMPILER_VERSION, schedule, 0.0016, trial=1), replaces=None)
    store.queue.report(lease, default_seconds=0.002, ending="budget")
    store.queue.finish(lease)

    draws, rows, failures = random.Random(0), [], dict.fromkeys(_FAILURES, 0)
    for number in range(1, count + 1):
        values = [draws.randrange(8) for _ in _KNOBS]
        relative = 0.8 + (0.2 + 0.9 ** (20 * number / count)) * values[0] / 8 + draws.expovariate(8)
        row = {"outcome": "measured", "seconds": 0.002 * relative, "relative_time": relative, "detail": None}
        if number % 25 == 0:
            row = {"outcome": draws.choice(_FAILURES), "seconds": None, "relative_time": None, "detail": "made up"}
            failures[str(row["outcome"])] += 1
        knobs = {name: f"vector=axis[-1] lanes=8 rows={value}" for name, value in zip(_KNOBS, values, strict=True)}
        rows.append({**row, "number": number, "elapsed_seconds": number / 5, "knobs": knobs})
    database = connect(store.url)
    with database.write() as session:
        common = {"job_id": job.id, "key_id": 1, "chip": hardware.chip, "schedule": schedule}
        session.execute(insert(TrialRow.__table__), [row | common for row in rows])
        session.execute(update(JobRow).values(trials=count, failures=failures, spent_seconds=count / 5))
    database.close()
    return job.id


def visit(browser: Browser, url: str, token: str, count: int) -> tuple[float, float, float]:
    """The seconds until every trial is drawn; until every card is full too; and until a chosen trial is open too."""
    with browser.new_context() as context:
        context.add_init_script(f"sessionStorage.setItem('loopwright.token /', '{token}')")
        page = context.new_page()
        started = time.perf_counter()
        page.goto(url, wait_until="commit")
        chart = page.locator(f"canvas[aria-label*=' {count:,} trials']")
        chart.wait_for()
        drawn = time.perf_counter()
        page.locator("main:has(.knob):has(.roofline):has(pre[aria-label='Loop nest']) tbody tr").first.wait_for()
        full = time.perf_counter()
        chart.press("End")
        page.keyboard.press("Enter")
        page.locator("dialog pre[aria-label='Schedule']").wait_for()
        return drawn - started, full - started, time.perf_counter() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if (chromium := shutil.which("chromium")) is None:
        parser.error("this needs chromium on the PATH")
    with tempfile.TemporaryDirectory() as folder:
        with Store(Path(folder) / "store.db") as store:
            job, token, url = fill(store, options.trials), store.tokens.create("benchmark", "read")[1], store.url
        with (
            serving(url, token) as api,
            sync_playwright() as playwright,
            playwright.chromium.launch(executable_path=chromium, args=_FLAGS) as browser,
        ):
            address = f"http://127.0.0.1:{api.port}/#/jobs/{job}"
            rounds = [visit(browser, address, token, options.trials) for _ in range(options.rounds)]
    print(f"A job's page with {options.trials:,} trials, in seconds from the start of its loading:\n")
    print("| Until | Median | Slowest |\n|---|---|---|")
    stages = "Every trial is drawn", "Every card is full", "A trial is opened from the chart"
    for stage, times in zip(stages, zip(*rounds, strict=True), strict=True):
        print(f"| {stage} | {statistics.median(times):.2f} | {max(times):.2f} |")
    return int(max(full for _, full, _ in rounds) > _MOST_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
