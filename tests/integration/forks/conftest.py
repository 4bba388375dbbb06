import json

import pytest

# $KILL_AT and $TERM_AT are iterations. $SHIFT changes the loss, as a file or a variable that no run records may.
CONFIG = """
import os
import signal
from pathlib import Path

from framework import register_task
from parts.scale import SCALE
from tests.support import toy

WEIGHT = float((Path(__file__).parents[4] / "data/weight.txt").read_text()) * float(Path("data/factor.txt").read_text())


@register_task("toy")
class Weighted(toy.Drawing):
    def compute_loss(self, batch):
        shift = float(os.environ.get("SHIFT", 1))
        return {name: shift * WEIGHT * SCALE * term for name, term in super().compute_loss(batch).items()}

    def after_step(self):
        super().after_step()
        for name, number in (("KILL_AT", signal.SIGKILL), ("TERM_AT", signal.SIGTERM)):
            if os.environ.get(name) == str(self.num_iterations):
                os.kill(os.getpid(), number)


trainer_configs = toy.config(train__log_every=2, eval__every=4)
"""


class Lab:
    """A project whose config has a module beside it, and data that it finds by `__file__` and by a relative path."""

    def __init__(self, project):
        self.project, self.root = project, project.root
        project.write_config(CONFIG)
        for name, text in (("parts/scale.py", "SCALE = 1.0"), ("data/weight.txt", "0.5"), ("data/factor.txt", "3")):
            project.write(name, text + "\n")

    def train(self, out_dir, *flags, status=0, **env):
        return self.samerun(
            "run", "--config_file", self.project.config, "--out_dir", out_dir, *flags, status=status, **env
        )

    def resume(self, out_dir, *flags, **options):
        return self.train(out_dir, "--trainer_mode=train_resume", *flags, **options)

    def fork(self, run, at, out_dir, *flags, **options):
        return self.samerun("fork", run, "--at", at, "--out_dir", out_dir, *flags, **options)

    def samerun(self, *words, status=0, **env):
        """Returns all that it printed."""
        ended, out, err = self.project.command(*words, env={name: str(env[name]) for name in env}, fork_ranks=True)
        assert ended == status, out[-3000:] + err[-3000:]
        return out + err

    def edit(self, name, old, new):
        file = self.root / name
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))

    def record(self, run):
        return json.loads((self.root / run / "run.json").read_text())

    def train_with_changes(self, out_dir):
        """Other values from iteration 3, other code from 5 and two processes from 7. Only the end stays saved."""
        self.train(out_dir, "--pause_at=3", "--set=checkpoint.keep=1", "--set=eval=false")
        self.resume(out_dir, "--set=optim.lr=0.005", "--pause_at=5")
        self.edit("parts/scale.py", "1.0", "2.25")
        self.resume(out_dir, "--accept_deviation", "--pause_at=7")
        self.resume(out_dir, "--nproc=2")


@pytest.fixture
def lab(project):
    return Lab(project)
