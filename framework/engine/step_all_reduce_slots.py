"""The numbers that each rank reports after a step, and that the ranks add up."""

from typing import NamedTuple

import torch


class StepReport(NamedTuple):
    """A flag is 0 or 1 on one rank, so its sum is positive if any rank has raised it."""

    loss: torch.Tensor | float
    grad_norm: torch.Tensor | float
    time_to_log: float
    time_to_evaluate: float
    time_to_save: float
    time_to_back_up: float
    folder_moved: float
    new_buffers: float
    waited_for_marks: float
    stop_requested: float
    save_requested: float
    evaluation_requested: float
    sigint: float
    sigterm: float
    sigusr1: float
    sighup: float
