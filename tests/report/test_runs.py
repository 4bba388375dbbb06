"""`samerun runs`, and runs as DataFrames."""

import csv
import io
import json
import shutil
import statistics
import sys

import pytest

import framework
from tests.support import files, toy
from tests.support.project import sets
from tests.support.tracked import samerun

NASTY = '=HYPERLINK("x")\n\x1b[2J<b>'


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    root = tmp_path_factory.mktemp("lab")
    for lr in (0.001, 0.1):
        for seed in range(3):
            toy.train(
                root / f"lr {lr}/seed{seed}", seed=seed, optim__lr=lr, train__iters=4, eval__monitor="val/accuracy"
            )
    for _ in range(2):  # the first moves to attempts/
        toy.train(
            root / "stopped", trainer_mode="train", note=NASTY, events={2: "SIGTERM"}, eval__monitor="val/accuracy"
        )
    return root


def listed(capsys, *arguments):
    return json.loads(samerun(capsys, "runs", *arguments, "--json"))


def accuracy(folder):
    return files.summary(folder)["best"]["metrics"]["val/accuracy"]


def test_the_table_has_the_best_first_and_only_the_keys_that_differ(lab, capsys):
    head, *lines = samerun(capsys, "runs", lab).splitlines()
    assert head.split()[:5] == ["run", "status", "progress", "val/accuracy", "(best)"]
    assert set(head.split()[5:]) == {"seed", "optim.lr", "train.iters", "note", "events.2"}
    best = max(sorted(lab.glob("lr*/*")), key=accuracy)
    assert lines[0].startswith(str(best.relative_to(lab))) and "finished  4/4" in lines[0]
    assert len(lines) == 7 and lines[-1].split()[:3] == ["stopped", "stopped", "2/12"] and "\x1b" not in lines[-1]


def test_json_has_the_path_and_the_summary(lab, capsys):
    for item in listed(capsys, lab):
        assert item.items() >= files.summary(item["path"]).items()


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        (["--filter=optim.lr>=0.1", "--filter=seed != 1", "--sort=seed"], ["lr 0.1/seed0", "lr 0.1/seed2"]),
        (["--filter=optim.lr=1e-3", "--sort=seed", "--reverse"], [f"lr 0.001/seed{n}" for n in (2, 1, 0)]),
        (["--filter=status=stopped"], ["stopped"]),
        (["--filter=run=*1/seed2", "--sort=optim.lr"], ["lr 0.001/seed2", "lr 0.1/seed2"]),
    ],
)
def test_filtering_and_sorting(lab, capsys, flags, names):
    assert [item["path"] for item in listed(capsys, lab, *flags)] == [str(lab / name) for name in names]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--sort=optim.lt", "Did you mean 'optim.lr'"),
        ("--filter=seed", "not a comparison"),
        ("--filter=seed<x", "number"),
    ],
)
def test_a_mistake_in_a_filter(lab, capsys, flag, message):
    assert message in samerun(capsys, "runs", lab, flag, status=2)


def test_seeds_are_grouped(lab, capsys):
    groups = {group["optim.lr"]: group for group in listed(capsys, lab, "--group")}
    scores = list(map(accuracy, lab.glob("lr 0.1/*")))
    assert (len(groups), groups[0.1]["count"]) == (3, 3)
    assert groups[0.1]["val/accuracy"] == pytest.approx(statistics.mean(scores))
    assert groups[0.1]["val/accuracy std"] == pytest.approx(statistics.stdev(scores))
    assert f"{statistics.mean(scores):.4g} ± {statistics.stdev(scores):.2g}" in samerun(capsys, "runs", lab, "--group")


def test_the_csv_holds_no_formula(lab, capsys, tmp_path):
    samerun(capsys, "runs", lab, "--csv", tmp_path / "runs.csv")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "runs.csv").read_text())))
    assert rows[-1]["note"] == f"'{NASTY}" and float(rows[0]["val/accuracy"]) == accuracy(rows[0]["path"])


@pytest.mark.parametrize(
    ("name", "content"),
    [("summary.json", "{"), ("summary.json", '{"status": "finished", "best": 3}'), ("config_train.yaml", "a: [")],
)
def test_a_broken_folder_costs_one_warning(lab, capsys, caplog, tmp_path, name, content):
    shutil.copytree(lab / "lr 0.1", tmp_path, dirs_exist_ok=True)
    (tmp_path / "seed1" / name).write_text(content)
    (tmp_path / "loop").symlink_to(tmp_path)
    assert len(listed(capsys, tmp_path)) == 2
    assert len(caplog.records) == 1 and "seed1" in caplog.text


def test_a_killed_run_is_dead_and_torch_is_never_imported(project, capsys):
    job = project.fork("run", "--config_file", project.config, *sets(events={4: "hang"}))
    project.wait_for_iteration(job, 3)
    assert [item["status"] for item in listed(capsys, project.root)] == ["running"]
    job.end()
    code = "import sys; from framework.cli.main import main; main(['runs']); assert 'torch' not in sys.modules"
    assert " dead " in project.spawn([sys.executable, "-c", code]).ends_with(0).out


def test_curves_and_results_as_dataframes(lab):
    pytest.importorskip("pandas")
    folder = lab / "lr 0.1/seed0"
    curves = framework.read_curves(folder).set_index("iter")
    assert curves["train/loss"].to_dict() == files.curve(folder, "train/loss")
    assert curves["val/accuracy"].dropna().to_dict() == files.curve(folder, "val/accuracy")
    results = framework.read_runs(lab).set_index("path")
    assert len(results) == 7 and results.loc[str(folder), ["optim.lr", "val/accuracy"]].tolist() == [
        0.1,
        accuracy(folder),
    ]
