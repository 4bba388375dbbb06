"""The shipped physics-informed network, with shorter stages."""

import copy
import runpy

import torch

from framework.config.overrides import with_values
from tests.support import files
from tests.support.project import ROOT, sets

EXAMPLE = ROOT / "output/pinn/poisson/adam_lbfgs/adam_lbfgs.py"
SHORT = {"train.stages.0.iters": 30, "train.stages.1.iters": 4, "checkpoint.every": 2, "train.log_every": 1}
KILLED = f"""
import os, runpy, signal
from samerun import register_task

example = runpy.run_path({str(EXAMPLE)!r})
trainer_configs = example["trainer_configs"]

@register_task("pinn")
class Killed(example["Poisson"]):
    def after_step(self):
        if str(self.num_iterations) == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), signal.SIGKILL)

    def before_training(self):
        if self.stage == 1 and os.environ.get("KILL_AT") == "the change":
            os.kill(os.getpid(), signal.SIGKILL)
"""


def test_it_equals_a_plain_loop(tmp_path, monkeypatch):
    monkeypatch.setattr("framework.registry.task_to_trainer", {})
    example, drawn = runpy.run_path(str(EXAMPLE)), {}

    class Noting(example["Poisson"]):
        def points(self, batch):
            points = super().points(batch)
            if self.split is None and self.stage == 0:
                drawn[self.num_iterations] = points.clone()
            return points

    trainer = Noting(with_values(example["trainer_configs"], [*SHORT.items(), ("out_dir", tmp_path)]))
    model = copy.deepcopy(trainer.model)
    trainer.train()

    def closure(x):
        model.zero_grad()
        [slope] = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        [curvature] = torch.autograd.grad(slope.sum(), x, create_graph=True)
        ends = model(torch.tensor([[0.0], [1.0]]).double())
        (loss := (curvature + example["source"](x)).square().mean() + 100 * ends.square().mean()).backward()
        return loss

    adam = torch.optim.Adam(model.parameters(), lr=5e-3, fused=True)
    for step in range(30):
        adam.step(lambda step=step: closure(drawn[step]))
    lbfgs = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")
    for _ in range(4):
        lbfgs.step(lambda: closure((torch.arange(128).double()[:, None] + 0.5) / 128))
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())


def test_kills_before_at_and_after_the_change_leave_the_bits(project):
    project.write_config(KILLED, task="pinn")
    assert project.call("--out_dir=unbroken", *sets(**SHORT))[0] == 0
    for moment in ("29", "30", "the change", "31", "33"):
        assert project.call(*sets(**SHORT), env={"KILL_AT": moment})[0] != 0
    assert project.call(*sets(**SHORT))[0] == 0
    files.assert_same_run(project.folder, project.root / "unbroken")
    assert not (project.folder / "attempts").exists()
