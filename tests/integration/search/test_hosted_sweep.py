"""`--wandb_sweep`: W&B's real client, against a stand-in for its server."""

import json

import pytest

from tests.support import files, toy
from tests.support.project import wait_for
from tests.support.searches import SAMERUN
from tests.support.wandb_server import Sweep, serving

pytest.importorskip("wandb")

CONFIG = "method: grid\nparameters:\n  optim.lr: {values: [0.01, 0.03, 0.05]}\n  train.iters: {values: [12, 1000000]}\n"
POINTS = [{"optim.lr": 0.01}, {"optim.lr": 0.03, "train.iters": 10**6, "nap": 0.1}, {"optim.lr": 0.05}]


@pytest.mark.slow
def test_agents_take_runs_report_them_and_obey_a_stop(project):
    sweep = Sweep(CONFIG + "metric: {name: val_loss, goal: minimize}\n", POINTS)
    with serving(sweep, project.root / "wandb") as env:

        def start(path, *flags):
            return project.spawn(
                [*SAMERUN, "study", "--config_file", project.config, "--wandb_sweep", path, *flags], env=env
            )

        assert "W&B gives no sweep" in start("lab/cells/absent").ends_with(2).err
        job = start("lab/cells/abc123", "--count=2", "--workers=2", "--metric=val/loss")
        wait_for(lambda: sweep.history["run1"] or job.process.poll() is not None, "the long run")
        sweep.to_stop.add("run1")
        assert "0 runs so far, of 3" in job.ends_with(0).out and len(sweep.left) == 1
        sweep.left.clear()
        later = start("lab/cells/abc123").ends_with(0)  # with none left to run
        assert "3 runs so far" in later.out and "val_loss is taken as val/loss" in later.err

    marks = project.folder.glob("studies/wandb-abc123/*/sweep.json")
    folders = {json.loads(file.read_text())["run"]: file.parent for file in marks}
    toy.train(project.root / "alone", optim__lr=0.01)
    files.assert_same_run(folders["run0"], project.root / "alone")
    sent = {row["_step"]: row["val/loss"] for row in sweep.history["run0"] if "val/loss" in row}
    assert sent == files.curve(folders["run0"], "val/loss") and sweep.runs["run0"]["sweep"] == "abc123"
    assert sent == {row["_step"]: row["val_loss"] for row in sweep.history["run0"] if "val_loss" in row}
    assert files.summary(folders["run1"])["status"] == "stopped"


@pytest.mark.slow
def test_a_sweep_that_would_minimize_an_accuracy_is_refused(project):
    with serving(Sweep(CONFIG + "metric: {name: val/accuracy}\n", POINTS), project.root / "wandb") as env:
        command = [*SAMERUN, "study", "--config_file", project.config, "--wandb_sweep", "lab/cells/abc123"]
        assert "would look for the lowest val/accuracy" in project.spawn(command, env=env).ends_with(2).err
