import sys

import pytest

from framework.cli.main import main


@pytest.fixture
def exported(project, capsys, monkeypatch):
    """Trains a config in this process, as the launcher would, and exports it. Gives the trainer and what was said."""
    from framework.launching.project import load_project
    from framework.launching.request import LaunchRequest

    monkeypatch.setattr("sys.path", [*sys.path])

    def train(task, configs, code=""):
        configs.pop("out_dir", None)
        project.write_config(f"{code}\ntrainer_configs = {configs!r}", task=task)
        trainer_class, configs, _ = load_project(LaunchRequest(str(project.config)))
        (trainer := trainer_class(configs)).train()
        return trainer

    def export(*flags):
        where = ["--output", project.root / "out", "--config_file", project.config, "--checkpoint=last"]
        status = main(list(map(str, ["export", project.folder, "--format=huggingface", *where, *flags])))
        return status, "".join(capsys.readouterr())

    return train, export, project.root / "out"
