"""Forks and stages, in the table and on the curves."""

import json
import shutil

import pytest

from tests.callbacks.test_skip_spikes import SKIPPING, Spiking
from tests.support import files, staged, toy
from tests.support.tracked import samerun

NASTY = "<b>%{x}"


def branch(parent, iteration, out_dir, **changes):
    trainer = toy.Toy(toy.config(out_dir, **changes))
    trainer.load_ckpt(str(files.checkpoints(parent)[iteration]))
    trainer.train()


@pytest.fixture
def runs(tmp_path):
    toy.train(tmp_path / "runs" / NASTY, pause_at=2)
    toy.resume(tmp_path / "runs" / NASTY)
    branch(tmp_path / "runs" / NASTY, 4, tmp_path / "runs/child", optim__lr=0.1)
    branch(tmp_path / "runs/child", 8, tmp_path / "runs/grandchild", optim__lr=0.2)
    return tmp_path / "runs"


def drawn(page, title, run):
    """The iterations on its line, and its marks."""
    line, *marks = (trace for trace in page.chart(title) if trace["meta"] == run)
    shown = [(x, text) for mark in marks for x, y, text in zip(mark["x"], mark["y"], mark["text"], strict=True) if y]
    return [x for x, y in zip(line["x"], line["y"], strict=True) if y is not None], shown


def test_the_table_names_each_parent_also_once_it_has_moved_or_gone(runs, capsys):
    def family(*flags):
        listed = json.loads(samerun(capsys, "runs", runs, "--json", *flags))
        return {run["path"].rpartition("/")[2]: (run.get("parent"), run.get("forked_at")) for run in listed}

    assert family() == {NASTY: (None, None), "child": (NASTY, 4), "grandchild": ("child", 8)}
    (runs / NASTY).rename(runs / "base")
    assert "base at 4" in samerun(capsys, "runs", runs) and list(family("--filter=parent=base")) == ["child"]
    shutil.rmtree(runs / "child")
    assert family()["grandchild"] == (str(runs / "child"), 8)


@pytest.mark.slow
def test_a_forks_curve_leaves_that_of_the_nearest_ancestor_who_is_shown(runs, report):
    page = report(runs)
    assert drawn(page, "train/loss", NASTY) == (list(range(1, 13)), [(2, "resumed")])
    assert drawn(page, "train/loss", "child") == (list(range(4, 13)), [(4, "forked from &lt;b&gt;%&#123;x}")])
    assert drawn(page, "val/loss", "grandchild")[0] == [6, 9, 12]
    page.slide("#smoothing", 0.6)
    parent, child = ([t for t in page.chart("train/loss") if t["meta"] == run][1] for run in (NASTY, "child"))
    assert child["y"][:4] == [None, None, None, parent["y"][3]]
    page.slide("#smoothing", 0)
    page.toggle("child")
    assert drawn(page, "train/loss", "grandchild")[0] == list(range(4, 13))
    page.toggle(NASTY)
    assert drawn(page, "train/loss", "grandchild") == (list(range(1, 13)), [(8, "forked from child")])


@pytest.mark.slow
def test_a_change_of_stage_is_marked_and_is_no_resume(tmp_path, report):
    staged.train(tmp_path / "run", pause_at=7)
    staged.resume(tmp_path / "run")
    _, marks = drawn(report(tmp_path / "run"), "train/loss", "run")
    assert marks == [(5, "stage 1 begins"), (7, "resumed"), (10, "stage 2 begins")]


@pytest.mark.slow
def test_a_skipped_spike_is_marked(tmp_path, report):
    toy.train(tmp_path / "run", Spiking, spikes=[9], **SKIPPING)
    assert drawn(report(tmp_path / "run"), "train/loss", "run")[1] == [(9, "skipped a spike")]
