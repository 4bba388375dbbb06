"""What a log says first: the config, and what it runs on."""

import logging
import platform
import socket
import subprocess
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from framework import __version__
from framework import device as devices
from framework.config.files import loaded_project
from framework.config.plain import to_yaml
from framework.distributed.context import ProcessContext
from framework.logs.handlers import AS_YAML
from framework.torch_compat import class_name

logger = logging.getLogger(__name__)


def log_setting(plain_config: Mapping[str, Any], context: ProcessContext) -> None:
    """A collective."""
    device = context.device
    name = devices.name(device) + (f" ({torch.get_num_threads()} threads)" if device.type == "cpu" else "")
    counts = Counter(context.all_gather_object(f"{name} on {socket.gethostname()}"))  # waits for every rank's device
    if not context.is_main:
        return
    logger.info("Config:\n%s", to_yaml(plain_config), extra=AS_YAML)
    toolkit = "" if device.type == "cpu" else f", {devices.toolkit()}"
    logger.info(
        "Samerun %s, Python %s, torch %s%s, NumPy %s. Git commit: %s",
        *(__version__, platform.python_version(), torch.__version__, toolkit, np.__version__, _git_commit()),
    )
    backend = f" over {torch.distributed.get_backend()}" if context.world_size > 1 else ""
    logger.info("Devices%s: %s", backend, ", ".join(f"{count} x {name}" for name, count in counts.items()))


def describe_hardware(device: torch.device) -> dict[str, Any]:
    """What a rank's arithmetic depends on."""
    return {"device": devices.name(device), "processor": devices.processor(), "threads": torch.get_num_threads()}


def log_model(model: nn.Module) -> None:
    total = sum(parameter.numel() for parameter in model.parameters())
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    logger.info("Model: %s, %s parameters (%s trainable)", class_name(model), f"{total:,}", f"{trainable:,}")


def _git_commit() -> str:
    """That of the user's project: where the config file lies, or else the working directory."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.run(
            command, cwd=loaded_project(), capture_output=True, text=True, timeout=10, check=True
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return "none"
