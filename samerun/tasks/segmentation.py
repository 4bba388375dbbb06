"""A class for each pixel."""

from framework.tasks.segmentation import SegmentationTrainer

__all__ = ["SegmentationTrainer"]
