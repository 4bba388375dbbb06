"""The GPU tests on a machine that has few packages, and gets some of them through PYTHONPATH."""

import sys

import pytest

from tests.support import accelerator
from tests.support.project import ROOT

ABSENT = (
    *("hypothesis", "selenium", "optuna", "sqlalchemy", "pandas", "scipy", "plotly", "cloudpickle", "wandb", "xdist"),
    *("transformers", "datasets", "peft", "redis", "psycopg", "s3fs", "submitit", "webdataset", "dgl", "detectron2"),
)


@pytest.mark.parametrize("place", ["default", "own path", "simulated"])
def test_a_tests_process_finds_what_pythonpath_supplies(project, monkeypatch, place):
    if place == "simulated" and (reason := accelerator.why_unavailable()):
        pytest.skip(reason)
    project.write("wheels/supplied.py", "")
    monkeypatch.setenv("PYTHONPATH", str(project.root / "wheels"))
    env = accelerator.environment() if place == "simulated" else {} if place == "default" else {"PYTHONPATH": str(ROOT)}
    project.spawn([sys.executable, "-c", "import supplied, tests.support"], env=env).ends_with(0)


@pytest.mark.slow
def test_the_gpu_tests_are_collected_without_the_optional_packages(project):
    script = f"import sys, pytest; sys.modules.update(dict.fromkeys({ABSENT})); sys.exit(pytest.main(sys.argv[1:]))"
    flags = (ROOT / "tests", "--slow", "-m", "gpu", "--collect-only", "-q", "-p", "no:cacheprovider")
    job = project.spawn([sys.executable, "-c", script, *flags], env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert "is_evaluated_from_the_command_line[real]" in job.ends_with(0).out
