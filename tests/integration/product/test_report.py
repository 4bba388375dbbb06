"""`samerun report`, in a real browser."""

import json
import re

import pytest

from tests.support import files, toy
from tests.support.browser import chromium
from tests.support.groups import in_group
from tests.support.project import wait_for
from tests.support.toy import Drawing
from tests.support.tracked import samerun

pytest.importorskip("plotly")

NASTY = "<img src=x onerror=alert(1)><b>%{y}&amp;"
CHART = "document.querySelector('.chart')"


@pytest.mark.slow
def test_the_page_shows_sorts_zooms_and_keeps_text_as_text(tmp_path, capsys):
    with chromium() as browser:
        from selenium.webdriver import ActionChains

        moved = tmp_path / "runs" / NASTY
        toy.train(moved, Drawing, events={5: "SIGTERM"}, note=f"</script>{NASTY}")
        in_group(2, toy.resume, moved, Drawing, note=f"</script>{NASTY}")
        toy.train(tmp_path / "runs/slow", optim__lr=1e-4, password="hunter2")
        samerun(capsys, "report", tmp_path / "runs", "--output", tmp_path / "report.html")
        assert "hunter2" not in (tmp_path / "report.html").read_text()

        def texts(selector):
            return [found.get_attribute("textContent") for found in browser.find_elements("css selector", selector)]

        browser.get((tmp_path / "report.html").as_uri())
        assert texts("#runs td:first-child") == [NASTY, "slow"] and f"</script>{NASTY}" in texts("#runs td")
        browser.find_element("xpath", "//th[.='optim.lr']").click()
        assert texts("#runs td:first-child") == ["slow", NASTY]

        points = browser.find_elements("css selector", ".chart .point")
        curve, marks, _ = browser.execute_script(f"return {CHART}.data")
        assert dict(zip(curve["x"], curve["y"], strict=True)) == pytest.approx(files.curve(moved, "val/loss"), rel=1e-5)
        assert (marks["x"], marks["text"]) == ([5], ["resumed, 1 → 2 processes"])
        ActionChains(browser).move_to_element(points[2]).perform()
        assert texts(".hovertext")[0].startswith(NASTY)

        width = f"const [low, high] = {CHART}.layout.xaxis.range; return high - low"
        before, area = browser.execute_script(width), browser.find_element("css selector", ".nsewdrag")
        ActionChains(browser).click_and_hold(area).move_by_offset(30, 20).move_by_offset(30, 20).release().perform()
        wait_for(lambda: browser.execute_script(width) < before / 2, "the zoom")
        browser.find_element("css selector", "#runs input").click()
        assert browser.execute_script(f"return {CHART}.data.length") == 2

        assert "time/samples_per_second" in "".join(texts("figcaption"))
        assert browser.execute_script("return [...document.images].map(image => image.naturalWidth)") == [56]
        assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
        assert browser.get_log("browser") == []


def test_a_long_run_is_thinned_but_keeps_its_spike(tmp_path, capsys):
    toy.train(tmp_path, train__iters=1)
    rows = (json.dumps({"iter": n, "train/loss": 9 if n == 31_337 else 1 / n}) for n in range(1, 50_001))
    (tmp_path / "metrics.jsonl").write_text("\n".join(rows) + '\n{"iter": 50001, "tr')
    samerun(capsys, "report", tmp_path, "--output", tmp_path / "report.html")
    [figure] = re.findall('type="application/json">(.*)</script>', (tmp_path / "report.html").read_text())
    [curve] = json.loads(figure)["data"]
    assert len(curve["x"]) <= 2000 and curve["x"][-1] == 50_000 and curve["x"][curve["y"].index(9)] == 31_337
