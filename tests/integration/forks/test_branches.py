"""What a run gets of another, when it begins with one of its checkpoints."""

import errno
import json
import os
import shutil

import pytest

from framework.checkpoint import store
from framework.errors import UsageError
from tests.support import files, toy


def branch(parent, iteration, out_dir, **changes):
    trainer = toy.Drawing(toy.config(out_dir, **changes))
    trainer.load_ckpt(str(files.checkpoints(parent)[iteration]))
    trainer.train()


def record(run):
    return json.loads((run / "run.json").read_text())


@pytest.fixture
def parent(tmp_path):
    toy.train(tmp_path / "parent", toy.Drawing, pause_at=4)
    toy.resume(tmp_path / "parent", toy.Drawing)
    return tmp_path / "parent"


def test_it_shares_the_history_up_to_there_and_nothing_that_is_written_again(parent, tmp_path):
    before, fork = files.contents(parent), tmp_path / "fork"
    branch(parent, 8, fork, optim__lr=0.5, pause_at=10)
    toy.resume(fork, toy.Drawing, optim__lr=0.5)
    for iteration, file in files.checkpoints(parent).items():
        if iteration <= 8:
            assert file.samefile(fork / file.relative_to(parent))
    assert not any(file.stat().st_nlink > 1 for file in fork.rglob("*.jsonl"))
    pictures = {file.parts[-3]: file.stat().st_nlink for file in fork.glob("predictions/*/val/picture.png")}
    assert pictures["epc[2]_iter[6]_sap[144]"] == 2 and pictures["epc[3]_iter[9]_sap[216]"] == 1
    assert files.contents(parent) == before
    assert record(fork)["parent"] == {"id": record(parent)["id"], "path": str(parent), "iter": 8}
    assert record(fork)["id"] != record(parent)["id"]
    assert [(launch["iter"], launch["code"]) for launch in record(fork)["launches"]] == [
        (iteration, "1") for iteration in (0, 4, 8, 10)
    ]


def test_it_prunes_its_own_links_and_outlasts_its_parent(parent, tmp_path):
    shutil.copytree(parent, tmp_path / "copy")
    branch(parent, 8, tmp_path / "fork", checkpoint__keep=1, pause_at=10)
    assert 4 not in files.checkpoints(tmp_path / "fork") and 4 in files.checkpoints(parent)
    shutil.rmtree(parent)
    toy.resume(tmp_path / "fork", toy.Drawing, checkpoint__keep=1)
    files.assert_same_bits(files.load(tmp_path / "fork")["model"], files.load(tmp_path / "copy")["model"])
    toy.train(tmp_path / "fork", trainer_mode="train")
    assert "parent" not in record(tmp_path / "fork")


def test_without_links_it_copies_up_to_a_limit(parent, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)
    branch(parent, 12, tmp_path / "all")
    assert files.checkpoints(tmp_path / "all").keys() == files.checkpoints(parent).keys()
    monkeypatch.setattr(store, "_MOST_COPIED", 0)
    branch(parent, 12, tmp_path / "few")
    best = json.loads((parent / "summary.json").read_text())["best"]["iter"]
    assert files.checkpoints(tmp_path / "few").keys() == {best, *list(files.checkpoints(parent))[-2:]}


def test_a_checkpoint_that_is_pruned_meanwhile_leaves_the_folder_as_it_was(parent, tmp_path):
    toy.train(tmp_path / "fork", optim__lr=0.5)
    before = files.contents(tmp_path / "fork")
    trainer = toy.Toy(toy.config(tmp_path / "fork"))
    trainer.load_ckpt(str(origin := files.checkpoints(parent)[8]))
    origin.unlink()
    with pytest.raises(UsageError, match="has just been pruned"):
        trainer.train()
    assert files.contents(tmp_path / "fork") == before


def test_its_mirror_gets_only_what_a_resume_needs_of_the_parent(parent, tmp_path):
    branch(parent, 8, tmp_path / "fork", checkpoint__mirror=f"file://{tmp_path}/mirror")
    names = [file.parent.name for file in tmp_path.glob("mirror/attempts/*/*/epc*/ckpt.pth.tar")]
    assert any("iter[8]" in name for name in names) and not any("iter[4]" in name for name in names)
