"""From a new process to its first step: afresh, on a resume, and on a huge dataset."""

import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import h5py
import numpy as np
import psutil
import torch
from torch import Tensor

from framework import Trainer
from tools.benchmark.rounds import in_processes, in_turns, ratio
from tools.benchmark.workloads import loss_of, mlp, vectors

ROOT = Path(__file__).parents[2]
_CONFIG = """
import time

from framework import Trainer, register_task
from tools.benchmark.workloads import Samples, loss_of, mlp, vectors


@register_task("first_step")
class FirstStep(Trainer):
    def compute_loss(self, batch):
        return loss_of(self.model, *batch)

    def after_step(self):
        print(f"first step at {time.time()}")


trainer_configs = {"model": mlp, "data": {"train": Samples(*vectors(), 64)}, "train": {"batch_size": 64, "iters": 1}}
"""


def start_up(rounds: int) -> Iterator[str]:
    def seconds(*arguments: str) -> float:
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        started, env = time.time(), os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
        output = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True, check=True)
        return float(re.findall(r"first step at ([\d.]+)", output.stdout)[0]) - started

    with tempfile.TemporaryDirectory() as project:
        config = Path(project, "output/first_step/mlp/mlp/mlp.py")
        config.parent.mkdir(parents=True)
        config.write_text(_CONFIG)
        torchrun = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
        measures = {
            "torchrun": functools.partial(seconds, *torchrun, "-m", "tools.benchmark.first_step"),
            "samerun": functools.partial(seconds, "-m", "framework", "run", f"--config_file={config}", "--nproc=2"),
        }
        times = in_turns(measures, rounds)
    yield (
        f"Process start to first step, two processes, over torchrun's {median(times['torchrun']):.1f} s: "
        f"{ratio(times['samerun'], times['torchrun'])}"
    )


class _Timed(Trainer):
    """Notes when its first step ended, and the memory in use at `configs["stop_at"]`, where it stops."""

    first_step: float | None = None
    transient = ("first_step", "memory", "workers")  # or a resume would bring back the first launch's

    def compute_loss(self, batch: Any) -> Tensor:
        return loss_of(self.model, *batch)

    def after_step(self) -> None:
        self.first_step = self.first_step or time.perf_counter()
        if self.num_iterations == self.configs["stop_at"]:
            self.memory = psutil.Process().memory_info().rss / 1e6
            self.workers = [child.memory_full_info().uss / 1e6 for child in psutil.Process().children()]
            signal.raise_signal(signal.SIGTERM)


def _train(configs: dict[str, Any]) -> tuple[float, float, list[float]]:
    started = time.perf_counter()
    trainer = _Timed(configs)
    with suppress(SystemExit):
        trainer.train()
    return (trainer.first_step or 0) - started, trainer.memory, trainer.workers


def _vectors() -> Any:
    return torch.utils.data.TensorDataset(*vectors())


def resuming(rounds: int) -> Iterator[str]:
    def configs(folder: Path) -> dict[str, Any]:
        optim = {"scheduler": {"name": "StepLR", "step_size": 1000}}
        train = {"batch_size": 32, "iters": 10**6, "log_every": 1}
        return {"model": mlp, "data": {"train": _vectors}, "optim": optim, "train": train, "out_dir": str(folder)}

    def resume(steps: int) -> Any:
        copy = shutil.copytree(Path(scratch, str(steps)), Path(tempfile.mkdtemp(dir=scratch), "run"))
        return in_processes(1, _train, configs(copy) | {"trainer_mode": "train_resume", "stop_at": steps + 1})

    with tempfile.TemporaryDirectory() as scratch:
        for steps in (2_000, 20_000):
            in_processes(1, _train, configs(Path(scratch, str(steps))) | {"stop_at": steps})
        early, late = in_turns({str(n): functools.partial(resume, n) for n in (2_000, 20_000)}, rounds).values()
    for column, what, unit in ((0, "Time to resume", "s"), (1, "Memory after a resume", "MB")):
        before, after = ([result[column] for result in results] for results in (early, late))
        yield f"{what} at step 20,000, over step 2,000's {median(before):.3g} {unit}: {ratio(after, before)}"


def large_datasets(rounds: int) -> Iterator[str]:
    def first_batch(count: int) -> Any:
        data = {"name": "hdf5", "path": f"{scratch}/{count}.h5"}
        model = {"name": "Linear", "in_features": 4, "out_features": 10}
        train = {"batch_size": 256, "iters": 10**6}
        configs = {"model": model, "data": {"train": data, "num_workers": 2}, "train": train, "out_dir": "run"}
        return in_processes(1, _train, configs | {"stop_at": 500})

    counts = (1_000_000, 10_000_000)
    with tempfile.TemporaryDirectory() as scratch:
        for count in counts:
            with h5py.File(f"{scratch}/{count}.h5", "w") as file:
                file["inputs"], file["targets"] = np.ones((count, 4), np.uint8), np.zeros(count, np.uint8)
        results = in_turns({f"{count:,}": functools.partial(first_batch, count) for count in counts}, rounds)
    for count, (name, found) in zip(counts, results.items(), strict=True):
        started = time.perf_counter()
        np.random.RandomState(0).permutation(count)
        shuffle = time.perf_counter() - started
        yield (
            f"{name} samples: first step after {median(result[0] for result in found):.2f} s, and "
            f"{median(max(result[2]) for result in found):.0f} MB private to a worker. "
            f"A shuffled index alone takes {shuffle:.2f} s and {8 * count / 1e6:.0f} MB"
        )
    sizes = {"a thousand": 10**3, "ten billion": 10**10}
    results = in_turns({name: functools.partial(in_processes, 1, _on_zeros, n) for name, n in sizes.items()}, rounds)
    for name, found in results.items():
        seconds, memory = (median(result[part] for result in found) for part in (0, 1))
        yield f"With {name} samples that take no room: first step after {seconds:.2f} s, with {memory:.0f} MB in all"


def _on_zeros(count: int) -> Any:
    zeros = torch.utils.data.TensorDataset(
        torch.zeros(4).expand(count, 4), torch.zeros((), dtype=torch.long).expand(count)
    )
    model, train = {"name": "Linear", "in_features": 4, "out_features": 10}, {"batch_size": 256, "iters": 10**6}
    return _train({"model": model, "data": {"train": zeros}, "train": train, "out_dir": "run", "stop_at": 500})
