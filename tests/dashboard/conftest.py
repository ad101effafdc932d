"""One real Chromium for each module. Any error in a page's console fails its test."""

import shutil

import pytest

from tests.fleet.daemons import PATIENCE_SECONDS

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


# Not for the session: while Playwright runs, no other test could start an event loop on this thread.
@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    path = shutil.which("chromium") or pytest.skip("needs chromium on the PATH")
    api.expect.set_options(timeout=1000 * PATIENCE_SECONDS)
    with api.sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=_FLAGS) as browser:
        yield browser


@pytest.fixture
def errors():
    return []


@pytest.fixture
def page(browser, errors):
    with browser.new_context(locale="en-US") as context:
        page = context.new_page()
        page.set_default_timeout(1000 * PATIENCE_SECONDS)
        page.on("console", lambda message: message.type in ("error", "warning") and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("dialog", lambda dialog: errors.append(f"a script ran: {dialog.message}"))
        yield page
    assert errors == []
