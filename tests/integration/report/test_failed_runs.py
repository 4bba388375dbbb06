"""The page and the table say why a run failed."""

import json
import shlex

import pytest

from tests.support import files, toy
from tests.support.project import sets
from tests.support.tracked import samerun


@pytest.mark.slow
def test_a_run_that_diverged_has_its_cause_and_a_replay_that_works(project, report, capsys, monkeypatch):
    monkeypatch.chdir(project.root)
    assert project.call(*sets(optim__lr=1e37, train__log_every=100), "--out_dir=my runs/a")[0] == 1
    page = report("my runs")
    [cause], command = page.texts(".failure .cause"), page.find(".failure code").text
    iteration = int(command.split()[-1])
    assert cause == f"The loss (fit, size) is not finite at iteration {iteration}." and cause in files.log("my runs/a")
    assert page.column("progress") == [f"{iteration - 1}/12"] and page.chart("train/loss")[-1]["x"] == [iteration]
    assert f"a: {cause}\n  {command}" in samerun(capsys, "runs", "my runs")
    status, out, _ = project.command(*shlex.split(command)[1:])
    assert status == 0 and f"Iteration {iteration}, replayed" in out


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        ("crash@1", "tests.support.toy.Crash: the user's own bug"),
        ("vanish@1", "ank 1"),
        pytest.param("hang", "No progress for", marks=pytest.mark.slow),
    ],
)
def test_the_cause_is_that_of_the_latest_launch_on_any_rank(project, capsys, event, cause):
    assert project.call(*sets(data__train__poison=1, checkpoint__every=1))[0] == 1
    flags = sets(data__train__poison=None, events={9: event}, distributed__timeout=8 if event == "hang" else 180)
    assert project.call("--trainer_mode=train_resume", "--nproc=2", *flags, fork_ranks=True)[0] != 0
    [run] = json.loads(samerun(capsys, "runs", project.root, "--json"))
    assert run["status"] == "failed" and cause in run["cause"]
    assert "replay" not in samerun(capsys, "runs", project.root)


def test_a_run_whose_log_is_gone_and_a_secret_in_an_error(tmp_path, capsys):
    class Leaking(toy.Toy):
        def after_step(self):
            raise toy.Crash("cannot reach postgresql://me:hunter2@db/x \x1b[2J\a")

    toy.train(tmp_path, Leaking)
    listed = samerun(capsys, "runs", tmp_path)
    assert "cannot reach postgresql://me:***@db/x" in listed and "\a" not in listed
    (tmp_path / "train.txt").unlink()
    assert "does not say why" in samerun(capsys, "runs", tmp_path)
