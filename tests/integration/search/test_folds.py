"""A study of a config with folds."""

import json
import random

import pytest

from framework.search.algorithms.planning import Trial
from framework.search.results.table import Results
from framework.search.specs.study_file import Metric
from tests.support import files

metrics = pytest.importorskip("sklearn.metrics")
splitters = pytest.importorskip("sklearn.model_selection")
pd = pytest.importorskip("pandas")

CONFIG = """
trainer_configs = {
    "model": {"name": "Linear", "in_features": 2, "out_features": 2},
    "data": {"train": {"name": "table", "path": "visits.csv", "inputs": ["a", "b"], "targets": "sick"}},
    "optim": {"lr": 0.3},
    "train": {"batch_size": 8, "epochs": 3, "folds": {"count": 3, "groups": "patient"}},
}
"""
PAPER = "metric: {name: val/accuracy}\nexperiments:\n  - {optim.lr: 1e-4}\n  - {optim.lr: 0.3}\nrepeats: 2\n"


@pytest.fixture
def study(project):
    pytest.importorskip("optuna"), pytest.importorskip("pyarrow")
    draw = random.Random(0)
    rows = [{"patient": f"p{draw.randrange(14)}", "a": draw.gauss(0, 1), "b": draw.gauss(0, 1)} for _ in range(60)]
    pd.DataFrame([row | {"sick": int(row["a"] + draw.gauss(0, 1) < 0)} for row in rows]).to_csv(
        project.root / "visits.csv"
    )
    project.write_config(CONFIG, task="classification")

    def run(text, *flags, status=0, name="study"):
        file = ["--study_file", project.write("paper.yaml", text)] if text else []
        ended, said, error = project.command(name, "--config_file", project.config, *file, *flags)
        assert ended == status, said + error
        return said + error

    return run


@pytest.mark.slow
def test_every_fold_is_run_and_the_out_of_fold_rows_give_the_studys_scores(project, study):
    said, folder = study(PAPER, "--workers=2"), project.folder / "studies/paper"
    results, visits = pd.read_csv(folder / "results.csv"), pd.read_csv(project.root / "visits.csv")
    by_rate = results.groupby("optim.lr")["val/accuracy"].mean()
    assert len(results.drop_duplicates(["optim.lr", "seed", "train.folds.fold"])) == 12 and by_rate.idxmax() == 0.3
    assert (
        f"{by_rate.max():.5g}, the mean of 3 folds and 2 seeds at their last evaluation (trials 6 to 11, optim" in said
    )
    summaries = [files.summary(folder / f"trial-{number}") for number in range(12)]
    assert results["val/accuracy"].tolist() == pytest.approx([s["last"]["val/accuracy"] for s in summaries])
    assert any(s["best"]["metrics"]["val/accuracy"] > s["last"]["val/accuracy"] for s in summaries)
    assert len({s["params_hash"] for s in summaries}) == 2 and "fold'" not in (folder / "best/best.py").read_text()

    assert "out_of_fold/trial-6.jsonl" in study(PAPER, "--predict")
    rows = pd.read_json(folder / "out_of_fold/trial-6.jsonl", lines=True)
    assert rows["index"].tolist() == sorted([*range(60)] * 2)
    folds = [held_out.tolist() for _, held_out in splitters.GroupKFold(3).split(visits, groups=visits["patient"])]
    scores = results[results["optim.lr"] == 0.3].set_index(["seed", "train.folds.fold"])["val/accuracy"]
    for (seed, fold), part in rows.groupby(["seed", "fold"]):
        assert part["index"].tolist() == folds[fold]
        assert metrics.accuracy_score(visits["sick"][folds[fold]], part["class"]) == pytest.approx(scores[seed, fold])
    assert "These are: 6, 0" in study(PAPER, "--predict=40", status=2)

    status, said, error = project.command("run", "--config_file", folder / "best/best.py", "--set=train.folds=None")
    assert status == 0 and "An epoch has 60 samples" in said + error


@pytest.mark.slow
def test_folds_need_no_study_file_and_one_fold_is_no_winner(project, study):
    assert "No setting has finished" in study(None, "--predict", status=2)
    assert "Best:" not in study(None, "--count=2")
    assert "the mean of 3 folds at their last evaluation (trials 0 to 2)" in study(None)
    assert json.loads((project.folder / "studies/folds/study.json").read_text())["folds"] == 3
    assert "two cuts cannot be averaged" in study(None, "--set=train.folds.count=4", "--accept_deviation", status=2)


@pytest.mark.slow
def test_a_training_set_whose_order_follows_the_seed_stops_the_study(project, study):
    own = """
import pandas, torch
from samerun import register_task
from samerun.tasks.classification import ClassificationTrainer

@register_task("classification")
class Shuffling(ClassificationTrainer):
    def build_train_data(self):
        rows = pandas.read_csv("visits.csv").sample(frac=1, random_state=self.configs.get("seed", 0))
        return [(torch.tensor([row.a, row.b]), row.sick) for row in rows.itertuples()]
"""
    project.write_config(own + CONFIG.replace('"count": 3, "groups": "patient"', '"count": 2'), task="classification")
    assert "Trials 0 and 2 have other samples in their folds" in study("repeats: 2", status=1)


def test_a_study_of_criteria_must_name_its_metric(study):
    criteria = "experiments:\n  - {criterion: CrossEntropyLoss}\n  - {criterion: MultiMarginLoss}\n"
    assert "another meaning in each trial" in study(criteria, "--dry_run", status=2)
    assert "6 trials" in study(criteria + "metric: {name: val/accuracy}", "--dry_run")


def test_a_cap_counts_all_the_folds_of_a_trial_as_one(study):
    said = study("method: random\nrun_cap: 2\nparameters:\n  optim.lr: {min: 0.1, max: 0.5}", "--dry_run")
    commands = [line.partition("optim.lr=")[2].split(" --set ") for line in said.splitlines() if "optim.lr=" in line]
    assert [fold for _, fold in commands] == [f"train.folds.fold={n}" for n in (0, 1, 2)] * 2
    assert len({rate for rate, _ in commands}) == 2 and "with 3 folds each: 6 trials" in said


def test_searches_that_would_rank_single_folds_are_refused(study):
    assert "cannot be a parameter" in study("method: grid\nparameters:\n  train.folds.fold: {values: [0, 1]}", status=2)
    population = "metric: {name: val/loss}\npopulation: 2\ninterval: 2\nparameters:\n  optim.lr: {min: 0.1, max: 0.5}"
    assert "cannot average over train.folds" in study(population, status=2, name="pbt")


def test_a_seed_that_lacks_a_fold_does_not_count():
    scores = {("a", 0): [0.5, 0.7], ("a", 1): [0.1, None], ("b", 0): [0.99, None]}
    runs = [
        ({"x": x, "seed": seed, "train.folds.fold": n}, s) for (x, seed), of in scores.items() for n, s in enumerate(of)
    ]
    trials = [Trial(n, values, "finished" if s else "failed", s) for n, (values, s) in enumerate(runs)]
    best = Results(trials, Metric(name="val/accuracy", goal="maximize"), folds=2).best
    assert (best.score, best.numbers) == (pytest.approx(0.6), [0, 1])
