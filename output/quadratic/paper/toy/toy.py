"""The toy problem of Jaderberg et al. (2017): maximise 1.2 - t0² - t1², by climbing 1.2 - h0 t0² - h1 t1²."""

import torch
from torch import nn

from samerun import Trainer, register_task


@register_task("quadratic")
class Quadratic(Trainer):
    def build_model(self) -> nn.ParameterDict:
        return nn.ParameterDict({"t": torch.tensor([0.9, 0.9])})

    def compute_loss(self, batch: torch.Tensor) -> torch.Tensor:
        h = torch.tensor([self.configs["h0"], self.configs["h1"]], device=self.device)
        return (h * self.model["t"] ** 2).sum() - 1.2

    def eval_step(self, batch: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"q": 1.2 - self.model["t"].square().sum()}


trainer_configs = {
    "h0": 1.0,
    "h1": 0.0,
    "data": {"train": [0], "evaluate": {"val": [0]}},  # the problem has no data, and one sample stands in
    "optim": {"name": "SGD", "lr": 0.1},
    "train": {"batch_size": 1, "iters": 80},
    "checkpoint": {"every": None},
    "eval": {"every": 4, "monitor": "val/q", "mode": "max"},
}
