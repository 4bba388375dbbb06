"""What the tables say of runs that were really trained, resumed, or never began."""

import json

import numpy as np
import pytest
import yaml

import framework
from tests.support import files, toy
from tests.support.project import TOY, sets
from tests.support.tracked import samerun

pytestmark = pytest.mark.slow


class Other(toy.Toy):
    heat = 50.0


def groups(capsys, folder):
    return {row["name"]: row for row in json.loads(samerun(capsys, "runs", folder, "--group", "--json"))}


def test_two_trainer_classes_of_one_script(tmp_path, capsys):
    for seed in range(2):
        for trainer in (toy.Toy, Other):
            toy.train(tmp_path / f"{trainer.__name__}{seed}", trainer, seed=seed, train__iters=3)
    assert {name: row["count"] for name, row in groups(capsys, tmp_path).items()} == {"Toy": 2, "Other": 2}


def test_two_config_files_with_equal_dicts_and_a_comment_between_the_seeds(project, capsys):
    for name, heat in {"cool": 1, "hot": 50}.items():
        for seed in range(2):
            project.write_config(f"{TOY}\nToy.heat = {heat}  # seed {seed}\n", name=name)
            assert project.call(f"--out_dir=runs/{name}{seed}", *sets(seed=seed, train__iters=3))[0] == 0
    found = groups(capsys, project.root / "runs")
    assert {name: row["count"] for name, row in found.items()} == {"cool": 2, "hot": 2}
    losses = [files.summary(project.root / f"runs/hot{seed}")["best"]["metrics"]["val/loss"] for seed in range(2)]
    assert found["hot"]["val/loss"] == pytest.approx(sum(losses) / 2)


def test_a_rate_that_was_changed_at_a_resume(tmp_path, capsys):
    toy.train(tmp_path / "changed", pause_at=4)
    toy.resume(tmp_path / "changed", optim__lr=0.005, train__log_every=2)
    assert "0.02 → 0.005 at 4" in samerun(capsys, "runs", tmp_path)
    (run,) = json.loads(samerun(capsys, "runs", tmp_path, "--json"))
    assert run["changes"] == [{"iteration": 4, "key": "optim.lr", "before": "0.02", "after": "0.005"}]

    toy.train(tmp_path / "always", optim__lr=0.005, seed=1)
    toy.train(tmp_path / "resumed", optim__lr=0.005, seed=2, pause_at=4)
    toy.resume(tmp_path / "resumed", optim__lr=0.005, seed=2)
    counts = {name: row["count"] for name, row in groups(capsys, tmp_path).items()}
    assert counts == {"optim.lr=0.005": 2, "optim.lr=0.02 → 0.005 at 4": 1}
    pytest.importorskip("pandas")
    assert framework.read_runs(tmp_path)["changes"].dropna().tolist() == ["optim.lr: 0.02 → 0.005 at 4"]


def test_going_back_undoes_a_change(project, capsys):
    assert project.call("--pause_at=4")[0] == 0
    (first,) = project.folder.glob("epc*iter?4?_*")
    assert project.call("--trainer_mode=train_resume", "--pause_at=8", *sets(optim__lr=0.5))[0] == 0
    assert "0.02 → 0.5 at 4" in samerun(capsys, "runs", project.root)
    assert project.call("--resume_from", first, *sets(optim__lr=0.02))[0] == 0
    assert "→" not in samerun(capsys, "runs", project.root)


def test_runs_that_never_began_to_train(project, capsys):
    assert project.call("--out_dir=runs/good", *sets(train__iters=3))[0] == 0
    assert project.call("--out_dir=runs/refused", *sets(train__batch_size=-1))[0] == 2
    project.write_config(f"{TOY}\nToy.build_model = lambda self: 1 / 0\n")
    assert project.call("--out_dir=runs/broken")[0] == 1
    project.write("runs/data/train.txt", "a dataset's list of files")
    runs = project.root / "runs"
    listed = {run["path"].rpartition("/")[2]: run for run in json.loads(samerun(capsys, "runs", runs, "--json"))}
    assert {name: run["status"] for name, run in listed.items()} == {
        "good": "finished",
        "broken": "failed",
        "refused": "failed",
    }
    assert "ZeroDivisionError" in listed["broken"]["cause"] and "before it began" in listed["refused"]["cause"]
    assert "optim.lr" not in samerun(capsys, "runs", runs)
    assert "No row has broken, refused" in samerun(capsys, "runs", runs, "--latex")
    pytest.importorskip("plotly")
    page = samerun(capsys, "report", runs, "--output=-")
    assert "ZeroDivisionError: division by zero" in page


CLINIC = """
from torch import nn

def mlp(width):
    return nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 2))

trainer_configs = {
    "model": {"name": mlp, "width": 1},
    "data": {"train": {"name": "table", "path": "visits.csv", "inputs": ["a", "b"], "targets": "sick"}},
    "optim": {"lr": 0.1},
    "train": {"batch_size": 16, "epochs": 6, "folds": {"count": 3, "groups": "patient"}},
}
"""
PAPER = "metric: {name: val/accuracy}\nexperiments: [{model.width: 1}, {model.width: 16}]\nrepeats: 3\n"


def test_from_a_config_and_a_study_file_to_a_papers_table(project, capsys):
    pandas, stats = pytest.importorskip("pandas"), pytest.importorskip("scipy.stats")
    for module in ("optuna", "pyarrow", "sklearn"):
        pytest.importorskip(module)
    visits = pandas.DataFrame(np.random.default_rng(0).normal(size=(96, 2)), columns=["a", "b"])
    visits = visits.assign(patient=visits.index // 3, sick=(visits.a * visits.b > 0).astype(int))
    visits.to_csv(project.root / "visits.csv", index=False)
    project.write_config(CLINIC, task="classification")
    study = project.write("paper.yaml", PAPER)
    status, _, error = project.command("study", "--config_file", project.config, "--study_file", study)
    assert status == 0, error

    rows = []
    for file in project.folder.glob("studies/paper/*/config_train.yaml"):
        config, curve = yaml.safe_load(file.read_text()), files.curve(file.parent, "val/accuracy")
        rows.append([config["model"]["width"], config["seed"], config["train"]["folds"]["fold"], curve[max(curve)]])
    scores = pandas.DataFrame(rows, columns=["width", "seed", "fold", "score"])
    scores = scores.pivot(index=["seed", "fold"], columns="width", values="score")
    gains = scores[16] - scores[1]
    of_folds, of_seeds = gains.groupby("fold").mean().var() * (1 / 3 + 1 / 2), gains.groupby("seed").mean().var() / 3
    freedom = 2 * (of_folds + of_seeds) ** 2 / (of_folds**2 + of_seeds**2)
    low, high = stats.t.interval(0.95, freedom, gains.mean(), (of_folds + of_seeds) ** 0.5)
    difference = f"{gains.mean():+.4f} [{low:+.4f}, {high:+.4f}]".replace("-", "$-$")
    assert samerun(capsys, "runs", project.folder, "--baseline=model.width=1", "--latex").splitlines()[2:6] == [
        r"model.width & n & val/accuracy (last) & difference {[}95\% CI{]} \\",
        r"\midrule",
        rf"16 & 9 & \textbf{{{scores[16].mean():.4f} $\pm$ {scores[16].std():.4f}}} & {difference} \\",
        rf"1 & 9 & {scores[1].mean():.4f} $\pm$ {scores[1].std():.4f} & baseline \\",
    ]
