"""Whether `optim.layer_decay` has the layers in the order in which the data passes them, as a loss's graph shows."""

import re
from collections.abc import Iterable, Iterator, Mapping
from graphlib import TopologicalSorter
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from framework.autograd_graph import inputs_of, nodes_behind
from framework.errors import UsageError
from framework.nested import plain_name
from framework.optim.layer_decay import has_layer_decay, scales_in
from framework.optim.layers import has_towers

# Autograd's nodes by name: those that apply a layer's weight, and those between the parameter and that.
_APPLIES = re.compile(r"(Addmm|Mm|Bmm|Convolution|Linear)Backward")
_PASSES_ON = re.compile(r"(T|Transpose|Permute|ToCopy|View|UnsafeView|Expand|Clone)Backward")


def check_layer_order(model: nn.Module, optimizers: Iterable[Optimizer], losses: Iterable[Tensor]) -> None:
    decayed = list(filter(has_layer_decay, optimizers))
    if not decayed or has_towers(model):  # one tower may feed another, and each is counted from its own top
        return
    nodes, names = _in_forward_order(losses), {p: plain_name(name) for name, p in model.named_parameters()}
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}  # also as a tied head
    for optimizer in decayed:
        scales = {p: scale for p, scale in scales_in([optimizer]).items() if p.ndim > 1 and p not in tables}
        for later, earlier in _out_of_order(nodes, scales):
            raise UsageError(
                f"optim.layer_decay cannot tell the order of this model's layers. It gives {names[earlier]} "
                f"{scales[earlier]:.3g} times the rate, and {names[later]}, which comes after that, only "
                f"{scales[later]:.3g}. Take the key out, and give the rates by name with optim.groups, like "
                '[{"match": "stem", "lr_scale": 0.1}, {"match": "blocks.0", "lr_scale": 0.2}].'
            )


def _in_forward_order(losses: Iterable[Tensor]) -> list[Any]:
    graph = {node: inputs_of(node) for node in nodes_behind(loss.grad_fn for loss in losses)}
    return list(TopologicalSorter(graph).static_order())


def _out_of_order(nodes: list[Any], scales: Mapping[Any, float]) -> Iterator[tuple[Any, Any]]:
    """Each weight that is only ever applied after one with a higher rate, with that one."""
    highest, after, in_order = dict[Any, Any](), dict[Any, Any](), set[Any]()  # `highest` is of those behind a node
    for node in nodes:
        inputs = inputs_of(node)
        before = max((highest[inner] for inner in inputs if inner in highest), key=scales.__getitem__, default=None)
        weights = [w for w in map(_weight_in, inputs) if w in scales] if _APPLIES.match(node.name()) else []
        for weight in weights:
            if before is not None and scales[before] > scales[weight]:
                after.setdefault(weight, before)
            else:
                in_order.add(weight)
        if found := weights if before is None else [before, *weights]:
            highest[node] = max(found, key=scales.__getitem__)
    return ((weight, before) for weight, before in after.items() if weight not in in_order)


def _weight_in(node: Any) -> Tensor | None:
    while _PASSES_ON.match(node.name()):
        [node] = inputs_of(node)
    return getattr(node, "variable", None)
