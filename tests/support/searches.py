"""A project's searches. Those that run in this process share one import of torch for all their trials."""

import csv
import sys

import pytest

from tests.support.project import TOY
from tests.support.tracked import samerun

pytest.importorskip("optuna")

SAMERUN = [sys.executable, "-m", "samerun"]
LOSS = "metric: {name: val/loss, goal: minimize}\n"

# The toy task, which waits after a step for as long as its folder, or the project, has a file "hold <iteration>".
HELD = (
    TOY
    + """
import os, pathlib, time

@register_task("toy")
class Held(Toy):
    def after_step(self):
        super().after_step()
        places = (pathlib.Path(self.configs["out_dir"]), pathlib.Path(__file__).parents[4])
        while any((place / f"hold {self.num_iterations}").exists() for place in places):
            (places[0] / "held").write_text(str(os.getpid()))
            time.sleep(0.02)
"""
)


class Search:
    def __init__(self, project, capsys, command="study"):
        self.project, self.capsys, self.command = project, capsys, command
        self.file = project.root / "sweep.yaml"

    @property
    def folder(self):
        return self.project.folder / ("studies/sweep" if self.command == "study" else "populations/pop-001")

    @property
    def arguments(self):
        return [self.command, "--config_file", self.project.config, "--study_file", self.file]

    def write(self, text):
        self.project.write(self.file.name, text)
        return self

    def run(self, *flags, status=0):
        return samerun(self.capsys, *self.arguments, *flags, status=status)

    def start(self, *flags, before=SAMERUN, **options):
        return self.project.spawn([*before, *self.arguments, *flags], **options)

    def rows(self):
        with (self.folder / "results.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    def column(self, name):
        return [row[name] for row in self.rows()]

    def held(self):
        """The folders of the runs that wait."""
        return sorted(file.parent for file in self.project.folder.glob("*/*/*/held"))
