"""Muon (Jordan et al., 2024), with the bits of torch's, on whole or sharded weights."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.errors import UsageError
from framework.optim.layers import layer_depths
from framework.shards import Sharding, is_sharded, local, whole

_RATE_FACTORS = {
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),  # Liu et al., 2025
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
}


class Muon(Optimizer):
    """Its arguments are those of `torch.optim.Muon`, but by default its updates and its decay are as large as AdamW's.

    So one setting serves both. The ranks share out the matrices, and each makes its own orthogonal as a whole:
    that divides the work, and no bit depends on how the rows are split.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = "match_rms_adamw",
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov, "eps": eps}
        defaults |= {"ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}  # type: ignore[dict-item]
        super().__init__(params, defaults)
        for group in self.param_groups:
            if min(group["lr"], group["weight_decay"], group["momentum"]) < 0:
                raise UsageError("Muon's lr, weight_decay and momentum cannot be negative.")
            if (group["adjust_lr_fn"] or "original") not in _RATE_FACTORS:
                raise UsageError(f"Muon's adjust_lr_fn is {' or '.join(_RATE_FACTORS)}, not {group['adjust_lr_fn']!r}.")
            for weight in (weight for weight in group["params"] if weight.ndim != 2 or weight.is_complex()):
                raise UsageError(
                    f"Muon is for real matrices, and was given a weight of shape {tuple(weight.shape)}. Narrow the "
                    'rule of optim.groups, or set optim.name to "Muon", which leaves such weights to AdamW.'
                )

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """A collective."""
        weights = [(w, group) for group in self.param_groups for w in group["params"] if w.grad is not None]
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        for start in range(0, len(weights), ranks):
            wave = weights[start : start + ranks]
            for (weight, group), update in zip(wave, self._updates(wave, ranks), strict=True):
                rate = float(group["lr"])
                factor = _RATE_FACTORS[group["adjust_lr_fn"] or "original"](*weight.shape)
                rows = update[Sharding.of(weight).rows(len(weight))] if is_sharded(weight) else update
                own = local(weight).mul_(1 - rate * group["weight_decay"])
                own.add_(rows.to(own.device), alpha=-(rate * factor))

    def _updates(self, wave: Sequence[tuple[Tensor, dict[str, Any]]], ranks: int) -> Iterator[Tensor]:
        """Rank r computes that of the wave's weight r."""
        directions, rank = [self._direction(*pair) for pair in wave], dist.get_rank() if ranks > 1 else 0
        if rank < len(wave):
            directions[rank] = _orthogonalised(directions[rank], wave[rank][1]).contiguous()
        for owner, direction in enumerate(directions):
            if ranks > 1:
                dist.broadcast(direction.view(torch.uint8), owner)  # waits for that rank's matrix
            yield direction

    def _direction(self, weight: Tensor, group: dict[str, Any]) -> Tensor:
        """Moves the momentum, and returns a whole copy in bfloat16 of what is to be made orthogonal."""
        assert weight.grad is not None
        if "momentum_buffer" not in self.state[weight]:
            self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        gradient, momentum = local(weight.grad), local(self.state[weight]["momentum_buffer"])
        momentum.lerp_(gradient, 1 - group["momentum"])
        direction = gradient.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum
        direction = direction.to(torch.bfloat16, copy=True, memory_format=torch.contiguous_format)
        if is_sharded(weight):
            return whole(Sharding.of(weight).from_rows(direction, weight.shape)).contiguous()  # type: ignore[no-any-return]
        return direction


def _orthogonalised(matrix: Tensor, group: dict[str, Any]) -> Tensor:
    """Roughly: a few Newton-Schulz steps bring all its singular values near 1."""
    (linear, cubic, quintic), is_tall = group["ns_coefficients"], len(matrix) > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    wide = wide.div_(wide.norm().clamp(min=group["eps"]))
    for _ in range(group["ns_steps"]):
        gram = wide @ wide.T
        wide = wide.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide.T if is_tall else wide


def hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """All weights of two dimensions but the embeddings and the head, for which Muon does worse than AdamW."""
    tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    of_layers = {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 2 and not parameter.is_complex() and ("weight" in name or "proj" in name)
    }
    return {p for p, depth in layer_depths(model).items() if depth > 0 and p in of_layers and p not in tables}
