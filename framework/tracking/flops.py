"""Model FLOPs utilisation: the share of the devices' peak that a transformer's own arithmetic takes."""

import re

import torch
from torch import nn

from framework import device as devices
from framework.config.settings import TrainSettings
from framework.huggingface.kinds import text_config

# TFLOP/s of dense matrix products in half precision, from the makers' data sheets. The first that matches counts.
_PEAKS = {
    "GB200": 2500,
    "B200": 2250,
    "H[12]00 NVL": 835,
    "H[18]00 PCIe": 756,
    "G?H[128]00": 989,
    "H20": 148,
    "A[18]00": 312,
    "A40": 150,
    "A30": 165,
    "A10": 125,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "V100-PCIE": 112,
    "V100": 125,
    "T4": 65,
    "RTX A6000": 155,
    "RTX 4090": 165,
    "RTX 3090": 71,
    "MI3(00|25)X": 1307,
}


def peak_of(name: str) -> float | None:
    """In FLOP/s, by a device's name."""
    return next((peak * 1e12 for kind, peak in _PEAKS.items() if re.search(rf"\b{kind}\b", name)), None)


class Utilisation:
    """As in PaLM (Chowdhery et al., 2022): what activation checkpointing computes again does not count."""

    def __init__(self, model: nn.Module, settings: TrainSettings, device: torch.device, processes: int) -> None:
        self._model, self._given = model, settings.flops_per_token
        peak = settings.peak_flops or peak_of(devices.name(device))
        self._peak = peak and peak * processes

    def at(self, tokens_per_second: float, length: float) -> float | None:
        """`length` is that of a sample."""
        if not self._peak:
            return None
        return tokens_per_second * (self._given or flops_per_token(self._model, length)) / self._peak


def flops_per_token(model: nn.Module, length: float) -> float:
    """Forward and backward. A frozen weight is spared one of its three products."""
    config = text_config(model)
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    in_products = {p for m in model.modules() if not isinstance(m, nn.Embedding) for p in m.parameters(recurse=False)}
    experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    experts = experts or getattr(config, "n_routed_experts", None)
    chosen = (getattr(config, "num_experts_per_tok", None) or experts) / experts if isinstance(experts, int) else 1
    flops = 0.0
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and (weight not in tables or weight in in_products):
            share = chosen if ".experts." in name else 1
            flops += (6 if weight.requires_grad else 4) * weight.numel() * share
    if heads := getattr(config, "num_attention_heads", None):
        width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
        flops += 12 * config.num_hidden_layers * width * length
    return flops
