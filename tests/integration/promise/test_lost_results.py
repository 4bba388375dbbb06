"""A run writes to its own folder only, and loses neither files nor `--set` values."""

import itertools
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import pytest
import torch

from framework import UsageError
from framework.checkpoint.store import CheckpointStore
from framework.errors import RunFailure
from framework.run_folder.folder import RunFolder
from framework.run_folder.retention import Saved
from framework.tracking.tensorboard import TensorBoardTracker
from framework.tracking.tracker import TrackedRun
from tests.support import files, toy
from tests.support.groups import in_group
from tests.support.parts import need_programs
from tests.support.project import sets
from tests.support.tracked import samerun

RESUME = ("--trainer_mode", "train_resume")


def train_while_replaced(folder, away, moment):
    """At `moment` the folder is renamed or deleted, and a finished run takes its place."""

    class Writing(toy.Toy):
        def eval_step(self, batch):
            values = super().eval_step(batch)
            (self.eval_dir / "picture.txt").touch()
            return values

        def happen(self, now):
            if now == moment and self.rank == 0 and not (folder / "replaced").exists():
                if away:
                    folder.rename(away)
                while folder.exists():  # the tracker's thread may be making its own folder meanwhile
                    shutil.rmtree(folder, ignore_errors=True)
                shutil.copytree(folder.with_name("other"), folder)

    with pytest.raises(RunFailure) as failure:
        toy.train(folder, Writing, checkpoint={"every": 2, "keep": 1}, track="tensorboard")
    return str(failure.value)


def test_tensorboard_never_writes_into_what_has_taken_a_renamed_folders_place(tmp_path):
    pytest.importorskip("tensorboard")
    (tmp_path / "run").mkdir()
    (tracker := TensorBoardTracker()).start(TrackedRun("id", "run", tmp_path / "run", {}, "hash", 0, 0))
    (tmp_path / "run").rename(tmp_path / "old")
    (tmp_path / "run/tensorboard").mkdir(parents=True)
    tracker.log(1, {"train/loss": 0.5}, {})
    tracker.finish({})
    assert not files.contents(tmp_path / "run") and b"train/loss" in b"".join(files.contents(tmp_path / "old").values())


@pytest.mark.parametrize(("processes", "moment"), [(1, 4), (1, "eval 6"), (2, 4)])
def test_a_renamed_run_saves_in_its_own_folder_and_leaves_its_successor_alone(tmp_path, processes, moment):
    pytest.importorskip("tensorboard")
    toy.train(tmp_path / "other", seed=1, track="tensorboard")
    (tmp_path / "other/replaced").touch()
    message = in_group(processes, train_while_replaced, tmp_path / "run", tmp_path / "old", moment)[0]
    assert f"--out_dir {tmp_path / 'old'}" in message
    assert files.contents(tmp_path / "run") == files.contents(tmp_path / "other")
    assert files.summary(tmp_path / "old")["status"] == "stopped"
    in_group(processes, toy.resume, tmp_path / "old", checkpoint={"every": 2, "keep": 1})
    in_group(processes, toy.train, tmp_path / "unbroken")
    files.assert_same_run(tmp_path / "old", tmp_path / "unbroken")


@pytest.mark.parametrize(("call", "number"), [("fsync", 1), ("fsync", 2), ("open", 0), ("open", 1), ("open", 2)])
def test_a_rename_in_the_middle_of_a_save_does_not_fail_it(tmp_path, monkeypatch, call, number):
    original, calls = getattr(os, call), itertools.count()

    def renaming(*args, **kwargs):
        if threading.current_thread().name == "checkpoint" and next(calls) == number:
            (tmp_path / "run").rename(tmp_path / "old")
        return original(*args, **kwargs)

    monkeypatch.setattr(os, call, renaming)
    with pytest.raises(RunFailure, match="folder has moved"):
        toy.train(tmp_path / "run", checkpoint={"every": 2, "keep": 1})
    assert not (tmp_path / "run").exists()
    toy.resume(tmp_path / "old", checkpoint={"every": 2, "keep": 1})
    toy.train(tmp_path / "unbroken")
    files.assert_same_run(tmp_path / "old", tmp_path / "unbroken")


@pytest.mark.parametrize(("method", "name"), [("open", "metrics.jsonl"), ("open", ".summary"), ("replace", ".summary")])
def test_a_rename_in_the_middle_of_writing_metrics_still_ends_with_a_save(tmp_path, monkeypatch, method, name):
    original = getattr(Path, method)

    def renaming(path, *args, **kwargs):
        if path.parent == tmp_path / "run" and path.name.startswith(name):
            path.parent.rename(tmp_path / "old")
        return original(path, *args, **kwargs)

    class Renamed(toy.Toy):
        def after_step(self):
            super().after_step()
            monkeypatch.setattr(Path, method, renaming)

    with pytest.raises(RunFailure, match="folder has moved"):
        toy.train(tmp_path / "run", Renamed)
    summary = files.summary(tmp_path / "old")
    assert summary["status"] == "stopped" and summary["iter"] == max(files.checkpoints(tmp_path / "old"))
    assert list(files.curve(tmp_path / "old", "train/loss")) == list(range(1, summary["iter"] + 1))
    assert not (tmp_path / "run").exists() and not list(tmp_path.glob("old/.*.tmp"))


@pytest.mark.parametrize("call", ["listdir", "access", "unlink", "rmdir"])
def test_pruning_stays_with_a_folder_that_is_renamed_and_replaced_meanwhile(tmp_path, monkeypatch, call):
    names = [f"epc[0]_iter[{n}]_sap[{n}]" for n in (1, 2, 3)]
    inside = ("ckpt.pth.tar", "journal.jsonl", "shards/.metadata", "shards/__0_0.distcp")
    for file in [f"{name}/{file}" for name in names for file in inside] + [f"{names[0]}/notes.txt"]:
        (path := tmp_path / "run" / file).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    shutil.copytree(tmp_path / "run", tmp_path / "successor")
    original, before = getattr(os, call), files.contents(tmp_path / "successor")

    def renaming(*args, **kwargs):
        monkeypatch.undo()
        (tmp_path / "run").rename(tmp_path / "old"), (tmp_path / "successor").rename(tmp_path / "run")
        return original(*args, **kwargs)

    with (folder := RunFolder(tmp_path / "run")).followed():
        monkeypatch.setattr(os, call, renaming)
        CheckpointStore(folder).prune(1, Saved(names[2], protected=()))
    assert files.contents(tmp_path / "run") == before
    assert sorted(path.name for path in (tmp_path / "old").iterdir()) == [names[0], names[2]]
    assert [path.name for path in (tmp_path / "old" / names[0]).iterdir()] == ["notes.txt"]
    assert files.contents(tmp_path / "old" / names[2]) == files.contents(tmp_path / "run" / names[2])


def test_a_deleted_run_leaves_its_successor_alone(tmp_path):
    pytest.importorskip("tensorboard")
    toy.train(tmp_path / "other", seed=1)
    assert "has been deleted" in in_group(1, train_while_replaced, tmp_path / "run", None, 1)[0]
    assert files.contents(tmp_path / "run") == files.contents(tmp_path / "other")


def start_afresh_within(limit, folder):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    with pytest.raises((UsageError, OSError), match="File too large"):
        toy.train(folder, note="long " * 30_000)


@pytest.mark.parametrize("limit", [2_000, 100_000], ids=["found by the check", "found after the move"])
def test_a_fresh_start_that_cannot_write_leaves_the_run_in_place(tmp_path, limit):
    toy.train(tmp_path, events={5: "SIGTERM"})
    before = files.contents(tmp_path)
    in_group(1, start_afresh_within, limit, tmp_path)
    assert files.contents(tmp_path) == before


@pytest.fixture
def disk(tmp_path):
    """With room for a run's copy of its code, which has every test module that this process has imported."""
    need_programs("mount", root=True)
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], check=False).returncode:
        pytest.skip("cannot mount a tmpfs")
    yield disk
    subprocess.run(["umount", disk], check=True)


def fill(disk, free=0):
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - free))


@pytest.mark.parametrize("free", [0, 200_000], ids=["full", "too small for a checkpoint"])
def test_a_full_disk_at_launch_is_one_message(project, disk, free):
    assert project.call("--out_dir", disk)[0] == 0
    fill(disk, free)
    before = files.contents(disk)
    status, _, error = project.call("--out_dir", disk, *sets(model__width=10_000))
    assert (status, len(error.splitlines()), "There is no room" in error) == (2, 1, True), error
    assert files.contents(disk) == before


@pytest.mark.parametrize("free", [0, 4096])
def test_a_disk_that_fills_up_during_training_is_named_as_the_cause(tmp_path, disk, capsys, free):
    class Filling(toy.Toy):
        def after_step(self):
            super().after_step()
            if self.num_iterations == 7:
                fill(disk, free)

    mirror = {"checkpoint__mirror": f"file://{tmp_path}/mirror"}
    toy.train(disk / "run", pause_at=6, **mirror)
    with pytest.raises((RunFailure, OSError), match="No space left"):
        toy.resume(disk / "run", Filling, **mirror)
    (disk / "filler").unlink()
    capsys.readouterr()
    listing = samerun(capsys, "runs", disk)
    assert "failed" in listing and re.search("disk was full|No space left", listing) and "kill" not in listing
    toy.resume(disk / "run", **mirror), toy.train(tmp_path / "unbroken")
    files.assert_same_run(disk / "run", tmp_path / "unbroken")
    assert "disk_full" not in files.summary(disk / "run")


def test_a_dead_run_on_a_full_disk_is_not_said_to_be_killed(disk, capsys):
    (disk / "summary.json").write_text('{"status": "running"}')  # as where nothing can be overwritten any more
    assert "It was killed" in samerun(capsys, "runs", disk)
    fill(disk)
    listing = samerun(capsys, "runs", disk)
    assert "Its disk is full" in listing and "kill" not in listing


def test_a_resume_with_no_checkpoint_points_to_the_earlier_attempt(tmp_path):
    toy.train(tmp_path)
    toy.train(tmp_path, events={1: "crash"})
    toy.resume(tmp_path)
    assert f"trainer.load_ckpt('{tmp_path}/attempts/1/epc[4]_iter[12]" in files.log(tmp_path)


class Scripted(toy.Toy):
    def eval_step(self, batch):
        return {"loss": float(self.configs["scores"][self.num_iterations - 1])}


def test_going_back_past_a_pruned_best_takes_the_best_that_is_on_disk(tmp_path):
    changes = {"train__iters": 6, "eval__every": 1, "checkpoint": {"every": 1, "keep": 4}}
    toy.train(tmp_path, Scripted, scores=[1, 4, 3, 5, 0.5, 7], **changes)
    trainer = Scripted(toy.config(tmp_path, scores=[1, 4, 3, 5, 6, 7], **changes))
    trainer.load_ckpt(str(files.checkpoints(tmp_path)[4]))
    trainer.train()
    best = files.summary(tmp_path)["best"]
    assert (best["iter"], best["metrics"], (tmp_path / best["checkpoint"]).exists()) == (3, {"val/loss": 3}, True)
    assert "that of iteration 1, is no longer on disk" in files.log(tmp_path)


def test_a_second_evaluation_keeps_its_files_apart(tmp_path):
    class Appending(toy.Toy):
        def eval_step(self, batch):
            with (self.eval_dir / "rows").open("a") as file:
                file.write("row\n" * len(batch["x"]))

    for _ in range(2):
        Appending(toy.config(tmp_path)).evaluate()
    assert {name: len(text.split()) for name, text in files.contents(tmp_path / "eval_predictions").items()} == {
        "iter[0]_sap[0]/val/rows": 25,
        "earlier/iter[0]_sap[0]/1/val/rows": 25,
    }


def rate(project):
    return files.load(project.folder)["config"]["optim"]["lr"]


@pytest.mark.parametrize("version", [1, 2])
def test_going_back_leaves_later_set_values_behind(project, version):
    project.call(*sets(optim__lr=0.01, model__width=8), "--pause_at", 4)
    project.call(*RESUME, *sets(optim__lr=5.0, train__precision="bf16"))
    file = files.checkpoints(project.folder)[4]
    if version == 1:
        torch.save({key: value for key, value in torch.load(file).items() if key != "overrides"} | {"format": 1}, file)
    status, output, _ = project.call("--resume_from", file)
    assert (status, rate(project), "precision" in files.load(project.folder)["config"]["train"]) == (0, 0.01, False)
    assert "saved without them: --set optim.lr=5.0 --set train.precision='bf16'" in output


def test_set_values_outlive_run_json_but_secrets_stay_out_of_checkpoints(project):
    project.call(*sets(optim__lr=0.01, api_key="hunter2"), "--pause_at", 2)
    assert project.call(*RESUME, "--pause_at", 4)[0] == 0
    assert "api_key='hunter2'" in json.loads((project.folder / "run.json").read_text())["overrides"]
    assert b"hunter2" not in files.checkpoints(project.folder)[4].read_bytes()
    (project.folder / "run.json").unlink()
    status, _, error = project.call(*RESUME)
    assert (status, "Give --set api_key=... again" in error) == (2, True)
    assert (project.call(*RESUME, *sets(api_key="hunter2"))[0], rate(project)) == (0, 0.01)
