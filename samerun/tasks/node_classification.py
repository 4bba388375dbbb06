"""A class for each node of a graph, with DGL."""

from framework.tasks.node_classification import NodeClassificationTrainer

__all__ = ["NodeClassificationTrainer"]
