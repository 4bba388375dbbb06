"""The shipped configs, on their real data."""

import sys

import pytest

from tests.support import files
from tests.support.parts import oldest_python
from tests.support.project import MAIN, ROOT, sets
from trainers.fashion_mnist import DEBIAN_COPY

DIGITS = ROOT / "output/classification/digits/cnn/cnn.py"
FASHION = ROOT / "output/classification/fashion_mnist/cnn/cnn.py"


@pytest.mark.parametrize(
    ("versions", "processes"), [pytest.param("current", 1, marks=pytest.mark.slow), ("current", 2), ("oldest", 2)]
)
def test_the_main_job(project, versions, processes):
    project.config, folder = DIGITS, project.root / "run"
    before = [sys.executable if versions == "current" else oldest_python(), MAIN[1], "--out_dir", folder]
    project.run("--nproc", processes, before=before)
    summary = files.summary(folder)
    assert summary["last"]["val/accuracy"] >= 0.98
    project.run("--trainer_mode", "train_resume", before=before)
    assert files.summary(folder) == summary
    project.run("--trainer_mode", "eval", "--eval_path", folder, before=before)
    scores = {row["iter"]: row["test/accuracy"] for row in files.rows(folder, "eval.jsonl")}
    assert scores[summary["best"]["iter"]] == summary["best"]["metrics"]["test/accuracy"]


@pytest.mark.slow
def test_a_few_steps_of_fashion_mnist(project):
    if not DEBIAN_COPY.exists():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    project.config = FASHION
    assert project.call("--out_dir=run", *sets(train__iters=30, optim__warmup=None))[0] == 0
    assert "An epoch has 55000 samples" in files.log(project.root / "run")
    assert files.summary(project.root / "run")["best"]["metrics"]["test/accuracy"] > 0.6


def test_fashion_mnist_says_how_to_get_its_data(project):
    project.config = FASHION
    status, _, error = project.call("--out_dir=run", "--set=data.root=nowhere")
    assert (status, "apt-get install dataset-fashion-mnist" in error) == (2, True)


@pytest.mark.first
@pytest.mark.slow
def test_a_short_chaos_run(project):
    job = project.spawn([sys.executable, ROOT / "tools/chaos.py", "--kills=4", "--model=transformer"])
    job.process.wait(900)  # six launches, on up to four processes
    assert "bit for bit" in job.ends_with(0).out


@pytest.mark.first
@pytest.mark.slow
def test_the_core_on_the_oldest_versions(project):
    job = project.spawn([oldest_python(), "-m", "pytest", "-q", "-m", "oldest", "-p", "no:cacheprovider", ROOT])
    job.process.wait(900)
    assert " passed" in job.ends_with(0).out
