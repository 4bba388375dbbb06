"""MNIST's file format."""

from framework.data.datasets.idx import idx_dataset

__all__ = ["idx_dataset"]
