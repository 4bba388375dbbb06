"""Classifying the nodes of one graph, with DGL."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from framework.config.settings import Count, DataSettings, Section
from framework.config.validation import parse_section
from framework.data.stream import Indices
from framework.errors import UsageError, import_extra, suggest
from framework.registry import build_entry
from framework.tasks.predicting import class_predictions
from framework.trainer import Trainer

dgl = import_extra("dgl", "dgl", "The node_classification task", command="pip install dgl==1.1.3")


def _check_dgl_supports(device: torch.device) -> None:
    """Or DGL would fail at the first step, with a C++ stack trace. It registers a function for each kind of device."""
    if device.type == "cuda" and "device_api.cuda" not in dgl.list_global_func_names():
        raise UsageError(
            f"This run is on a GPU, but DGL {dgl.__version__} was built for the CPU only, as PyPI's is. Install a CUDA "
            "build that matches your torch (https://www.dgl.ai/pages/start.html), or pass --device cpu."
        )


class GraphSettings(Section):
    source: Any
    """An entry for a `DGLGraph` with the node data `feat`, `label` and `train_mask`. Every other `<split>_mask` is
    evaluated."""
    fanouts: list[Count] | None = None
    """How many neighbours to sample for each layer. Without it, every micro-batch runs on the whole graph."""


class Nodes:
    """A split's nodes. With a sampler, each batch brings the part of the graph that its nodes depend on."""

    def __init__(self, graph: Any, split: str, sampler: Any) -> None:
        self._graph, self._sampler = graph, sampler
        mask = graph.ndata.get(f"{split}_mask")
        self._nodes = graph.nodes() if mask is None else mask.nonzero().flatten().to(graph.idtype)

    def __len__(self) -> int:
        return len(self._nodes)

    def __getitem__(self, index: int) -> Tensor:
        return self._nodes[index]  # type: ignore[no-any-return]

    def fetch_batch(self, indices: Indices, keys: Any) -> dict[str, Any]:
        nodes = self._nodes[indices]
        batch = {"nodes": nodes, "labels": self._graph.ndata["label"][nodes]}
        if self._sampler is None:
            return batch
        # DGL's generator has just been seeded with the others. A block has each node once, and a batch that straddles
        # two epochs may not.
        distinct, rows = nodes.unique(return_inverse=True)
        inputs, _, blocks = self._sampler.sample_blocks(self._graph, distinct)
        return batch | {"blocks": blocks, "features": self._graph.ndata["feat"][inputs], "rows": rows}


class NodeClassificationTrainer(Trainer):
    """A sample is a node. The model takes the whole graph, or a list of blocks, and the input nodes' features."""

    transient: Collection[str] = ("graph", "_graph_on_device")

    def __init__(self, configs: Mapping[str, Any]) -> None:
        self.options = parse_section(GraphSettings, configs, "graph")
        super().__init__(configs)

    def build_graph(self) -> Any:
        """A DGLGraph with the node data `feat`, `label`, `train_mask`, and a `<split>_mask` for each other split."""
        root = parse_section(DataSettings, self.configs, "data").root
        return build_entry(self.options.source, "graph.source", known={}, offered={"root": root} if root else {})

    @cached_property
    def graph(self) -> Any:
        _check_dgl_supports(self.device)
        graph = self.build_graph()
        if missing := [key for key in ("feat", "label", "train_mask") if key not in getattr(graph, "ndata", {})]:
            raise UsageError(f"graph.source should give a DGLGraph whose ndata has {' and '.join(missing)}.")
        return graph

    @cached_property
    def _graph_on_device(self) -> Any:
        return self.graph.to(self.device)

    def build_train_data(self) -> Nodes:
        return Nodes(self.graph, "train", self._sampler(self.options.fanouts))

    def build_eval_data(self) -> dict[str, Nodes]:
        """Evaluation takes every neighbour."""
        sampler = self._sampler(self.options.fanouts and [-1] * len(self.options.fanouts))
        splits = [key.removesuffix("_mask") for key in self.graph.ndata if key.endswith("_mask")]
        return {split: Nodes(self.graph, split, sampler) for split in splits if split != "train"}

    def build_predict_data(self) -> Mapping[str, Nodes]:
        """`data.predict` may list splits by name. "all" is every node, with a label or not."""
        if (names := self.settings.data.predict) is None:
            return self.eval_data
        sampler = self._sampler(self.options.fanouts and [-1] * len(self.options.fanouts))
        known = ["all", *(key.removesuffix("_mask") for key in self.graph.ndata if key.endswith("_mask"))]
        for name in (names := list(names) if isinstance(names, list | tuple) else [names]):
            if name not in known:
                raise UsageError(f"data.predict should name splits of the graph, not {name!r}. {suggest(name, known)}")
        return {"train_nodes" if name == "train" else name: Nodes(self.graph, name, sampler) for name in names}

    def compute_loss(self, batch: dict[str, Any]) -> Tensor:
        scores = self.scores(batch)
        self.log("accuracy", scores.argmax(1) == batch["labels"])
        return functional.cross_entropy(scores, batch["labels"])

    def eval_step(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        scores, labels = self.scores(batch), batch["labels"]
        return {
            "loss": functional.cross_entropy(scores, labels, reduction="none"),
            "accuracy": scores.argmax(1) == labels,
        }

    def predict_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {"node": batch["nodes"], **class_predictions(self.scores(batch).softmax(1), None)}

    def scores(self, batch: dict[str, Any]) -> Tensor:
        if "blocks" in batch:
            scores: Tensor = self.model(batch["blocks"], batch["features"])
            return scores[batch["rows"]]
        scores = self.model(self._graph_on_device, self._graph_on_device.ndata["feat"])
        return torch.index_select(scores, 0, batch["nodes"])

    def _sampler(self, fanouts: list[int] | None) -> Any:
        return dgl.dataloading.NeighborSampler(fanouts) if fanouts else None
