"""`samerun study`, with real trials."""

import json
import os
import pty
import shlex
import shutil
from contextlib import suppress

import pytest

from tests.support import files, toy
from tests.support.project import TOY, wait_for
from tests.support.searches import HELD, LOSS, Search

GRID = LOSS + "method: grid\nparameters:\n  optim.lr: {values: [1e-4, 0.05]}\n  model.width: {values: [4, 8]}\n"


@pytest.fixture
def study(project, capsys):
    return Search(project, capsys).write(GRID)


def test_each_trial_is_the_run_that_its_config_gives_and_the_best_is_ready_to_run(study, project):
    assert "4 finished" in study.run("--workers=2", "--set=api_key=hunter2")
    rows = study.rows()
    assert list(rows[0])[:6] == ["trial", "state", "params_hash", "optim.lr", "model.width", "val/loss"]
    assert [(row["optim.lr"], row["model.width"]) for row in rows] == [
        (lr, w) for lr in ("0.0001", "0.05") for w in "48"
    ]
    toy.train(project.root / "alone", optim__lr=0.05, model__width=4)
    files.assert_same_run(study.folder / "trial-2", project.root / "alone")
    summary = files.summary(study.folder / "trial-2")
    assert {name: float(rows[2][name]) for name in ("val/loss", "val/accuracy")} == summary["best"]["metrics"]
    assert (rows[2]["params_hash"], rows[2]["parameter_count"]) == (summary["params_hash"], "68")

    best = min(rows, key=lambda row: float(row["val/loss"]))["trial"]
    assert f"(trial {best}," in study.run("--best")
    project.config, written = study.folder / "best/best.py", project.config
    assert project.call()[0] == 0 and "hunter2" not in project.config.read_text()
    files.assert_same_run(study.folder / "best", study.folder / f"trial-{best}")

    project.config, before = written, files.contents(study.folder / "trial-0")
    study.write(GRID.replace("[4, 8]", "[2, 4, 8.0]")).run("--set=api_key=hunter2")
    assert study.column("model.width")[4:] == ["2", "2"] and files.contents(study.folder / "trial-0") == before
    study.write(GRID.replace("val/loss", "train/loss"))
    assert "scored to minimize val/loss" in study.run("--set=api_key=hunter2", status=2)


def test_a_dry_run_writes_nothing_and_its_commands_are_the_trials(study, project):
    lines = study.run("--dry_run").splitlines()
    assert "4 points" in lines[0] and len(lines) == 2 + 4 and not (project.folder / "studies").exists()
    study.run("--count=1")
    later = study.run("--dry_run").splitlines()
    assert "1 finished" in later[1] and later[2:] == lines[3:]
    assert project.call(*shlex.split(lines[3])[4:])[0] == 0
    study.run("--count=1")
    files.assert_same_run(study.folder / "by-hand/trial-1", study.folder / "trial-1")


def test_experiments_with_repeats_are_ranked_by_their_mean(study):
    study.write("experiment_group: ablation\nrepeats: [5, 6]\nexperiments:\n- {}\n- optim: {lr: 1e-5}\n")
    out = study.run("--workers=2")
    assert [(row["optim.lr"], row["seed"]) for row in study.rows()] == [(lr, s) for lr in ("", "1e-05") for s in "56"]
    assert len(set(study.column("params_hash"))) == 2
    assert f"val/loss {sum(map(float, study.column('val/loss')[:2])) / 2:.5g}, the mean of 2 seeds" in out


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (("optim.lr", "optim.learning_rate"), "no key optim.learning_rate"),
        (("optim.lr", "lr"), "Did you mean optim.lr?"),
        (("model.width", "model.widht"), "Did you mean model.width?"),
        (("model.width", "data.train.nois"), "Did you mean data.train.noise?"),
        (("model.width", "train.batchsize"), "Did you mean 'batch_size'?"),
        (("model.width", "train.precision"), "train.precision cannot be 4"),
        (("val/loss", "test_loss"), "fits nothing that the runs log, such as val/accuracy, val/loss"),
        (("{values: [4, 8]}", "{min: 8, max: 4}"), "above its max"),
    ],
)
def test_a_mistake_is_refused_before_any_trial(study, project, change, words):
    assert words in study.write(GRID.replace(*change)).run(status=2)
    assert not (project.folder / "studies").exists()


def test_a_key_with_a_dot_in_its_name_is_not_called_a_misspelling_of_itself(study, project):
    project.write_config(TOY + "trainer_configs['scales'] = {'body.0': 1}")
    refusal = study.write(GRID.replace("model.width", "scales.body.0")).run(status=2)
    assert "holds a dot" in refusal and "vary scales as a whole" in refusal and "Did you mean" not in refusal


CRASHING = LOSS + "method: grid\nparameters:\n  events: {values: [{}, {2: crash}, {3: SIGKILL}, {99: crash}]}\n"


def test_failures_are_recorded_and_the_rest_go_on(study):
    study.write(CRASHING).run("--set=events={}")
    assert study.column("state") == ["finished", "failed", "failed", "finished"]
    assert study.column("error")[1:3] == ["tests.support.toy.Crash: the user's own bug", "It was ended by signal 9."]
    study.run("--set=events={}")
    assert len(study.rows()) == 4
    assert "the user's own bug" in study.run("--set=events={}", "--retry_failed", "--strict", status=1)
    assert study.column("state")[4:] == ["failed"]


def test_it_stops_early_if_nothing_works_and_then_skips_no_point(study):
    assert "No trial has worked" in study.run("--set=events={1: 'crash'}", status=1)
    assert study.column("state") == ["failed"] * 3
    study.run("--workers=2")
    assert len({(row["optim.lr"], row["model.width"]) for row in study.rows() if row["state"] == "finished"}) == 4


def test_a_second_command_gets_past_first_points_that_really_fail(study):
    study.write(CRASHING.replace("{}, {2: crash}, {3: SIGKILL}", "{1: crash}, {2: crash}, {3: crash}"))
    study.run("--set=events={}", status=1)
    study.run("--set=events={}")
    assert study.column("state") == ["failed"] * 6 + ["finished"]


@pytest.mark.slow
def test_quick_failures_do_not_stop_a_slow_first_trial(study, project):
    project.write_config(HELD)
    hold = project.write("hold 5", "")
    study.write(CRASHING.replace("SIGKILL", "crash").replace("99", "4"))
    job = study.start("--set=events={}", "--workers=2")
    wait_for(lambda: study.column("state") == ["running"] + ["failed"] * 3, "the failures")
    hold.unlink()
    assert job.wait().status == 0 and study.column("state")[0] == "finished"


def test_the_best_follows_the_default_monitor_and_keeps_its_own_overrides(study):
    second = "- optim.scheduler: {name: StepLR, step_size: 3}\n  optim.lr: 1e-6\n"
    study.write(f"experiments:\n- optim.scheduler: cosine\n{second}")
    study.run("--count=1", "--set=eval.monitor=None", "--set=train.iters=15")
    study.run("--set=train.iters=12", "--accept_deviation")
    assert study.column("iter") == ["15", "12"] and "val/loss" in study.run("--best")
    assert "'train.iters': 15" in (study.folder / "best/best.py").read_text()


def test_reaching_the_target_ends_it(study):
    study.write(GRID.replace("minimize", "minimize, target: 50")).run()
    assert study.column("state") == ["finished"]


def test_a_pruned_trial_stops_on_all_its_ranks(study, project):
    endless = "  - {optim.lr: 1e-7, train.iters: 1000000}\n"
    study.write(f"{LOSS}early_terminate: {{type: hyperband, min_iter: 3}}\nexperiments:\n  - {{}}\n{endless}")
    study.run("--nproc=2")
    assert study.column("state") == ["finished", "pruned"] and "2 x CPU" in files.log(study.folder / "trial-1")
    assert files.summary(study.folder / "trial-1")["status"] == "stopped" and 9 <= int(study.column("iter")[1]) < 10**6


LEAKY = """
import builtins, os
if hasattr(builtins, "left_behind") or "LEFT_BEHIND" in os.environ:
    raise SystemExit("state has leaked")
builtins.left_behind = os.environ["LEFT_BEHIND"] = "1"
"""


def test_no_state_leaks_between_trials(study, project):
    project.write_config(TOY + LEAKY)
    study.run("--count=2")
    assert study.column("state") == ["finished"] * 2


@pytest.mark.slow
def test_a_terminal_shows_a_live_table_and_another_halts_it(study, project):
    project.write_config(HELD)
    hold = project.write("hold 5", "")
    ours, theirs = pty.openpty()
    job, shown = study.start(stdout=theirs, env={"TERM": "xterm"}), bytearray()
    os.close(theirs)

    def shows(words):
        with suppress(OSError):
            shown.extend(os.read(ours, 65536))
        return words in shown

    wait_for(lambda: shows(b"Trials: 1 running"), "the table")
    study.run("--halt")
    wait_for(lambda: shows(b"Halting"), "the order")
    hold.unlink()
    wait_for(lambda: shows(b"Results:") and job.process.poll() is not None, "the end")
    os.close(ours)
    assert job.wait().status == 0 and study.column("state") == ["finished"]


NASTY = "=<b>%{y}"


def test_a_study_that_has_lost_its_database_or_is_newer_is_left_alone(study):
    study.run("--count=1")
    shutil.move(study.folder / "study.db", study.folder / "elsewhere.db")
    assert "trial-0 is unknown to the database" in study.run(status=2)
    record = json.loads((study.folder / "study.json").read_text())
    (study.folder / "study.json").write_text(json.dumps(record | {"format": 2}))
    assert "Upgrade" in study.run(status=2)
