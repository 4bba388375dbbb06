import pytest

from tests.support.browser import Page, chromium
from tests.support.tracked import samerun


@pytest.fixture(scope="module")
def shared_browser():
    pytest.importorskip("plotly")
    with chromium() as browser:
        yield browser


@pytest.fixture
def browser(shared_browser, tmp_path):
    """Chromium, with an empty log. It downloads into `tmp_path`."""
    shared_browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    yield shared_browser
    shared_browser.get("about:blank")
    shared_browser.get_log("browser")


@pytest.fixture
def report(tmp_path, capsys, browser):
    """Writes the report of some folders, and opens it in Chromium. It must load nothing and log no error."""

    def open_report(*arguments):
        samerun(capsys, "report", *arguments, "--output", tmp_path / "report.html")
        browser.get("about:blank")
        return Page(browser, tmp_path / "report.html")

    yield open_report
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []
