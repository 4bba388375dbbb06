"""`Study`, from Python."""

import itertools
import os
import sys
import threading
from pathlib import Path

import pytest
import torch

from framework import Study, UsageError
from framework.errors import RunFailure

pytest.importorskip("optuna")


def test_passes_counts_samples_and_tables(tmp_path):
    counter, scale = itertools.count(), 10
    spec = {"a": [1, 2], "net": {"act": [torch.nn.ReLU, torch.nn.Tanh], "size": (3, 4)}, "draw": lambda: next(counter)}
    study = Study(
        lambda c: {"y": torch.tensor(c["a"] * scale), "of": {"net": c["net"]["act"]()}}, spec, folder=tmp_path
    )
    study.run(3)
    study.run(-2, max_workers=2)
    study.run(-2)
    assert list(study.configs["a"]) == [1, 1, 2, 2] * 2 and list(study.configs["draw"]) == list(range(8))
    assert study.configs["net.size"][0] == (3, 4) and list(study.covariates()) == ["a", "net.act", "draw"]
    assert list(study.outcomes["y"]) == [10, 10, 20, 20] * 2 and type(study.outcomes["of.net"][1]) is torch.nn.Tanh
    assert list(study.results_df()) == ["state", "a", "net.act", "draw", "y", "of.net", "error"]


def test_it_reopens_and_goes_on_with_a_new_spec_in_a_shuffled_order(tmp_path):
    where = {"name": "squares", "folder": tmp_path}
    Study(lambda config: config["x"] ** 2, {"x": [3, 5]}, **where).run()
    Study(lambda config: config["x"] ** 2, {"x": range(8)}, shuffle=True, **where).run(max_workers=2)
    table = Study(**where).results_df()
    assert sorted(table["x"]) == list(range(8)) and list(table["x"][2:]) != sorted(table["x"][2:])
    assert list(table["outcome"]) == list(table["x"] ** 2)


def test_an_error_is_recorded_and_a_killed_trial_runs_again_with_its_config(tmp_path):
    def perform(config):
        if not (mark := Path(os.environ["SAMERUN_TRIAL_DIR"], "began")).exists():
            mark.write_text(str(config["draw"]))
            os.kill(os.getpid(), 9)
        return {"inverse": 1 / config["x"], "same": mark.read_text() == str(config["draw"])}

    study = Study(perform, {"x": [1, 0, 2], "draw": itertools.count().__next__}, folder=tmp_path)
    study.run()
    table = study.results_df()
    assert list(table["state"]) == ["finished", "failed", "finished"] and table["same"][2] is True
    assert table["error"][1] == "ZeroDivisionError: division by zero"
    with pytest.raises(RunFailure, match="ZeroDivisionError"):
        study.run(retry_failed=True, strict=True)


def test_mistakes_are_refused_before_anything_is_written(tmp_path):
    lock = threading.Lock()
    for words, mistake in {
        "cannot be sent": lambda: Study(lambda config: lock, {}, folder=tmp_path).run(),
        "empty list": lambda: Study(len, {"x": []}, folder=tmp_path).run(),
        "Did you mean 'partition'": lambda: Study(len, {}, slurm={"partiton": "gpu"}),
        "There is no study": lambda: Study(name="absent", folder=tmp_path),
    }.items():
        with pytest.raises(UsageError, match=words):
            mistake()
    assert not list(tmp_path.iterdir())


SCRIPT = """
import sys
from framework import Study

print("the script runs")
def double(config):
    return 2 * config["x"]

study = Study(double, {"x": [1, 2]})
study.run()
print(list(study.outcomes["outcome"]), "torch" in sys.modules)
"""


@pytest.mark.slow
def test_a_script_needs_no_main_guard(project):
    out = project.spawn([sys.executable, project.write("script.py", SCRIPT)]).ends_with(0).out
    assert out.count("the script runs") == 1 and out.endswith("[2, 4] False\n")
