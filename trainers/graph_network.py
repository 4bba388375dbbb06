"""Two-layer graph networks."""

from collections.abc import Callable
from functools import partial
from typing import Any

from dgl.nn import GraphConv, SAGEConv
from torch import Tensor, nn

_LAYERS: dict[str, Callable[[int, int], nn.Module]] = {
    "gcn": GraphConv,
    "sage": partial(SAGEConv, aggregator_type="mean"),
}


class GraphNetwork(nn.Module):
    """`layer` is "gcn" (Kipf and Welling, 2017) or "sage" (Hamilton et al., 2017), which suits sampled neighbours."""

    def __init__(self, features: int, hidden: int, classes: int, dropout: float, layer: str = "gcn") -> None:
        super().__init__()
        self.first, self.second = _LAYERS[layer](features, hidden), _LAYERS[layer](hidden, classes)
        self.dropout = nn.Dropout(dropout)

    def forward(self, graph: Any, features: Tensor) -> Tensor:
        outer, inner = graph if isinstance(graph, list) else (graph, graph)
        hidden = self.first(outer, self.dropout(features)).relu()
        return self.second(inner, self.dropout(hidden))  # type: ignore[no-any-return]
