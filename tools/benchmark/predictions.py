"""What the cost model predicts for large models on many GPUs. Nothing here is measured."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from tools.benchmark.cost_model import Network, Step, cost


class Transformer(NamedTuple):
    parameters: float
    layers: int
    width: int


MODELS = {"1B": Transformer(1e9, 20, 2048), "7B": Transformer(7e9, 32, 4096)}
_FLOPS, _TOKENS, _EACH, _NODE, _MEMORY = 400e12, 4096, 4, 8, 80e9
_ACTIVATIONS = 34  # bytes for each token, layer and channel, in bf16, with attention that keeps no scores
_NETWORKS = {"fast": Network(_NODE, 300e9, 3200e9 / 8), "slow": Network(_NODE, 20e9, 100e9 / 8)}


def step_of(model: Transformer, gpus: int, shards: int, bitwise: bool) -> Step:
    forward = 2 * model.parameters * _TOKENS / _FLOPS
    return Step(gpus, _EACH, bitwise, shards, 4 * model.parameters, model.layers, forward, 2 * forward)


def memory_besides(model: Transformer, shards: int) -> float:
    """Weights and AdamW's two moments in fp32, and what the backward pass keeps: activations, and weights in bf16."""
    return 12 * model.parameters / shards + _ACTIVATIONS * _TOKENS * model.layers * model.width + 2 * model.parameters


def _lines() -> Iterator[str]:
    networks = " ".join(
        f"On the {name} network a GPU sends {network.within / 1e9:.0f} GB/s within its node of {_NODE}, and a node "
        f"{8 * network.between / 1e9:,.0f} Gbit/s to the others."
        for name, network in _NETWORKS.items()
    )
    yield (
        f"PREDICTED, not measured. Assumes that a GPU reaches {_FLOPS / 1e12:.0f} TFLOP/s in every mode, at 6 FLOP for "
        f"each weight and token, on {_EACH} micro-batches of {_TOKENS:,} tokens a step. Weights, gradients and AdamW "
        f"are in fp32, and activations in bf16, without checkpointing. {networks} Times in brackets are over the "
        "computing alone.\n"
    )
    columns = ["Model", "GPUs", "Mode", "Sent by a GPU", "Memory", *(f"Step, {name} network" for name in _NETWORKS)]
    yield f"| {' | '.join(columns)} |"
    yield "| --- " * len(columns) + "|"
    for (name, model), gpus in product(MODELS.items(), (8, 64)):
        modes = {1: "default", _NODE: "sharded in each node"} | {gpus: "sharded"}
        for (shards, mode), bitwise in product(modes.items(), (False, True)):
            step = step_of(model, gpus, shards, bitwise)
            costs = [cost(step, network) for network in _NETWORKS.values()]
            memory, compute = costs[0].memory + memory_besides(model, shards), _EACH * (step.forward + step.backward)
            cells = [name, str(gpus), f"{mode}, bitwise".removeprefix("default, ") if bitwise else mode]
            cells += [f"{costs[0].sent / 1e9:.0f} GB", f"{memory / 1e9:.0f} GB"]
            if memory > _MEMORY:
                cells[-1] += f": does not fit in {_MEMORY / 1e9:.0f}"
            cells += [f"{seconds:.2f} s ({seconds / compute:.2f})" for seconds, _, _ in costs]
            yield f"| {' | '.join(cells)} |"


def predictions(rounds: int) -> Iterator[str]:
    yield "\n".join(_lines())
