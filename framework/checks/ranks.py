"""Whether the ranks still have the same weights."""

import torch

from framework.distributed.context import ProcessContext
from framework.errors import abridge
from framework.shards import is_sharded
from framework.state.deviations import Deviations
from framework.state.weights import Weights
from framework.torch_compat import foreach_norm


@torch.no_grad()
def check_ranks_agree(weights: Weights, deviations: Deviations, context: ProcessContext) -> None:
    """A collective. A checkpoint has rank 0's parameters, and the ranks are only ever sent gradients."""
    names = weights.parameter_names()
    for prefix, model in weights.auxiliary.items():
        names |= {parameter: name for name, parameter in model.named_parameters(prefix)}
    parameters = {p: name for p, name in names.items() if p.is_floating_point() and not is_sharded(p)}
    if context.world_size == 1 or not parameters:
        return
    norms = torch.stack([norm.double() for norm in foreach_norm(list(parameters))]).cpu().nan_to_num()
    first, *others = context.all_gather_object(norms.tolist())  # waits for every rank's norms
    agree = torch.isclose(torch.tensor(others), torch.tensor(first), rtol=1e-5, atol=0).all(0).tolist()
    if differing := [name for name, same in zip(parameters.values(), agree, strict=True) if not same]:
        deviations.add(
            "ranks",
            f"The ranks have different values of {abridge(differing, 4)}, so the result depends on the process count. "
            "Change parameters only from what all ranks share, and keep what a forward pass updates in a buffer.",
        )
