"""Boxes, with detectron2."""

from framework.tasks.detection import DetectionTrainer

__all__ = ["DetectionTrainer"]
