"""Saves by the clock, and the cuts of a step on fewer processes."""

import pytest
import torch

from framework.config.settings import CheckpointSettings
from framework.run_folder.retention import Saved
from tests.support import files, toy
from tests.support.groups import in_group
from tests.support.natural import Plain, train
from tests.support.tracked import samerun

EVERY_STEP = {"checkpoint__backup_every": "0.001s", "nap": 0.002, "eval": False}


def test_by_default_no_more_than_a_quarter_of_an_hour_is_at_stake():
    assert CheckpointSettings().backup_every.amount == 15 * 60


def test_only_the_newest_backup_stays_and_it_pushes_no_other_checkpoint_out(tmp_path, capsys):
    changes = EVERY_STEP | {"checkpoint__keep": 2, "checkpoint__mirror": f"file://{tmp_path}/mirror"}
    toy.train(tmp_path / "unbroken", eval=False)
    toy.train(run := tmp_path / "run", events={11: "crash"}, **changes)
    assert list(files.checkpoints(run)) == [4, 8, 10]
    toy.resume(run, **changes)
    assert list(files.checkpoints(run)) == [8, 12] and "at iteration 10." in files.log(run)
    assert {path.parent.name.split("_")[1] for path in tmp_path.glob("mirror/**/ckpt.pth.tar")} == {
        "iter[8]",
        "iter[12]",
    }
    files.assert_same_run(run, tmp_path / "unbroken")
    assert "12/12" in samerun(capsys, "runs", f"file://{tmp_path}/mirror")


def test_a_backup_that_is_the_best_stays():
    names = [f"epc[0]_iter[{n}]_sap[{n}]" for n in range(1, 6)]
    assert Saved(names[4], protected=[names[1]], backups=names[1:]).kept(names, None) == [names[4], names[1], names[0]]


def leg(folder, pause_at, trainer_class=Plain):
    train(folder, trainer_class, pause_at=pause_at, optim={"name": "SGD", "lr": 0.1})


def test_fewer_processes_keep_the_cuts_and_more_are_given_work(tmp_path, project):
    in_group(2, leg, tmp_path / "unbroken", None)
    in_group(2, leg, moved := tmp_path / "moved", 3)
    leg(moved, 5), leg(moved, 7)
    torch.testing.assert_close(files.curve(moved, "train/loss")[7], files.curve(tmp_path / "unbroken", "train/loss")[7])
    assert files.log(moved).count("keeps its 2 micro-batches") == 2
    in_group(3, leg, moved, None)
    assert "cut anew, into 3 micro-batch(es) in place of 2, because 1 process(es) would stand idle" in files.log(moved)
    assert files.deviations(moved) == []


class Spanning(Plain):
    loss_spans_batch = True


@pytest.mark.slow
def test_a_loss_that_spans_the_batch_is_cut_anew(tmp_path):
    in_group(2, leg, tmp_path, 3, Spanning)
    leg(tmp_path, None, Spanning)
    assert "cut anew, into 1 micro-batch(es) in place of 2, because the trainer declares" in files.log(tmp_path)


@pytest.mark.slow
def test_a_replay_has_the_cuts_that_the_launch_kept(project):
    flags = ["--set=checkpoint.every=None", "--set=eval=false"]
    assert project.call(*flags, "--nproc=2", "--pause_at=3", fork_ranks=True)[0] == 0
    assert project.call(*flags)[0] == 0
    status, output, _ = project.command("replay", project.folder, "--iter=6")
    assert status == 0 and "the logged one, to the last bit" in output
