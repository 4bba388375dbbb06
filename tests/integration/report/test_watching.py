"""A tab that follows `samerun report --watch`."""

import json
import os
import shutil
import signal

import pytest

from tests.support import toy
from tests.support.browser import Page
from tests.support.project import wait_for
from tests.support.toy import Drawing

pytestmark = pytest.mark.slow


def watch(project, browser):
    file = project.root / "report.html"
    job = project.fork("report", "--watch", "--interval=0.2", "--output", file, project.root / "runs")
    wait_for(file.with_suffix(".html.js").exists, "the first page")
    return job, Page(browser, file)


def set_seconds_a_step(run, seconds):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    rows = [row | {"time/step": seconds} if "time/step" in row else row for row in rows]
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_the_readers_choices_outlast_new_names_and_a_new_unit_of_time(project, browser):
    runs, later = project.root / "runs", project.root / "later"
    for name, lr in {"a": 0.01, "b": 0.02}.items():
        toy.train(runs / "first" / name, Drawing, optim__lr=lr)
        set_seconds_a_step(runs / "first" / name, 10)
    toy.train(later / "a", optim__lr=0.03)
    set_seconds_a_step(later / "a", 100)
    _, page = watch(project, browser)
    page.toggle("a")
    page.slide(".gallery[data-run=b] input", 1)
    page.choose("#axis", "time")
    page.zoom("train/loss")
    before = page.chart("train/loss", "layout.xaxis")

    shutil.move(later, runs)
    page.wait_for(lambda: page.texts("h1") == ["3 runs"], "the new run")
    after = page.chart("train/loss", "layout.xaxis")
    assert (before["title"]["text"], after["title"]["text"]) == ("seconds of training", "minutes of training")
    assert [60 * end for end in after["range"]] == pytest.approx(before["range"])
    assert sorted(page.column("run")) == ["first/b", "later/a"]
    assert page.each(".frame", "e.dataset.iter") == ["6"]


def test_the_tab_says_when_the_command_is_frozen_or_killed(project, browser):
    def says(words):
        page.wait_for(lambda: words in "".join(page.texts("#watching")), words)

    toy.train(project.root / "runs/a", train__iters=1)
    job, page = watch(project, browser)
    says("follows the runs")
    job.process.send_signal(signal.SIGSTOP)
    says("may be out of date")
    job.process.send_signal(signal.SIGCONT)
    says("follows the runs")
    page.run("longestLook = 1")
    os.mkfifo(project.root / "pipe")  # reading it hangs, as on a mount that has gone
    (project.root / "pipe").replace(project.root / "runs/a/summary.json")
    says("has been reading the runs")
    job.process.kill()
    says("has been silent")
    browser.get("about:blank")
    page = Page(browser, project.root / "report.html")
    assert "follows the runs" not in page.find("#watching").text
    says("may be out of date")
