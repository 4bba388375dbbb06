"""`--promise`: a small model, trained, stopped and resumed on the real devices. Every rank makes these calls."""

import json
import logging
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from framework.checkpoint.reading import read_checkpoint
from framework.distributed.context import ProcessContext
from framework.distributed.group import join
from framework.doctor.group import Finding
from framework.launching.processes import outside_group, python_command
from framework.nested import fingerprint
from framework.run_folder.folder import RunFolder
from framework.trainer import Trainer

_PRECISIONS = ("fp32", "bf16", "fp16")
_STEPS, _STOP, _MICRO_BATCH = 8, 3, 4


class _Small(Trainer):
    """It has what makes a run hard to repeat: convolutions, BatchNorm, dropout and clipping."""

    def build_train_data(self) -> list[tuple[torch.Tensor, int]]:
        return [(torch.randn(3, 8, 8), number % 4) for number in range(100)]

    def build_model(self) -> nn.Module:
        convolution = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()]
        return nn.Sequential(*convolution, nn.Linear(288, 1024), nn.Dropout(0.2), nn.GELU(), nn.Linear(1024, 4))

    def compute_loss(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])


def try_promise(context: ProcessContext, scratch: Path) -> Iterator[Finding]:
    size, verdicts = context.world_size, {}
    for precision in _PRECISIONS:
        folder = scratch / precision
        try:
            _train(folder / "unbroken", precision, size, bitwise=False)
            _train(folder / "resumed", precision, size, bitwise=False, pause_at=_STOP)
            _train(folder / "resumed", precision, size, bitwise=False)
            _train(folder / "moved", precision, size, bitwise=True, pause_at=_STOP)
        except RuntimeError as error:
            if precision == "fp32" or not any(word in str(error).lower() for word in ("half", "float16")):
                raise
            yield Finding(f"Promise, {precision}", f"not tried: {str(error).splitlines()[0]}")
            continue
        verdicts[precision] = context.on_main(lambda: _differing(folder / "resumed", folder / "unbroken"))  # noqa: B023
    failure = context.on_main(lambda: _finish_alone(scratch, list(verdicts), context))
    for precision, on_same_count in verdicts.items():
        folder = scratch / precision
        yield _verdict(precision, f"stopped and resumed on {size} processes", on_same_count)
        on_one = failure or context.on_main(lambda: _differing(folder / "moved", folder / "alone"))  # noqa: B023
        yield _verdict(precision, f"stopped on {size} processes and resumed on 1, with train.bitwise", on_one)


def _verdict(precision: str, what: str, problem: str | None) -> Finding:
    return Finding(f"Promise, {precision}", f"{problem or 'the same bits'}, {what}", works=problem is None)


def _train(folder: Path, precision: str, ranks: int, bitwise: bool, pause_at: int | None = None) -> None:
    train = {"batch_size": 2 * _MICRO_BATCH * ranks, "micro_batch_size": _MICRO_BATCH, "iters": _STEPS}
    configs = {
        "train": train | {"precision": precision, "deterministic": True, "bitwise": bitwise},
        "optim": {"clip_grad_norm": 1.0},
        "checkpoint": {"every": None},
        **{"out_dir": folder, "trainer_mode": "train_resume", "pause_at": pause_at},
    }
    logging.disable(logging.INFO)
    _Small(configs).train()


def _finish_alone(scratch: Path, precisions: list[str], context: ProcessContext) -> str | None:
    """In a process of its own, because this one belongs to the group. Returns its last words if it fails."""
    orders = json.dumps([str(scratch), precisions, context.world_size, context.device.type])
    command = python_command(f"{__name__}:run_alone", orders)
    ending = subprocess.run(command, env=outside_group(os.environ), capture_output=True, text=True, check=False)
    return f"a single process failed ({ending.stderr.strip().rpartition(os.linesep)[2]})" if ending.returncode else None


def run_alone(orders: str) -> int:
    scratch, precisions, ranks, device_type = json.loads(orders)
    join(device_type)
    for precision in precisions:
        for name in ("moved", "alone"):
            _train(Path(scratch, precision, name), precision, ranks, bitwise=True)
    return 0


def _differing(run: Path, reference: Path) -> str | None:
    ours, theirs = (_outcome(folder) for folder in (run, reference))
    name = next((name for name in ours if ours[name] != theirs[name]), None)
    return name and f"other bits in {name}"


def _outcome(folder: Path) -> dict[str, Any]:
    saved = read_checkpoint(RunFolder(folder).checkpoints()[-1])
    parts = {**saved["model"], "the optimizer's state": saved["optimizer"]["state"]}
    return {name: fingerprint(value) for name, value in parts.items()}
