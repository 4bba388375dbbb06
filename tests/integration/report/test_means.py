"""Seeds and folds as a mean curve and as the paper's table, in a real browser."""

import json
import re
import shutil

import numpy as np
import pytest
import yaml

from tests.support import files, toy
from tests.support.project import wait_for
from tests.support.tracked import samerun

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.slow

NASTY = "</script><b>%{y}_&"
FAST, SLOW = f"note={NASTY}", "note=slow"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for seed in range(3):
        toy.train(root / f"fast{seed}", seed=seed, note=NASTY)
        toy.train(root / f"slow{seed}", seed=seed, note="slow", pause_at=6 if seed == 2 else None)
    return root


def copy(run, folder, seed, losses):
    """As another seed, with this training loss by iteration."""
    shutil.copytree(run, folder, ignore=shutil.ignore_patterns("epc*"))
    config = yaml.safe_load((folder / "config_train.yaml").read_text())
    (folder / "config_train.yaml").write_text(yaml.safe_dump(config | {"seed": seed}))
    rows = ({"iter": n, "samples": 24 * n, "train/loss": loss, "time/step": 1 + seed} for n, loss in losses.items())
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def drawn(page, title, method=None):
    """For "mean", "partial" and "band", the points (x, y) of each unbroken piece."""
    parts = {}
    for trace in page.chart(title):
        if trace.get("legendgroup") in ("mean", "partial", "band") and method in (None, trace["meta"]):
            pieces = parts[trace["legendgroup"]] = [[]]
            for x, y in zip(trace["x"], trace["y"], strict=True):
                pieces.append([]) if x is None else pieces[-1].append((x, y))
    return parts


def assert_is_mean_of(frame, line, band):
    mean, deviation = frame.mean(axis=1), frame.std(axis=1)
    assert np.array(line) == pytest.approx(np.array(list(mean.items())), rel=1e-4)
    edges = [*(mean + deviation).items(), *(mean - deviation)[::-1].items()]
    assert np.array(band) == pytest.approx(np.array(edges), rel=1e-4)


def test_the_mean_and_its_band_are_those_of_pandas_however_the_page_is_set(runs, report, tmp_path):
    def frame(method, metric):
        return pd.DataFrame({seed: files.curve(runs / f"{method}{seed}", metric) for seed in range(3)})

    def assert_draws(expected, title="train/loss"):
        parts = drawn(page, title, FAST)
        assert list(parts) == ["band", "mean"]
        assert_is_mean_of(expected, *parts["mean"], *parts["band"])

    page, losses = report(runs), frame("fast", "train/loss")
    assert sorted(page.texts("#methods span")) == [FAST, SLOW] and page.texts("#methods small") == ["n = 3"] * 2
    assert {trace["meta"] for trace in page.chart("val/loss")} == {FAST, SLOW}
    assert_draws(losses)
    assert_draws(frame("fast", "val/loss"), "val/loss")
    assert "one standard deviation" in page.figure("val/loss").text

    slow, parts = frame("slow", "val/loss"), drawn(page, "val/loss", SLOW)
    assert_is_mean_of(slow.loc[:6], *parts["mean"], parts["band"][0])
    assert_is_mean_of(slow.loc[6:, :1], *parts["partial"], parts["band"][1])
    assert "Dotted where only some" in page.figure("val/loss").text
    [dotted] = [trace for trace in page.chart("val/loss") if trace["legendgroup"] == "partial"]
    assert dotted["line"]["dash"] == "dot" and set(dotted["customdata"]) == {"2 of 3"}

    page.click(page.figure("val/loss").find_element("css selector", "[data-title='Download as SVG']"))
    wait_for((tmp_path / "val-loss.svg").exists, "the download")
    picture = (tmp_path / "val-loss.svg").read_text()
    assert f"{SLOW} (n = 3)" in picture and "one standard deviation" in picture

    page.slide("#smoothing", 0.6)
    assert_draws(smooth := losses.ewm(alpha=0.4).mean())
    page.toggle("fast1")
    page.choose("#axis", "samples")
    samples = pd.Series(files.curve(runs / "fast0", "samples"))
    assert_draws(smooth[[0, 2]].set_index(samples))
    assert "2 of 3" in page.texts("#methods small")

    page.click(page.browser.find_element("xpath", f"//ul[@id='methods']//span[.='{SLOW}']"))
    page.choose("#curves", "runs")
    page.browser.refresh()
    assert {trace["meta"] for trace in page.chart("val/loss")} == {"fast0", "fast2"} == set(page.column("run"))
    assert "deviation" not in page.figure("val/loss").text and not page.texts("#methods span")
    assert page.colour("fast0") != page.colour("fast2")


def test_runs_that_log_at_other_points_or_have_a_gap_do_not_make_the_mean_jump(runs, report, tmp_path):
    copy(runs / "fast0", tmp_path / "runs/0", 0, {n: n for n in (0, 2, 4, 6, 8, 10, 12)})
    copy(runs / "fast0", tmp_path / "runs/1", 1, {n: None if n == 9 else n + 100 for n in (0, 3, 6, 9, 12)})
    page = report(tmp_path / "runs")
    parts = drawn(page, "train/loss")
    assert parts["mean"] == [[(n, n + 50) for n in (0, 2, 3, 4, 6)], [(12, 62)]]
    assert parts["partial"] == [[(n, n) for n in (6, 8, 9, 10, 12)]]
    assert page.chart("train/loss")[-1]["x"] == [9]  # its cross

    page.choose("#axis", "time")  # a step of the second run takes two seconds
    times, means = np.transpose(drawn(page, "train/loss")["mean"][0])
    assert times[-1] == 12 and means == pytest.approx((times + times / 2 + 100) / 2)


def test_a_mean_has_all_its_runs_beyond_the_fifty_that_are_drawn_and_long_ones_keep_their_level(runs, report, tmp_path):
    for seed in range(54):
        length = 1500 if seed == 0 else 1000
        copy(runs / "fast0", tmp_path / f"runs/{seed}", seed, {n: seed + n % 5 for n in range(1, length + 1)})
    page = report(tmp_path / "runs")
    parts = drawn(page, "train/loss")
    [line], [alone] = parts["mean"], parts["partial"]
    assert (line[0][0], line[-1][0], alone[-1][0]) == (1, 1000, 1500) and len(line) < 500
    assert [mean for _, mean in line[2:-1]] == pytest.approx([26.5 + 2] * (len(line) - 3))
    assert "averaged over up to 5 iterations" in page.figure("train/loss").text
    page.choose("#curves", "runs")
    assert len(page.chart("train/loss", "data.map(trace => trace.meta)")) == 50


def test_folds_of_unequal_size_are_averaged_epoch_by_epoch_and_end_at_the_tables_figure(tmp_path, report):
    pytest.importorskip("sklearn")
    folders = [tmp_path / f"runs/{fold}" for fold in range(3)]
    for fold, folder in enumerate(folders):
        folds = {"count": 3, "groups": lambda points: np.digitize(range(len(points)), [10, 30]), "fold": fold}
        train = {"batch_size": 10, "epochs": 3, "folds": folds}
        toy.train(folder, train=train, data={"train": {"name": toy.Points, "size": 60, "noise": 0}}, eval={})
    curves = [files.curve(folder, "val/loss") for folder in folders]
    assert sorted(map(max, curves)) == [9, 12, 15]
    page = report(tmp_path / "runs")
    parts = drawn(page, "val/loss")
    by_epoch = pd.DataFrame([list(curve.values()) for curve in curves], columns=[4, 8, 12]).T
    assert list(parts) == ["band", "mean"] and "folds differ in length" in page.figure("val/loss").text
    assert_is_mean_of(by_epoch, *parts["mean"], *parts["band"])
    assert page.texts("#paper th")[-1] == "val/loss (last)"
    assert float(page.texts("#paper td")[-1].split()[0]) == pytest.approx(parts["mean"][0][-1][1], abs=1e-3)


def test_the_papers_table_is_shown_and_copied_as_the_terminal_prints_it(runs, report, capsys):
    from selenium.webdriver import ActionChains, Keys

    def pasted():
        page.run("document.querySelector('main').prepend(document.createElement('textarea'))")
        page.find("textarea").click()
        ActionChains(page.browser).key_down(Keys.CONTROL).send_keys("v").key_up(Keys.CONTROL).perform()
        return page.find("textarea").get_attribute("value")

    page = report(runs)
    assert page.texts("#paper th") == ["note", "n", "val/loss (best)"] and "val/loss (best)" in page.texts("#runs th")
    rows = {
        name: cells for name, *cells in page.each("#paper tbody tr", "[...e.cells].map(c => c.lastChild.textContent)")
    }
    best = pd.Series([min(files.curve(runs / f"fast{seed}", "val/loss").values()) for seed in range(3)])
    figures = list(map(float, re.split(" ± ", rows[NASTY][1])))
    assert figures == pytest.approx([best.mean(), best.std()], abs=1e-3)
    assert (rows[NASTY][0], rows["slow"][0]) == ("3", "2†") and "1 stopped run" in page.find("#paper .note").text

    for form, has_clipboard in (("LaTeX", True), ("Markdown", True), ("LaTeX", False)):
        if not has_clipboard:  # as on a page that is served without HTTPS
            page.run("Object.defineProperty(navigator, 'clipboard', {})")
        page.find(f"[data-copy={form}]").click()
        wait_for(lambda form=form: page.find("#paper output").text.startswith(f"Copied as {form}"), "the copy")
        assert pasted() == samerun(capsys, "runs", runs, f"--{form.lower()}")
