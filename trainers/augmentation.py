"""Augmentations. They draw from torch's global generator, which Samerun seeds for each sample."""

import torch


def add_noise(image: torch.Tensor, std: float) -> torch.Tensor:
    return image + std * torch.randn_like(image)
