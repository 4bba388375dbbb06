import pytest

from tests.support.browser import Page, chromium
from tests.support.tracked import samerun


@pytest.fixture
def report(tmp_path, capsys):
    """Writes the report of some folders, and opens it in Chromium. It must load nothing and log no error."""
    pytest.importorskip("plotly")
    with chromium(downloads=tmp_path) as browser:

        def open_report(*arguments):
            samerun(capsys, "report", *arguments, "--output", tmp_path / "report.html")
            browser.get("about:blank")
            return Page(browser, tmp_path / "report.html")

        yield open_report
        assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
        assert browser.get_log("browser") == []
