"""A request as the flags that would make it again."""

from dataclasses import replace
from pathlib import Path

import torch

from framework.config.overrides import show_override
from framework.config.secrets import masked
from framework.distributed.launchers import current_launcher
from framework.launching.request import LaunchRequest
from framework.mirror.bucket import is_url
from framework.session.command import LaunchCommand


def command_of(request: LaunchRequest) -> LaunchCommand:
    source, hardware, changes = [], [], []
    for flag, path in (("--resume_from", request.resume_from), ("--eval_path", request.eval_path)):
        if path is not None:
            source += [flag, masked(path) if is_url(path) else str(Path(path).expanduser().absolute())]
    if request.checkpoint is not None:
        source += ["--checkpoint", request.checkpoint]
    if request.nproc is not None and current_launcher().takes_nproc:
        hardware += ["--nproc", str(request.nproc)]
    if request.device == "cpu" and torch.cuda.device_count():
        hardware += ["--device", "cpu"]
    for text in request.overrides:
        if show_override(text) == text:  # a mask would be taken for the value. The run remembers the secret.
            changes += ["--set", text]
    if request.pause_at is not None:
        changes += ["--pause_at", str(request.pause_at)]
    command = LaunchCommand(request.config.path, request.trainer_mode, source, hardware, changes)
    if retrace := request.retrace:
        return replace(command, whole=retrace.command, goes_on_by_itself=retrace.goes_on_by_itself)
    return command
