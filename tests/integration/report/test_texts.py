"""The report's texts, in a real browser."""

import json
import sys

import pytest

from tests.support import files, toy
from tests.support.browser import Page, chromium
from tests.support.project import wait_for
from tests.support.texts import SHOWN, Hostile

pytestmark = pytest.mark.slow


def of(name, part):
    return f".gallery[data-id='run {name}'] {part}"


def append(run, name, tables):
    """Lines as docs/reference/run-files.md describes them."""
    (folder := run / "predictions/train").mkdir(parents=True, exist_ok=True)
    with (folder / f"{name}.text.jsonl").open("a") as file:
        for iteration, rows in tables:
            print(json.dumps({"format": 1, "iter": iteration, "samples": 24 * iteration, "rows": rows}), file=file)


def test_what_a_model_wrote_stays_text_and_each_name_can_be_stepped_through(tmp_path, report):
    toy.train(tmp_path / "run", Hostile)
    page, best = report(tmp_path / "run"), files.summary(tmp_path / "run")["best"]["iter"]
    assert page.texts("h2")[:3] == ["Runs", "Main curves", "Texts"] and page.browser.title == "Samerun report"
    assert page.texts(of("train/odd 答", "th")) == ["<b>answer", "reward"]
    assert page.each(of("train/odd 答", "td"), "e.innerText") == [SHOWN, "nan", "fine", "0.5"]  # as it is laid out
    assert page.each(".text td", "e.childElementCount") == [0] * 7

    assert page.texts(of("val/answers", "output")) == [f"evaluation at iteration {best}, the best"]
    assert page.texts(of("val/answers", "td")) == [f"at {best}"]
    assert page.texts(of("train/answers", "td"))[0] == "12"
    page.slide(of("train/answers", "input"), 4)
    page.browser.refresh()
    assert page.texts(of("train/answers", "td"))[0] == "5"
    assert page.texts(".gallery output")[1:] == ["training at iteration 5", "training at iteration 10"]
    page.toggle("run")
    assert page.texts(".gallery") == []


def test_the_page_stays_small_and_says_what_it_leaves_out(tmp_path, report):
    toy.train(run := tmp_path / "run", train__iters=1)
    report(run)
    without = (tmp_path / "report.html").stat().st_size
    append(run, "often", ((n, [{"step": n}]) for n in range(1, 100_001)))
    append(run, "large", ((n, [{"answer": f"first {'<' * 5000} last"}] * 100) for n in range(1, 31)))
    with (run / "predictions/train/often.text.jsonl").open("a") as torn:
        torn.write('{"format": 1, "iter": 100001')
    (run / "predictions/train/newer.text.jsonl").write_text('{"format": 2, "iter": 1}\n')
    page = report(run)
    assert (tmp_path / "report.html").stat().st_size - without < 2**23

    steps = page.run(
        "return [...document.querySelectorAll(arguments[0])].map(e => +e.textContent)", of("train/often", "td")
    )
    assert len(steps) == 24 and (steps[0], steps[-1]) == (1, 100_000) and 45_000 < steps[11] < 55_000
    frames, rows = page.texts(of("train/large", "p"))
    assert frames.startswith("These are 24 of the iterations") and rows == "These are the first 64 of 100 rows."
    cell = page.texts(of("train/large", "td"))[0]
    assert cell.startswith("first <<") and "characters left out" in cell and cell.endswith("<< last")
    assert "train/newer of run cannot be shown" in page.find("main").text


def test_a_tab_that_watches_gets_new_texts(project):
    from selenium.common import WebDriverException

    def shows(text):
        try:
            return page.texts(".text td") == [text]
        except WebDriverException:  # it is loading
            return False

    toy.train(run := project.root / "run", train__iters=2)
    append(run, "notes", [(1, [{"text": "one"}])])
    file = project.root / "report.html"
    project.spawn([sys.executable, "-m", "samerun", "report", "--watch", "--interval=0.2", "--output", file, run])
    wait_for(file.with_suffix(".html.js").exists, "the first page")
    with chromium() as browser:
        page = Page(browser, file)
        assert shows("one")
        append(run, "notes", [(2, [{"text": "two"}])])
        wait_for(lambda: shows("two"), "the new text")
