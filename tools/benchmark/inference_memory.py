"""The peak memory of evaluating, predicting and exporting, over the size of the weights."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

from framework import Trainer
from framework.launching.driver import FOR_INFERENCE
from framework.report.export import Format, export
from tools.benchmark.rounds import in_processes

_WIDTH, _LAYERS = 2048, 36
_WEIGHTS = _LAYERS * (_WIDTH + 1) * _WIDTH * 4  # bytes
_JOBS = ("eval", "predict", "export as pt", "export as safetensors", "eval with a moving average")


class _Deep(Trainer):
    def compute_loss(self, batch: Any) -> Any:
        return self.model(batch[0]).square().mean()

    def predict_step(self, batch: Any) -> dict[str, Any]:
        return {"mean": self.model(batch[0]).mean(1)}


def _do(job: str, folder: str, width: int) -> None:
    mode, form = job.split()[0], job.split()[-1]
    if mode == "export":
        export(folder, Path(folder, "weights"), [], None, False, Format(form), overwrite=True)
        return
    data = TensorDataset(torch.randn(8, width))
    trainer = _Deep(
        {
            "model": nn.Sequential(*(nn.Linear(width, width) for _ in range(_LAYERS))),
            "data": {"train": data, "evaluate": {"val": data}},
            "train": {"batch_size": 8, "iters": 1},
            "ema": {"decay": 0.9} if mode == "train" or form == "average" else None,
            "trainer_mode": mode,
            "out_dir": folder,
        }
    )
    if mode != "train":
        trainer.load_ckpt(str(next(Path(folder).glob("epc*/*.tar"))), **FOR_INFERENCE)
    {"train": trainer.train, "eval": trainer.evaluate, "predict": trainer.write_predictions}[mode]()


def peak_of(job: str, folder: str, width: int) -> int:
    """In bytes, with the pages of mapped files."""
    _do(job, folder, width)
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith("VmHWM")).split()[1])


def inference_memory(rounds: int) -> Iterator[str]:
    """A process's own memory is that of the same job with a tiny model. Neither varies, so there is one round."""
    with tempfile.TemporaryDirectory() as folder:
        large, tiny = (
            {job: in_processes(1, peak_of, job, f"{folder}/{width}", width) for job in ("train", *_JOBS)}
            for width in (_WIDTH, 2)
        )
    shares = ", ".join(f"{job} {(large[job] - tiny[job]) / _WEIGHTS:.2f}" for job in _JOBS)
    yield f"Peak memory beyond the process's own, over {_WEIGHTS / 2**30:.2f} GiB of weights: {shares}"
