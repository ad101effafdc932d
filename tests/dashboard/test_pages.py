"""The pages, as a user meets them."""

import re
import subprocess
import sys

import httpx
import numpy as np
import pytest

import loopwright as lw
from loopwright_store import Peak, Store, TrialResult
from tests.fleet.daemons import Daemons, free_port
from tests.service.support import JOB, SOURCE, ZEN, publish, tune
from tests.service.threaded import serving

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = """<script>alert(1)</script><img src=x onerror="alert(2)">"""
PRODUCT = f'''def product(A: f32[M, K], B: f32[K, N]) -> f32[M, N]:
    """{MARKUP} stays text."""
    C[i, j] = sum(A[i, k] * B[k, j] for k in range(K))
    return C
'''


@pytest.fixture
def store(sqlite_url):
    with Store(sqlite_url) as store:
        yield store


@pytest.fixture
def daemons(tmp_path):
    daemons = Daemons(tmp_path)
    yield daemons
    daemons.close()


def excuse(errors, cause):
    """The browser itself logs each request that fails, whatever the page makes of it."""
    errors[:] = [error for error in errors if not re.match(f"Failed to load resource: .*({cause})", error)]


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def link(scope, name):
    return scope.get_by_role("link", name=name, exact=True)


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def sign_in(page, secret):
    page.get_by_label("Token", exact=True).fill(secret)
    page.keyboard.press("Enter")


def charted(page):
    return int(re.search("[0-9]+", page.get_by_role("application").get_attribute("aria-label"))[0])


def see_chart_grow(page):
    chart = page.get_by_role("application")
    expect(chart).to_be_visible()
    picture = chart.evaluate("canvas => canvas.toDataURL()")
    expect(chart).not_to_have_attribute("aria-label", chart.get_attribute("aria-label"))
    assert chart.evaluate("canvas => canvas.toDataURL()") != picture


def test_a_job_from_the_form_to_its_kernel_through_a_restart(page, errors, daemons, tmp_path):
    port = free_port()

    def serve():
        server = daemons.start("serve", "--port", str(port), LOOPWRIGHT_THREADS="1")
        server.wait_for("listening")
        return server

    server, url = serve(), f"http://127.0.0.1:{port}"
    page.goto(url)
    link(page, "Tune your first operator").click()
    page.get_by_label("Library").select_option("softmax")
    expect(page.get_by_text("Now fill in M, N.")).to_be_visible()
    page.get_by_label("Operator's text").fill(PRODUCT.replace("B[k, j]", "Bee[k, j]"))
    expect(button(page, "Line 3, column 29")).to_be_visible()
    expect(page.locator(".faulty mark")).to_have_text("Bee")
    page.get_by_label("Operator's text").fill(PRODUCT)
    for name, size in {"K": "40", "M": "48", "N": "56"}.items():
        page.get_by_role("group", name="Sizes").get_by_label(name, exact=True).fill(size)
    page.get_by_role("checkbox", name="B", exact=True).check()
    page.get_by_label("Stop early").uncheck()
    page.get_by_label("Budget").fill("20m")
    page.keyboard.press("Enter")

    expect(page.locator(".docstring")).to_have_text(f"{MARKUP} stays text.")
    expect(region(page, "Operator")).to_contain_text(MARKUP)
    assert page.locator("main script, main img").count() == 0
    job_url = f"{url}/v1/jobs/{page.url.rpartition('/')[2]}"
    see_chart_grow(page)

    page.get_by_role("application").press("Home")
    page.keyboard.press("Enter")
    dialog = page.get_by_role("dialog")
    schedules = [trial["schedule"] for trial in httpx.get(f"{job_url}/trials", trust_env=False).json()["items"]]
    expect(dialog.get_by_role("group", name="Schedule")).to_have_text(schedules[0])
    dialog.get_by_label("Compared with").fill("2")
    expect(dialog).to_contain_text("Against trial 2")
    for schedule, others in zip(schedules, "-+", strict=False):
        lines = dialog.locator(f".line:not([data-sign='{others}'])").all_text_contents()
        assert "".join(lines) == schedule
    page.keyboard.press("Escape")
    expect(page).not_to_have_url(re.compile("trial"))

    assert errors == []
    page.evaluate("window.wasNeverReloaded = true")
    server.stop()
    expect(page.get_by_text("No connection to the service")).to_be_visible()
    server = serve()
    expect(page.get_by_text("No connection to the service")).to_be_hidden()
    excuse(errors, "net::ERR_CONNECTION")
    see_chart_grow(page)

    button(page, "Cancel").click()
    expect(page.get_by_text("It was cancelled")).to_be_visible()
    job = httpx.get(job_url, trust_env=False).json()
    assert (job["state"], job["constant"], job["budget_seconds"]) == ("cancelled", ["B"], 1200)
    assert charted(page) == job["trials"] and page.evaluate("window.wasNeverReloaded")
    expect(region(page, "Loop nest")).to_contain_text("vectorized for")
    expect(region(page, "Roofline")).to_contain_text(re.compile("reaches <?[0-9]+% of the limit that arithmetic sets"))

    # The first token shuts out a page that is open, and downloads work once it has signed in.
    link(page, "Workers").click()
    expect(region(page, "Machines")).to_contain_text("idle")
    with Store(tmp_path / "loopwright.db") as store:
        secret = store.tokens.create("mine", "submit")[1]
    sign_in(page, secret)
    expect(region(page, "Machines")).to_be_visible()
    excuse(errors, "401")
    page.go_back()
    with page.expect_download() as download:
        button(page, "Download").click()
    download.value.save_as(file := tmp_path / download.value.suggested_filename)
    snippet = page.get_by_role("group", name="Snippet").text_content()
    assert "40. 40." in subprocess.check_output([sys.executable, "-c", snippet], cwd=tmp_path, text=True)
    kernel, draws = lw.load(file), np.random.default_rng(0)
    a, b = (draws.integers(-9, 9, shape).astype(np.float32) for shape in ((48, 40), (40, 56)))
    assert kernel.artifact == job["best"]["artifact"] and (kernel(a, b) == a @ b).all()
    server.stop()


def test_the_list_is_live_and_its_filters_and_pages_are_in_the_address(page, errors, store):
    with serving(store) as (_, http):
        page.goto(f"{http.base_url}/#/jobs")
        expect(page.get_by_text("No jobs yet")).to_be_visible()
        for size in range(1, 27):
            http.post("/v1/jobs", json=JOB | {"sizes": {"M": size, "N": 4}})
        rows = page.locator("tbody tr")
        expect(rows.first).to_contain_text("M=26")
        rows.first.get_by_role("link").first.focus()
        http.post("/v1/jobs", json={"source": "lib:softmax", "sizes": {"M": 1, "N": 4}, "target": "cuda"})
        expect(rows.first).to_contain_text("softmax")
        expect(rows.nth(1).get_by_role("link").first).to_be_focused()

        link(page, "Older").click()
        expect(rows).to_have_count(2)
        page.go_back()
        expect(rows).to_have_count(25)
        page.get_by_label("Operator's name").fill(" SOFT")
        expect(rows).to_have_count(1)
        page.reload()
        expect(page.get_by_label("Operator's name")).to_have_value("SOFT")
        page.get_by_label("Target").select_option("cpu")
        link(page, "Show all jobs").click()
        page.get_by_role("link", name="failed").click()
        expect(page.get_by_text("No job matches")).to_be_visible()

        link(page, "Workers").click()
        expect(region(page, "Queues").get_by_role("row").nth(1)).to_contain_text(re.compile("--target cpu.*26 jobs"))
        expect(page.get_by_text("No worker is running")).to_be_visible()
        page.goto(f"{http.base_url}/#/jobs/nothing")
        expect(page.get_by_role("alert")).to_contain_text("There is no job 'nothing'")
        excuse(errors, "404")
        page.goto("about:blank")


def under_prefix(app):
    """As a proxy that passes on only what is under /tuner, and takes that off."""

    async def proxy(scope, receive, send):
        assert scope["path"].startswith("/tuner/")
        await app(scope | {"path": scope["path"].removeprefix("/tuner")}, receive, send)

    return proxy


def test_tokens_decide_who_may_roll_back_behind_a_prefix(page, errors, store):
    with serving(store, under_prefix) as (_, http):
        http.base_url = url = f"{http.base_url}/tuner/"
        first, second = (tune(http, store, code=code) for code in (b"first", b"second"))
        (_, reader), (token, admin) = (store.tokens.create(scope, scope) for scope in ("read", "admin"))
        addresses = []
        page.on("request", lambda request: addresses.append(request.url))
        page.goto(f"{url}#/kernels")
        sign_in(page, reader[:-1])
        expect(page.get_by_role("alert")).to_contain_text("unknown")
        expect(link(page, "Workers")).to_be_hidden()
        excuse(errors, "401")
        sign_in(page, f" {reader} ")
        link(page, "row_sum").click()
        expect(page.get_by_text("sign in with an admin token")).to_be_visible()
        assert button(page, "Roll back").count() == 0

        button(page, "Sign out").click()
        sign_in(page, admin)
        expect(region(page, "History")).to_contain_text("points: 64")
        page.reload()
        button(page, "Roll back").click()
        button(page.get_by_role("dialog"), "Roll back").click()
        expect(page.get_by_text(f"{first.artifact[:12]} is held")).to_be_visible()
        assert (store.winners.get(second.key).artifact, store.winners.get(second.key).held) == (first.artifact, True)
        button(page, "Release").click()
        expect(button(page, "Release")).to_be_hidden()
        assert not store.winners.get(second.key).held

        link(page, "trial 1").first.click()
        button(page, "Close").click()
        button(page, "Tune longer").click()
        page.get_by_label("More time").fill("90")
        page.keyboard.press("Enter")
        expect(page.get_by_text("Waiting for a worker")).to_be_visible()
        assert store.jobs.page().items[0].budget_seconds == 90
        store.tokens.revoke(token.id)
        expect(page.get_by_text("That token no longer works")).to_be_visible()
        excuse(errors, "401")
        assert not any(secret[-20:-1] in address for address in addresses for secret in (reader, admin))


def test_every_page_fits_a_phone_and_keeps_its_theme(page, store):
    with serving(store) as (_, http):
        source = SOURCE.replace("row_sum", "a_long_name_" * 9)
        job = http.post("/v1/jobs", json=JOB | {"source": source}).json()["id"]
        lease = store.queue.claim(ZEN, worker=store.workers.register(ZEN).id)
        store.peaks.add(ZEN, Peak("measured", 1e11, {0: 1e10}))
        publish(store, lease)
        store.trials.add(lease, TrialResult("", {}, "wrong", detail=MARKUP * 5))
        for number in range(20):
            store.trials.add(
                lease, TrialResult("", {"stage0.tile": number % 2}, "measured", 1, None, None, None, 1 + number % 2)
            )
        page.set_viewport_size({"width": 340, "height": 700})
        page.goto(str(http.base_url))
        light = page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor")
        button(page, "Dark theme").click()
        page.reload()
        expect(page.locator("body")).not_to_have_css("background-color", light)
        for address, texts in {
            "jobs": ["22 trials"],
            f"jobs/{job}": [MARKUP, "T.tile", "of the limit", "parallel for"],
            f"jobs/{job}?trial=2&against=1": ["Trial 1measured"],
            "kernels": ["served"],
            "kernels/1": ["Evidence"],
            "workers": ["1 of 1 busy"],
            f"new?like={job}": ["Ready."],
            "nowhere": ["no such page"],
        }.items():
            page.goto(f"{http.base_url}/#/{address}")
            for text in texts:
                expect(page.locator("main")).to_contain_text(text)
            assert page.evaluate("document.documentElement.scrollWidth") == 340, address
