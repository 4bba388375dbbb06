"""Datasets to build your own from."""

from framework.data.datasets import TokenWindows

__all__ = ["TokenWindows"]
