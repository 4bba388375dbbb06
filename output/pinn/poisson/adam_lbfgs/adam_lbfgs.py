"""A physics-informed network for -u'' = f on [0, 1], with Adam and then L-BFGS. It has no dataset."""

import torch
from torch import Tensor, nn

from samerun import Trainer, register_task


def solution(x: Tensor) -> Tensor:
    return (torch.pi * x).sin() + 0.3 * (4 * torch.pi * x).sin()


def source(x: Tensor) -> Tensor:
    return torch.pi**2 * ((torch.pi * x).sin() + 4.8 * (4 * torch.pi * x).sin())


@register_task("pinn")
class Poisson(Trainer):
    def build_model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)).double()

    def compute_loss(self, batch: Tensor) -> dict[str, Tensor]:
        x = self.points(batch).requires_grad_()
        [slope] = torch.autograd.grad(self.model(x).sum(), x, create_graph=True)
        [curvature] = torch.autograd.grad(slope.sum(), x, create_graph=True)
        ends = x.new_tensor([[0.0], [1.0]])
        return {"equation": (curvature + source(x)).square().mean(), "ends": 100 * self.model(ends).square().mean()}

    def points(self, batch: Tensor) -> Tensor:
        """Adam gets new ones at each step. L-BFGS learns the loss's curvature, so its points must stay."""
        if self.configs["random_points"]:
            return torch.rand(len(batch), 1, dtype=torch.float64, device=self.device)
        count = self.configs["train"]["batch_size"]
        return (batch[:, None] % count + 0.5).double() / count

    def derive_metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        x = torch.linspace(0, 1, 1001, dtype=torch.float64, device=self.device)[:, None]
        return {"error": float((self.model(x) - solution(x)).norm() / solution(x).norm())}


trainer_configs = {
    "random_points": True,
    "data": {"train": None},
    "optim": {"name": "Adam", "lr": 5e-3},
    "train": {
        "batch_size": 128,
        "log_every": 20,
        "stages": [
            {"iters": 1000},
            {"iters": 60, "random_points": False, "optim": {"name": "LBFGS", "line_search_fn": "strong_wolfe"}},
        ],
    },
    "eval": {"every": 100, "monitor": "val/error"},
}
