"""The report's curves, in real browsers."""

import json
import re
import shutil
import signal
import sys
from contextlib import suppress

import numpy as np
import pytest

from tests.support import files, toy
from tests.support.browser import Page, chromium, firefox
from tests.support.groups import in_group
from tests.support.project import sets, wait_for
from tests.support.toy import Drawing
from tests.support.tracked import samerun

pytest.importorskip("plotly")

NASTY = "<img src=x onerror=alert(1)><b>%{y}&amp;"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for name, lr in {"fast": 0.05, "slow": 1e-4, "usual": 0.02}.items():
        toy.train(root / name, Drawing, optim__lr=lr)
    return root


def shown_runs(page, title="val/loss"):
    return sorted({trace["meta"] for trace in page.chart(title)})


@pytest.mark.slow
def test_the_page_shows_sorts_and_keeps_text_as_text(tmp_path, report):
    from selenium.webdriver import ActionChains

    moved = tmp_path / "runs" / NASTY
    toy.train(moved, Drawing, events={5: "SIGTERM"}, note=f"</script>{NASTY}")
    in_group(2, toy.resume, moved, Drawing, note=f"</script>{NASTY}")
    toy.train(tmp_path / "runs/slow", optim__lr=1e-4, password="hunter2")
    page = report(tmp_path / "runs")
    assert "hunter2" not in (tmp_path / "report.html").read_text()
    assert page.column("run") == page.texts("#legend span") == [NASTY, "slow"]
    assert f"</script>{NASTY}" in page.column("note")
    page.browser.find_element("xpath", "//th[.='optim.lr']").click()
    assert page.column("run") == ["slow", NASTY]

    curve, marks, _ = page.chart("val/loss")
    assert dict(zip(curve["x"], curve["y"], strict=True)) == pytest.approx(files.curve(moved, "val/loss"), rel=1e-5)
    assert (marks["x"], marks["text"]) == ([5], ["resumed, 1 → 2 processes"])
    points = page.figure("val/loss").find_elements("css selector", ".point")
    ActionChains(page.browser).move_to_element(points[2]).perform()
    assert page.find(".hovertext").get_attribute("textContent").startswith(NASTY)
    assert "time/samples_per_second" in page.texts("figcaption span")


@pytest.mark.slow
def test_a_value_that_is_not_finite_leaves_a_marked_gap(tmp_path, report):
    toy.train(tmp_path / "run", data__train__poison=7, train__on_nonfinite="skip", train__iters=40, eval=False)
    losses, page = files.curve(tmp_path / "run", "train/loss"), report(tmp_path / "run")
    line, crosses = page.chart("train/loss")
    assert crosses["x"] == [n for n, loss in losses.items() if loss is None] != []
    assert [value is None for value in line["y"]] == [loss is None for loss in losses.values()]
    assert len(page.figure("train/loss").find_elements("css selector", ".js-line")) > 1
    finite = [False, *(loss is not None for loss in losses.values()), False]
    assert [size > 0 for size in line["marker"]["size"]] == [
        finite[n : n + 3] == [False, True, False] for n in range(40)
    ]


@pytest.mark.slow
def test_axes_smoothing_and_a_zoom_that_outlasts_the_log_switch(runs, report):
    from selenium.webdriver.support.select import Select

    page = report(runs / "usual")
    rows = [json.loads(line) for line in (runs / "usual/metrics.jsonl").read_text().splitlines() if "time/step" in line]
    for axis, expected in {
        "samples": [row["samples"] for row in rows],
        "time": np.cumsum([row["time/step"] for row in rows]),
        "iterations": [row["iter"] for row in rows],
    }.items():
        Select(page.find("#axis")).select_by_value(axis)
        assert page.chart("train/loss")[0]["x"] == pytest.approx(expected, abs=1e-3)

    page.slide("#smoothing", 0.5)
    raw, smooth = page.chart("train/loss")
    assert raw["y"] == pytest.approx([row["train/loss"] for row in rows], rel=1e-5)
    assert smooth["y"] == pytest.approx([np.average(raw["y"][:n], weights=2.0 ** np.arange(n)) for n in range(1, 13)])

    page.zoom("train/loss")
    before = page.chart("train/loss", "layout")
    page.figure("train/loss").find_element("css selector", "input").click()
    after = page.chart("train/loss", "layout")
    assert np.ptp(before["xaxis"]["range"]) < 5 and after["xaxis"]["range"] == before["xaxis"]["range"]
    assert after["yaxis"]["type"] == "log" and after["yaxis"]["range"] == pytest.approx(
        np.log10(before["yaxis"]["range"])
    )


@pytest.mark.slow
def test_no_two_of_fifty_runs_look_alike_and_the_legend_stays_in_view(runs, report, tmp_path):
    for number in range(52):
        shutil.copytree(runs / "usual", tmp_path / f"runs/{number}", ignore=shutil.ignore_patterns("epc*"))
    page = report(tmp_path / "runs")
    lines = {trace["meta"]: trace["line"] for trace in page.chart("time/step")}
    assert len({line["color"] for line in lines.values()}) == 50 and len({line["dash"] for line in lines.values()}) == 5
    assert page.each("#legend path", "e.getAttribute('stroke')") == [line["color"] for line in lines.values()]
    assert page.run("return scrollY") > 500 and 0 < page.each("#legend", "e.getBoundingClientRect().top")[0] < 500


@pytest.mark.slow
def test_a_downloaded_picture_has_its_title_and_the_names_of_the_shown_runs(runs, report, tmp_path):
    from PIL import Image

    page = report(runs)
    page.toggle("slow")
    for kind in ("SVG", "PNG"):
        button = page.figure("val/loss").find_element("css selector", f"[data-title='Download as {kind}']")
        page.click(button)
        wait_for((tmp_path / f"val-loss.{kind.lower()}").exists, "the download")
    texts = set(re.findall(r">([^<>]+)</text>", (tmp_path / "val-loss.svg").read_text()))
    assert texts >= {"val/loss", "fast", "usual", "iteration"} and "slow" not in texts
    assert Image.open(tmp_path / "val-loss.png").width >= 900


@pytest.mark.slow
def test_two_drawings_of_a_chart_in_one_frame_do_not_freeze_the_page(runs, report):
    page = report(runs)
    drawn = page.figure("val/loss").find_element("css selector", ".main-svg")
    page.run("draw(arguments[0])", page.figure("val/loss"))
    # A chart that is built anew for each drawing fails here, before it can hang the browser.
    assert page.figure("val/loss").find_element("css selector", ".main-svg") == drawn
    page.run("change({hidden: [keys.get('slow')]}); draw(arguments[0]); draw(arguments[0])", page.figure("val/loss"))
    assert shown_runs(page) == ["fast", "usual"]


@pytest.mark.slow
@pytest.mark.parametrize("open_browser", [chromium, firefox, lambda: firefox(keeps_pages=False)])
def test_what_is_hidden_or_filtered_is_hidden_everywhere_also_after_back(runs, tmp_path, capsys, open_browser):
    samerun(capsys, "report", runs, "--output", tmp_path / "report.html")
    (other := tmp_path / "other.html").write_text("<p>Elsewhere")
    with open_browser() as browser:
        page = Page(browser, tmp_path / "report.html")
        page.toggle("slow")
        page.click(page.figure("val/loss").find_element("css selector", "input"))
        page.zoom("val/loss")
        zoomed = page.chart("val/loss", "layout.xaxis.range")

        def assert_shows(names, boxes):
            assert shown_runs(page) == shown_runs(page, "time/step") == sorted(page.column("run")) == names
            assert sorted(page.each(".gallery", "e.dataset.run")) == names
            assert dict(page.each("#legend li", "[e.dataset.name, e.querySelector('input').checked]")) == boxes
            assert page.chart("val/loss", "layout.yaxis.type") == "log"
            assert page.figure("val/loss").find_element("css selector", "input").is_selected()
            assert page.chart("val/loss", "layout.xaxis.range") == pytest.approx(zoomed)

        for come_back in (lambda: None, lambda: (browser.get(other.as_uri()), browser.back()), browser.refresh):
            come_back()
            assert_shows(["fast", "usual"], {"fast": True, "usual": True, "slow": False})
        page.find("#filter").send_keys("finished optim.lr=2e-2")
        browser.get(other.as_uri())
        browser.back()
        assert_shows(["usual"], {"usual": True})
        assert page.find("#filter").get_attribute("value") == "finished optim.lr=2e-2"


@pytest.mark.slow
@pytest.mark.parametrize("open_browser", [chromium, firefox])
def test_one_tab_follows_runs_that_train(project, open_browser):
    from selenium.common import WebDriverException

    file = project.root / "a #1/report.html"
    watcher = project.spawn(
        [sys.executable, "-m", "samerun", "report", "--watch", "--interval=0.2", "--output", file, project.root]
    )
    wait_for(file.with_suffix(".html.js").exists, "the first page")
    with open_browser() as browser:
        page = Page(browser, file)

        def shows(selector, texts):
            try:
                return page.texts(selector) == texts
            except WebDriverException:  # it is loading
                return False

        def hide(run):
            with suppress(WebDriverException):
                page.run(f"document.querySelector('[data-name={run}] input:checked')?.click()")

        assert page.texts("h1") == ["No runs yet"]
        assert project.call("--out_dir=one", "--pause_at=5")[0] == project.call("--out_dir=two", *sets(seed=1))[0] == 0
        wait_for(lambda: shows('[data-run="two"] td:nth-child(3)', ["12/12"]), "both runs")
        wait_for(lambda: shows("#runs td:nth-child(3)", ["5/12"]) or hide("two"), "a click between two editions")
        assert project.call("--out_dir=one", "--trainer_mode=train_resume")[0] == 0
        wait_for(lambda: shows("#runs td:nth-child(2)", ["finished"]), "the resume")
        watcher.process.send_signal(signal.SIGINT)
        watcher.ends_with(0)
        wait_for(lambda: shows("#watching", []) and shows("h1", ["2 runs"]), "the last page")
        assert shown_runs(page) == ["one"] and list(file.parent.iterdir()) == [file]


def test_a_long_run_is_thinned_but_keeps_its_spike_its_gap_and_its_mean(tmp_path, capsys):
    toy.train(tmp_path, train__iters=1)
    odd = {31_337: 9, 40_000: None}
    rows = (json.dumps({"iter": n, "train/loss": odd.get(n, float(n % 10 == 0))}) for n in range(1, 50_001))
    (tmp_path / "metrics.jsonl").write_text("\n".join(rows) + '\n{"iter": 50001, "tr')
    samerun(capsys, "report", tmp_path, "--output", tmp_path / "report.html")
    [figure] = re.findall('type="application/json">(.*)</script>', (tmp_path / "report.html").read_text())
    curve, crosses = json.loads(figure)["data"]
    assert len(curve["x"]) <= 2000 and curve["x"][-1] == 50_000 and curve["x"][curve["y"].index(9)] == 31_337
    assert crosses["x"] == [curve["x"][curve["y"].index(None)]] == [40_000]
    assert np.median(curve["means"]["y"]) == pytest.approx(0.1)
