"""A sweep file's own name for the metric, and `--metric`."""

import json

import pytest

from framework.cli.main import main
from tests.support import files
from tests.support.project import TOY
from tests.support.searches import Search

SWEEP = "method: grid\ncount: 4\nmetric: {name: %s, goal: %s}\nparameters:\n  optim.lr: {values: [0.1, 0.01, 0.03]}\n"


@pytest.fixture
def study(project, capsys):
    return Search(project, capsys)


def said(search, *flags):
    search.capsys.readouterr()
    assert main(list(map(str, (*search.arguments, *flags)))) == 0
    return search.capsys.readouterr()


def subclass(project, body):
    project.write_config(f'{TOY}\n@register_task("toy")\nclass Own(Toy):\n    {body}\n')


@pytest.mark.slow
def test_a_matched_name_scores_the_trials_and_is_kept(study, project):
    study.write(SWEEP % ("val_acc", "maximize"))
    out, err = said(study, "--dry_run")
    assert "val_acc is taken as val/accuracy" in err
    assert all(line.startswith(("#", "samerun run")) for line in out.splitlines()) and "val/accuracy" in out
    assert [path.name for path in project.folder.iterdir() if path.name != "__pycache__"] == [project.config.name]
    study.run("--count=1")
    assert files.summary(study.folder / "trial-0")["monitor"] == "val/accuracy"
    assert float(study.column("val/accuracy")[0]) == max(files.curve(study.folder / "trial-0", "val/accuracy").values())
    subclass(project, "def derive_metrics(self, metrics): return {'acc': 0}")
    assert "taken as val/accuracy, as in an earlier command" in said(study, "--dry_run", "--accept_deviation").err


@pytest.mark.slow
def test_an_ambiguous_name_needs_the_flag_once(study):
    study.write(SWEEP % ("loss", "minimize"))
    assert "may be train/loss or val/loss. Choose one with --metric" in study.run(status=2)
    assert not study.folder.exists()
    study.run("--count=1", "--metric=train/loss")
    for flags in (["--count=1"], ["--dry_run"]):
        assert "scored to minimize train/loss" in study.run("--metric=val/loss", *flags, status=2)
    study.run("--count=1")
    lowest = [min(files.curve(study.folder / f"trial-{n}", "train/loss").values()) for n in (0, 1)]
    assert list(map(float, study.column("train/loss"))) == lowest


def test_a_name_that_the_runs_log_keeps_its_meaning(study, project):
    subclass(project, "def derive_metrics(self, metrics): return {'acc': 0}")
    out, err = said(study.write(SWEEP % ("val/acc", "maximize")), "--dry_run")
    assert "taken as" not in err and "val/accuracy" not in out and "val/acc" in out


def test_a_trainer_that_needs_a_gpu_gets_by_with_the_flag(study, project):
    subclass(project, "def build_model(self): raise RuntimeError('no CUDA here')")
    refusal = study.write(SWEEP % ("val_loss", "minimize")).run("--dry_run", status=2)
    assert "--metric val/loss" in refusal and "no CUDA here" in refusal
    assert "3 points" in study.run("--dry_run", "--metric=val/loss")


def test_the_flag_never_turns_the_goal_around_unseen(study):
    assert "'goal: maximize'" in study.write(SWEEP % ("loss", "minimize")).run("--metric=val/accuracy", status=2)
    study.write("method: bayes\nparameters: {optim.lr: {value: 0.1}}")
    assert "will maximize val/accuracy" in said(study, "--dry_run", "--metric=val/accuracy").err


@pytest.mark.slow
def test_a_population_keeps_its_metric(project, capsys):
    pbt = Search(project, capsys, "pbt")
    pbt.write("metric: {name: loss}\npopulation: 2\ninterval: 12\nparameters: {optim.lr: {min: 0.01, max: 0.1}}")
    assert ": val/loss" in pbt.run("--metric=valid_loss")
    assert json.loads((pbt.folder / "best_schedule.json").read_text())["metric"] == "val/loss"
    assert "loss is taken as val/loss" in said(pbt, "-p", "1").err
    assert "is scored by val/loss" in pbt.run("-p", "1", "--metric=train/loss", status=2)


@pytest.mark.slow
def test_without_a_goal_the_name_decides(study, project, capsys):
    without_goal = SWEEP.replace(", goal: %s", "")
    study.write(without_goal % "val/accuracy").run("--count=1")
    assert json.loads((study.folder / "study.json").read_text())["metric"]["goal"] == "maximize"
    assert float(study.column("val/accuracy")[0]) == max(files.curve(study.folder / "trial-0", "val/accuracy").values())
    for name in ("val/length", "val/exact_match"):
        assert "Add 'goal: maximize' or" in study.write(without_goal % name).run("--dry_run", status=2)

    pbt = Search(project, capsys, "pbt")
    pbt.write("metric: {name: val/accuracy}\npopulation: 2\ninterval: 12\nparameters: {optim.lr: {values: [0, 0.05]}}")
    pbt.run()
    history = json.loads((pbt.folder / "history.json").read_text())
    best = max(history["turns"], key=lambda turn: turn["score"])
    assert (history["goal"], history["winner"]) == ("maximize", best["member"])


def test_a_study_keeps_its_goal_where_the_file_and_the_name_give_none(study, project):
    subclass(project, "def derive_metrics(self, metrics): return {'gap': metrics['loss']}")
    study.write(SWEEP % ("val/gap", "minimize")).run("--count=1")
    assert "eval.mode=" in study.write(SWEEP.replace(", goal: %s", "") % "val/gap").run("--dry_run")
    assert json.loads((study.folder / "study.json").read_text())["metric"]["goal"] == "minimize"
