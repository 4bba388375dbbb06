"""A real MLflow server gets one run for each of ours, with each step once, and cannot harm the training."""

import json
import os
import random
import re
import shutil
import signal
import sqlite3
import time
from contextlib import closing

import psutil
import pytest
import yaml

from framework import UsageError
from framework.tracking import relay
from tests.support import files, mlflow_server, staged, toy
from tests.support.project import TOY, have_ended, sets, wait_for
from tests.support.servers import Link
from tests.support.texts import SHOWN, Hostile

pytestmark = pytest.mark.slow

SECRET = "hunter" + str(2)  # in two parts, because a run keeps a copy of this file
ODD_NAMES = ["ndcg@10", "a+b", "a*b", "../up//", "答", "x" * 300, "recall@5", "recall_at_5"]


@pytest.fixture(scope="module")
def server():
    with mlflow_server.serving() as serving:
        yield serving


def mlflow_processes():
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in children if "mlflow_process" in str(child.cmdline())]


def assert_has_curves(run, folder):
    for name in ("train/loss", "train/lr", "val/accuracy"):
        assert run.curve(name) == list(files.curve(folder, name).items())


def test_one_curve_after_a_kill_and_a_resume_on_a_new_disk(server, project):
    project.write_config(TOY + "from tests.support.toy import Drawing\nregister_task('toy')(Drawing)", name="killed")
    folder, env = project.folder, {"MLFLOW_TRACKING_URI": server.url.replace("//", f"//lab:{SECRET}@")}
    changes = sets(track="mlflow", train__iters=150, checkpoint__every=50, eval__every=25)
    changes += sets(checkpoint__mirror=f"file://{project.root}/mirror")
    command = ["run", "--config_file", project.config, *changes]
    job = project.fork(*command, *sets(events={140: "hang"}), env=env | {"MLFLOW_EXPERIMENT_NAME": "cells"})
    wait_for(lambda: [run.tags.get("samerun.iter") for run in server.runs_of(folder)] == ["139"], "step 139")
    processes, output = job.descendants(), "".join(job.read())
    os.kill(job.pid, signal.SIGKILL)
    wait_for(lambda: have_ended(processes), "MLflow's process to end")
    (killed,) = server.runs_of(folder)
    assert killed.info["experiment_id"] != "0" and f"/runs/{killed.id}" in output

    config = project.config.read_text()
    shutil.rmtree(folder)
    project.write_config(config, name="killed")
    job = project.fork(*command, "--trainer_mode=train_resume", *sets(events={}), env=env).ends_with(0)
    (run,) = server.runs_of(folder)
    assert (run.id, run.status, run.tags["samerun.status"]) == (killed.id, "FINISHED", "finished")
    assert json.loads((folder / "run.json").read_text())["launches"][-1]["iter"] in (50, 100)
    assert_has_curves(run, folder)
    assert run.metrics["best/val/loss"] == min(files.curve(folder, "val/loss").values())
    pictures = [re.match(r"images/val.picture.step.(\d+).*png", file) for file in run.files("images")]
    assert sorted(int(match[1]) for match in pictures if match) == list(range(25, 151, 25))
    assert (run.params["optim.lr"], yaml.safe_load(run.read("config.yaml"))["optim"]["lr"]) == ("0.02", 0.02)
    stored = [*files.contents(folder).values(), *files.contents(server.home).values()]
    assert not any(SECRET.encode() in data for data in stored) and SECRET not in output + job.out + job.err


def test_stages_statuses_and_a_config_that_changes(server, project):
    class Watching(toy.Toy):
        def after_step(self):
            if self.num_iterations == 9:
                wait_for(lambda: [run.status for run in server.runs_of(folder)] == ["RUNNING"], "the resume to show")
            if self.num_iterations == 12:  # a crash leaves little time
                wait_for(lambda: int(server.runs_of(folder)[0].tags["samerun.iter"]) >= 10, "the tracker to catch up")
            if self.num_iterations == 7:  # as a scheduler signals every process of the job
                (client,) = mlflow_processes()
                assert client.environ()["MLFLOW_DISABLE_TELEMETRY"] == "true"
                client.terminate()
            super().after_step()

    folder = project.root / "staged"
    track = {"name": "mlflow", "tracking_uri": server.url, "experiment_name": "stages", "tags": {"team": 3}}
    changes = {"track": track, "trainer": Watching}
    assert staged.train(folder, events={7: "SIGTERM"}, **changes) == 143
    (run,) = server.runs_of(folder)
    assert (run.status, run.tags["samerun.status"], run.tags["team"]) == ("KILLED", "stopped", "3")

    assert staged.resume(folder, events={12: "crash"}, checkpoint__every=1, **changes) == 1
    (run,) = server.runs_of(folder)
    assert (run.status, run.params["checkpoint.every"], run.tags["changed.checkpoint.every"]) == ("FAILED", "4", "1")

    assert staged.resume(folder, **changes) == 0
    (run,) = server.runs_of(folder)
    assert run.status == "FINISHED" and [tag for tag in run.tags if tag.startswith("changed.")] == ["changed.events.7"]
    assert run.params["train.stages.1.optim.lr"] == "0.01"
    assert run.curve("stage") == list(enumerate([0] * 5 + [1] * 5 + [2] * 4, 1))
    assert_has_curves(run, folder)
    assert "The tracker" not in files.log(folder)


def test_a_server_that_comes_and_goes_changes_no_bit(server, project):
    class Disturbed(toy.Drawing):
        def after_step(self):
            super().after_step()
            before = random.getstate()
            if self.num_iterations == 2:
                wait_for(lambda: "cannot reach its server" in files.log(folder), "the warning")
                link.mend()
                wait_for(lambda: [run.tags.get("samerun.iter") for run in server.runs_of(folder)] == ["1"], "step 1")
                link.cut()
            elif self.num_iterations == 8:
                time.sleep(0.5)  # while it tries in vain
                link.mend()
            assert random.getstate() == before

    folder = project.root / "disturbed"
    with Link(server.url) as link, pytest.MonkeyPatch.context() as patch:
        patch.setattr(relay, "_BETWEEN_TRIES", 0.05)
        patch.setattr(relay, "_BETWEEN_BATCHES", 0.05)
        link.cut()
        track = {"name": "mlflow", "tracking_uri": link.url.replace("//", f"//lab:{SECRET}@")}
        assert toy.train(folder, Disturbed, track=track) == 0
    toy.train(project.root / "plain", toy.Drawing)
    assert files.curve(folder, "train/loss") == files.curve(project.root / "plain", "train/loss")
    (run,) = server.runs_of(folder)
    assert_has_curves(run, folder)
    assert run.status == "FINISHED" and len(run.files("images")) == 2 * 4  # each has a thumbnail
    assert files.log(folder).count("The tracker") == 1 and SECRET not in files.log(folder) + str(run.params)


def test_a_server_that_hangs_holds_up_no_stop_and_gets_the_run_later(server, project):
    folder = project.root / "hung"
    with Link(server.url) as link:
        link.allowance = 0
        track = {"name": "mlflow", "tracking_uri": link.url}
        assert toy.train(folder, track=track, events={5: "SIGTERM"}, distributed__timeout=1) == 143
    assert "did not finish within" in files.log(folder) and not server.runs_of(folder) and not mlflow_processes()

    # As if it had been killed before its first checkpoint, when the server had stored only a part of a request.
    for checkpoint in folder.glob("epc*"):
        shutil.rmtree(checkpoint)
    experiment = server.post("experiments/create", name="job", artifact_location="/dev/null/closed")["experiment_id"]
    tags = [{"key": "samerun.id", "value": json.loads((folder / "run.json").read_text())["id"]}]
    name = f"{folder.parent.name}/{folder.name}"
    begun = server.post("runs/create", experiment_id=experiment, run_name=name, tags=tags)["run"]["info"]["run_id"]
    server.post("runs/log-metric", run_id=begun, key="train/lr", value=0.01, step=1, timestamp=1)
    assert toy.resume(folder, track=track | {"tracking_uri": server.url, "experiment_name": "job"}) == 0
    (run,) = server.runs_of(folder)
    assert (run.id, run.params["optim.lr"]) == (begun, "0.02")
    assert_has_curves(run, folder)
    assert files.log(folder).count("artifact store did not take a file") == 1


def test_odd_names_texts_and_a_deleted_run(server, project):
    class Odd(Hostile):
        def after_step(self):
            super().after_step()
            for number, name in enumerate(ODD_NAMES):
                self.log(name, number)
            for number in range(1100 if self.num_iterations == 2 else 0):
                self.log(f"many/{number}", number)
            self.log("undefined", float("nan") if self.num_iterations > 1 else 1)

    folder, track = project.root / "odd", {"name": "mlflow", "tracking_uri": server.url}
    notes = {"a(b)": "\x00", "long": "x" * 7000} | {f"n{number}": number for number in range(150)}
    changes = {"track": track, "train__iters": 6, "notes": notes}
    assert toy.train(folder, Odd, **changes) == 0
    (first,) = server.runs_of(folder)
    assert_has_curves(first, folder)
    known = files.rows(folder)[0].keys() - {f"train/{name}" for name in ODD_NAMES}
    odd = {name: value for name, value in first.metrics.items() if name.startswith("train/") and name not in known}
    assert sorted(value for name, value in odd.items() if "many/" not in name) == list(range(len(ODD_NAMES)))
    assert (odd["train/ndcg_at_10"], odd["train/答"], len(odd)) == (0, 4, len(ODD_NAMES) + 1100)
    assert first.curve("train/undefined") == [(1, 1)]
    assert len([key for key in first.params if key.startswith("notes.")]) == len(notes)
    tables = [table["path"] for table in json.loads(first.tags["mlflow.loggedArtifacts"])]
    (table,) = (json.loads(first.read(path)) for path in tables if "odd" in path and path.endswith("05.json"))
    assert table == {"columns": ["<b>answer", "reward"], "data": [[SHOWN, "nan"], ["fine", 0.5]]}

    server.post("runs/delete", run_id=first.id)
    experiment = server.post("experiments/create", name="pipeline")["experiment_id"]
    parent = server.post("runs/create", experiment_id=experiment)["run"]["info"]["run_id"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_RUN_ID", parent)
        assert toy.resume(folder, Odd, **changes) == 0
    (second,) = server.runs_of(folder)
    assert (second.tags["mlflow.parentRunId"], second.info["experiment_id"]) == (parent, experiment)
    assert_has_curves(second, folder)

    server.post("experiments/delete", experiment_id=experiment)
    assert toy.resume(folder, Odd, **changes | {"track": track | {"experiment_name": "pipeline"}}) == 0
    assert "The experiment pipeline was deleted" in files.log(folder) and not server.runs_of(folder)


def test_with_a_database_and_no_server(tmp_path, monkeypatch):
    pytest.importorskip("alembic")
    monkeypatch.chdir(tmp_path)  # where the pictures go
    folder, track = tmp_path / "run", {"name": "mlflow", "tracking_uri": f"sqlite:///{tmp_path}/runs.db"}
    assert toy.train(folder, toy.Drawing, track=track, train__iters=6) == 0
    assert toy.resume(folder, toy.Drawing, track=track) == 0
    with closing(sqlite3.connect(tmp_path / "runs.db")) as database:
        assert database.execute("select status from runs").fetchall() == [("FINISHED",)]
        curve = database.execute("select step, value from metrics where key = 'train/loss' order by step").fetchall()
    assert curve == list(files.curve(folder, "train/loss").items())
    assert len(list(tmp_path.glob("mlruns/0/*/artifacts/images/*.png"))) == len(files.curve(folder, "val/loss"))


def test_runs_that_make_the_default_store_at_once_all_reach_it(project):
    command = ["run", "--config_file", project.config, "--set=track=mlflow"]
    for job in [project.fork(*command, f"--out_dir=run {number}") for number in range(3)]:
        assert "warning" not in job.ends_with(0).err
    with closing(sqlite3.connect(project.root / "mlflow.db")) as database:
        assert database.execute("select status from runs").fetchall() == [("FINISHED",)] * 3


def test_a_pod_needs_a_uri(project):
    assert "may vanish with this pod" in project.run("--set=track=mlflow", env={"PET_NNODES": "1"}, status=2).err


def test_a_uri_with_no_scheme_is_refused_before_training(tmp_path):
    with pytest.raises(UsageError, match="Give one like http://HOST:5000"):
        toy.train(tmp_path, track={"name": "mlflow", "tracking_uri": "localhost:5000"})
    assert not (tmp_path / "metrics.jsonl").exists()
