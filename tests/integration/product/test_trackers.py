"""Trackers get what metrics.jsonl has, once, and cannot harm a run."""

import json
import threading
from importlib.util import find_spec

import pytest

from framework import Tracker, UsageError
from framework.tracking import relay
from tests.support import files, toy, tracked
from tests.support.groups import in_group
from tests.support.project import TOY, have_ended, sets, wait_for

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
SECRET = "hunter" + str(2)  # in two parts, because a run keeps a copy of this file
WITH_TEST = {"data__evaluate__test": {"name": "tests.support.toy.Points", "size": 17}}


class Notebook(Tracker):
    def __init__(self, file):
        self.file = file

    def start(self, run):
        self.write(id=run.id)

    def log(self, iteration, values, images):
        self.write(iter=iteration, values=values, images=list(images))

    def finish(self, summary):
        self.write(summary=summary)

    def write(self, **row):
        with self.file.open("a") as file:
            file.write(json.dumps(row) + "\n")


def noted(file, key):
    return [row for row in map(json.loads, file.read_text().splitlines()) if key in row]


def at_best(folder, name):
    """`name` at the lowest val/loss so far, by iteration."""
    losses, values = files.curve(folder, "val/loss"), files.curve(folder, name)
    return {now: values[min((i for i in losses if i <= now), key=losses.get)] for now in losses}


def test_a_users_tracker_gets_each_iteration_once_across_stops(tmp_path):
    folder, notes = tmp_path / "run", tmp_path / "notes"
    changes = {"track": {"name": Notebook, "file": notes}, "optim__lr": 0.8, **WITH_TEST}
    for events, status in (({2: "crash"}, 1), ({"eval 6": "SIGTERM"}, 143), ({11: "crash"}, 1), ({}, 0)):
        assert toy.resume(folder, toy.Drawing, events=events, **changes) == status
    rows = {row["iter"]: row for row in noted(notes, "iter")}
    assert [row["iter"] for row in noted(notes, "iter")] == list(range(1, 13))
    for name in ("train/loss", "train/lr", "val/loss"):
        assert {i: row["values"][name] for i, row in rows.items() if name in row["values"]} == files.curve(folder, name)
    expected = at_best(folder, "test/loss")
    assert {i: rows[i]["values"]["best/test/loss"] for i in expected} == expected != files.curve(folder, "test/loss")
    assert rows[6]["images"] == ["test/picture", "val/picture"] and "time/step" in rows[6]["values"]
    assert [row["summary"]["status"] for row in noted(notes, "summary")] == ["failed", "stopped", "failed", "finished"]
    assert len({row["id"] for row in noted(notes, "id")}) == 1

    toy.train(folder, **changes)
    assert len({row["id"] for row in noted(notes, "id")}) == 2 and len(noted(notes, "iter")) == 24


def test_only_rank_zero_tracks_and_a_finished_run_can_be_sent_later(tmp_path):
    toy.train(tmp_path / "run")
    in_group(2, toy.resume, tmp_path / "run", track=[{"name": Notebook, "file": tmp_path / "notes"}])
    assert [row["iter"] for row in noted(tmp_path / "notes", "iter")] == list(range(1, 13))


@pytest.mark.parametrize("method", ["start", "log", "finish"])
def test_a_failing_tracker_warns_once_and_the_others_go_on(tmp_path, method):
    broken = type("Broken", (Tracker,), {method: lambda *_: 1 / 0})
    assert toy.train(tmp_path / "run", track=[broken, Notebook(tmp_path / "notes")]) == 0
    assert files.log(tmp_path / "run").count("The tracker Broken failed with ZeroDivisionError") == 1
    assert len(noted(tmp_path / "notes", "iter")) == 12


def test_a_stalled_tracker_holds_nothing_up(tmp_path, monkeypatch):
    class Stalled(Tracker):
        def start(self, run):
            entered.set()
            release.wait()

    class Patient(toy.Toy):
        def after_step(self):
            entered.wait()

    entered, release = threading.Event(), threading.Event()
    monkeypatch.setattr(relay, "_STALL", 0)
    try:
        assert toy.train(tmp_path, Patient, track=Stalled, distributed__timeout=0.2) == 0
    finally:
        release.set()
    assert files.log(tmp_path).count("The tracker") == files.log(tmp_path).count("Stalled has not answered") == 1


@pytest.mark.parametrize(
    ("track", "message"), [("tensorbord", "Did you mean 'tensorboard'"), (["collections.Counter"], "samerun.Tracker")]
)
def test_a_mistake_in_track(tmp_path, track, message):
    with pytest.raises(UsageError, match=message):
        toy.train(tmp_path, track=track)


@pytest.mark.slow
def test_tensorboard_and_wandb_have_one_curve_after_a_kill(project):
    if not (find_spec("tensorboard") and find_spec("wandb")):
        pytest.skip("tensorboard and wandb are not both installed")
    project.write_config(TOY + "from tests.support.toy import Drawing\nregister_task('toy')(Drawing)")
    track = ["tensorboard", {"name": "wandb", "project": "cells", "entity": "lab"}]
    env = OFFLINE | {name: str(project.root) for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")}
    # Long enough to fill blocks of W&B's file, and killed long after its last checkpoint.
    changes = sets(
        track=track, notes__api_key=SECRET, train__iters=150, checkpoint__every=50, eval__every=25, **WITH_TEST
    )
    job, marks = project.start(*changes, *sets(events={140: "hang"}), env=env), project.folder / ".tracked"
    wait_for(lambda: [json.loads(file.read_text())["iter"] for file in marks.glob("*.json")] == [139] * 2, "trackers")
    processes = job.descendants()
    job.end()
    wait_for(lambda: have_ended(processes), "W&B's own process to end")
    assert 0 < len(tracked.wandb_offline(project.folder)["history"]) <= 139
    project.run("--trainer_mode=train_resume", *sets(events={}), env=env)

    folder, summary = project.folder, files.summary(project.folder)
    events, stored = tracked.tensorboard_events(folder), tracked.wandb_offline(folder)
    curves = {name: files.curve(folder, name) for name in ("train/loss", "train/lr", "val/accuracy")}
    for name, curve in (curves | {"best/test/loss": at_best(folder, "test/loss")}).items():
        assert [event.step for event in events.Scalars(name)] == list(curve)
        assert [event.value for event in events.Scalars(name)] == pytest.approx(list(curve.values()))
        assert [(row["_step"], row[name]) for row in stored["history"] if name in row] == list(curve.items())
    assert [event.step for event in events.Images("val/picture")] == list(curves["val/accuracy"])
    assert "lr: 0.02" in str(events.Tensors("config/text_summary")[-1])
    assert len(list(folder.glob("wandb/offline-run-*/files/media/images/val/*.png"))) >= 6
    assert len({(run.run_id, run.project, run.entity) for run in stored["runs"]}) == 1
    assert (stored["runs"][0].project, stored["runs"][0].entity, stored["config"]["optim"]["lr"]) == (
        "cells",
        "lab",
        0.02,
    )
    assert stored["summary"]["params_hash"] == summary["params_hash"] and stored["summary"]["time/epoch"] > 0
    for name in ("val/loss", "test/loss"):
        assert stored["summary"][f"best/{name}"] == summary["best"]["metrics"][name]
    assert [name for name, data in files.contents(folder).items() if SECRET.encode() in data] == ["run.json"]


OWN_RUN = """
import wandb
theirs = wandb.init(id="theirs", dir="theirs", reinit={reinit!r})
Toy.after_step = lambda self: theirs.log({{"mine": self.num_iterations}})

@__import__("atexit").register
def go_on_with_it():
    theirs.log({{"mine": 0}})
    assert wandb.run is (theirs if {reinit!r} == "default" else None)
    theirs.finish()
"""


@pytest.mark.slow
@pytest.mark.parametrize("reinit", ["default", "create_new"])
def test_a_wandb_run_that_the_user_began_stays_theirs(project, reinit):
    pytest.importorskip("wandb")
    project.write_config(TOY + OWN_RUN.format(reinit=reinit))
    (project.root / "theirs").mkdir()
    env = OFFLINE | {name: str(project.root) for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")}
    assert "Traceback" not in project.run(*sets(track="wandb"), env=env).err
    theirs, ours = (tracked.wandb_offline(folder)["history"] for folder in (project.root / "theirs", project.folder))
    assert [row.get("mine") for row in theirs] == [*range(1, 13), 0] and not any("train/loss" in row for row in theirs)
    assert {row["_step"]: row["train/loss"] for row in ours} == files.curve(project.folder, "train/loss")
