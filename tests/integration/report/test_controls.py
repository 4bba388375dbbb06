"""The report's table, filter box and marks, in a real browser."""

import numpy as np
import pytest

from tests.support import toy
from tests.support.project import sets, wait_for

pytestmark = pytest.mark.slow


def test_best_first_is_said_only_when_it_is_so(tmp_path, report):
    def note(page):
        return page.find("#order").text

    toy.train(tmp_path / "free/a", eval=False, train__iters=3)
    toy.train(tmp_path / "judged/loss", train__iters=3)
    toy.train(tmp_path / "judged/accuracy", eval__monitor="val/accuracy", train__iters=3)
    for folder in ("free", "judged"):
        assert "est first" not in report(tmp_path / folder).find("main").text
    page = report(tmp_path / "judged/loss")
    assert note(page) == "Best first, by val/loss."
    page.browser.find_element("xpath", "//th[.='status']").click()
    assert "est first" not in page.find("main").text


def test_the_filter_matches_each_value_as_the_table_shows_it(tmp_path, report):
    toy.train(tmp_path / "runs/one", optim__lr=0.0123456789, optim__betas=[0.8, 0.9], note="Wide net", flag=True)
    toy.train(tmp_path / "runs/two", optim__lr=1e-5, optim__betas=[0.8, 0.99], note="Wide net 2", flag=False)
    page = report(tmp_path / "runs")

    def matching(text):
        page.slide("#filter", text)
        return page.column("run")

    shown = {name: page.column(name) for name in page.texts("#runs th") if name not in ("status", "progress")}
    assert shown["optim.lr"] == ["0.01235", "1e-05"] and shown["optim.betas"][0] == "[0.8, 0.9]"
    for name, values in shown.items():
        assert [matching(f"{name}={value}") for value in values] == [["one"], ["two"]], name
    for text in ("0.01235", "optim.lr = 0.0123456789", "optim.betas=[0.8,0.9] note=wide net finished", "true"):
        assert matching(text) == ["one"], text
    assert matching("optim.lr=0.00001") == ["two"] and matching("wide") == ["one", "two"]
    assert matching("optim.lr=0.0123") == matching("flag=true two") == []


def test_a_resume_is_easy_to_point_at_and_stays_on_the_smoothed_curve(tmp_path, report):
    toy.train(tmp_path / "run", pause_at=150, train__iters=300, eval=False, checkpoint__every=1000)
    toy.resume(tmp_path / "run", train__iters=300, eval=False, checkpoint__every=1000)
    page = report(tmp_path / "run")
    for smoothing in (0, 0.9):
        page.slide("#smoothing", smoothing)
        *_, line, marks = page.chart("train/loss")
        assert marks["y"] == pytest.approx(np.interp([150], line["x"], line["y"]))
        mark = page.figure("train/loss").find_element("css selector", ".point")
        for right, down in ((0, 0), (-5, 4), (6, -3), (0, 8)):
            page.point_at(mark, right=-60)
            wait_for(lambda: "resumed" not in (page.texts(".hovertext") or ["resumed"])[0], "the curve's label")
            page.point_at(mark, right, down)
            wait_for(lambda: page.texts(".hovertext") == ["runresumed at 150"], "the mark's label")


def test_a_rate_that_was_changed_and_a_run_that_was_never_built_are_shown(project, report):
    runs = project.root / "runs"
    toy.train(runs / "changed", pause_at=5)
    toy.resume(runs / "changed", optim__lr=0.005)
    assert project.call(*sets(model__width=-1), f"--out_dir={runs / 'broken'}")[0] != 0
    page = report(runs)
    assert page.column("run") == ["changed", "broken"] and page.column("status") == ["finished", "failed"]
    assert page.column("optim.lr") == ["0.02 → 0.005 at 5", ""]
    assert "negative dimension" in page.find(".failure").text
    assert "optim.name" in page.texts("#shared th") and "optim.lr" not in page.texts("#shared th")
    page.slide("#filter", "optim.lr=0.02 → 0.005 at 5")
    assert page.column("run") == ["changed"]
    assert report(runs / "broken").texts(".failure b") == ["broken"]
