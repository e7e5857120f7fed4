import contextlib
import functools
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import Error, expect, sync_playwright

from support.api_server import ApiServer
from support.flows import write_flow_file
from support.webhook_senders import SECRET

TIMEOUT_MILLISECONDS = 60_000
VIEWPORT = {"width": 1280, "height": 800}
# The headless shell is first, because the full browser builds a window for each test.
BROWSER_PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="package")
def api_server(tmp_path_factory, shared_home):
    with ApiServer(tmp_path_factory.mktemp("console"), PERDURE_HOME=shared_home, HOOK_SECRET=SECRET) as api_server:
        yield api_server


@pytest.fixture
def add_flow(api_server, model):
    """A function that adds a served flow. Deleting it after the test also hides its runs from the next test."""
    paths = []

    def write_served_flow(name, text):
        paths.append(write_flow_file(api_server.directory / f"{name}.yaml", text, model))
        return paths[-1]

    yield write_served_flow
    for path in paths:
        path.unlink()


@functools.cache
def download_browser():
    command = [sys.executable, "-m", "playwright", "install", "--only-shell", "chromium"]
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(command, capture_output=True, timeout=120)


def launch_downloaded_browser(playwright):
    """`.ci/run` puts Chromium on PATH, so these tests are never skipped there."""
    download_browser()
    try:
        return playwright.chromium.launch()
    except Error:
        pytest.skip("the console's tests need Chromium on PATH, because Playwright's could not be installed")


@pytest.fixture(scope="package")
def browser():
    """This is not session-scoped, because while Playwright is open, `asyncio.run` fails in every other test."""
    program = next(filter(None, map(shutil.which, BROWSER_PROGRAMS)), None)
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program) if program else launch_downloaded_browser(playwright)


class ConsoleTab:
    """A browser tab that tests use in turn, because loading the console costs more CPU time than most tests do."""

    def __init__(self, browser, api_server, **options):
        self._api_server = api_server
        self._errors = []
        self._urls = []
        # A spinner would be drawn in software 60 times per second.
        self._context = browser.new_context(base_url=api_server.url, reduced_motion="reduce", **options)
        self._context.set_default_timeout(TIMEOUT_MILLISECONDS)
        self._page = self._context.new_page()
        self._page.on("pageerror", lambda error: self._errors.append(error))
        self._page.on("request", lambda request: self._urls.append(request.url))

    def close(self):
        self._context.close()

    @contextlib.contextmanager
    def sign_in(self):
        """Yield the signed-in page. A JavaScript error, or a request to another origin, fails the test."""
        self._errors.clear()
        self._urls.clear()
        self._page.set_viewport_size(VIEWPORT)
        self._page.goto(self._api_server.link)
        expect(self._page.get_by_role("heading", name="Flows", exact=True)).to_be_visible()
        yield self._page
        self._sign_out()
        assert self._errors == []
        origin = f"{self._api_server.url}/"
        assert [url for url in self._urls if not url.removeprefix("blob:").startswith(origin)] == []

    def _sign_out(self):
        """Sign out as another tab would, which unmounts every component and so discards its state and its polls."""
        for other_page in self._context.pages[1:]:
            other_page.close()
        self._page.evaluate("() => { localStorage.clear(); dispatchEvent(new Event('storage')); }")
        self._context.clear_cookies()


@pytest.fixture(scope="package")
def shared_tab(browser, api_server):
    with contextlib.closing(ConsoleTab(browser, api_server)) as tab:
        yield tab


@pytest.fixture
def page(shared_tab):
    with shared_tab.sign_in() as page:
        yield page


@pytest.fixture
def page_without_csp(browser, api_server):
    """A page that bypasses the content security policy, which would hide a bug in the console's code."""
    with contextlib.closing(ConsoleTab(browser, api_server, bypass_csp=True)) as tab, tab.sign_in() as page:
        yield page
