"""Telling the arms of a spiral apart. Replace the data, the network and the loss with your own."""

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from samerun import Trainer, register_task

ARMS = 3


class Spirals(Dataset[tuple[Tensor, Tensor]]):
    """Noisy points, each labelled with the arm that it lies on."""

    def __init__(self, size: int, noise: float) -> None:
        self.arms = torch.arange(size) % ARMS
        radius = torch.linspace(0.1, 1, size)
        angle = 2 * torch.pi * (self.arms / ARMS + radius)
        self.points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
        self.noise = noise

    def __len__(self) -> int:
        return len(self.arms)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        # Draw from the global generators. They are seeded for each sample, so a resumed run draws the same.
        return self.points[index] + self.noise * torch.randn(2), self.arms[index]


@register_task("spirals")  # runs the configs under output/spirals/
class SpiralTrainer(Trainer):
    """Trains a small network to tell which arm a point lies on."""

    def build_model(self) -> nn.Module:
        width = self.configs["model"]["width"]
        return nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, ARMS))

    def compute_loss(self, batch: list[Tensor]) -> Tensor:
        points, arms = batch
        return nn.functional.cross_entropy(self.model(points), arms)

    def eval_step(self, batch: list[Tensor]) -> dict[str, Tensor]:
        points, arms = batch
        return {"accuracy": self.model(points).argmax(1) == arms}  # one value per sample
