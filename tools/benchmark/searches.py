"""What a search costs for each run, measured on runs that do next to nothing."""

import contextlib
import io
import itertools
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from framework.cli.main import main

_CONFIG = """
import os, time

began = time.time()
import torch
from tools.benchmark.workloads import Samples, mlp, vectors

with open(os.path.dirname(__file__) + "/times", "a") as file:
    print(began, file=file)
torch.manual_seed(0)  # or a member would come back to other data
samples = Samples(*vectors(), 64)
trainer_configs = {
    "model": mlp,
    "data": {"train": samples, "evaluate": {"val": samples}},
    "optim": {"lr": 0.001},
    "train": {"batch_size": 64, "iters": 20},
    "checkpoint": {"every": None},
    "eval": {"every": None},
}
"""
_PARAMETERS = "metric: {name: val/loss, goal: minimize}\nparameters: {optim.lr: {min: 1e-4, max: 1e-2}}\n"
_SEARCHES = {
    "A trial of one step": ("study", "method: random\nrun_cap: 40\n", "--set=train.iters=1"),
    "A trial of one step on two processes": (
        "study",
        "method: random\nrun_cap: 20\n",
        "--set=train.iters=1",
        "--nproc=2",
    ),
    "A member's interval of one step": ("pbt", "population: 2\ninterval: 1\n"),
}


def overheads(rounds: int) -> Iterator[str]:
    for what, (command, head, *flags) in _SEARCHES.items():
        with tempfile.TemporaryDirectory() as project:
            config = Path(project, "output/classification/mlp/mlp/mlp.py")
            config.parent.mkdir(parents=True)
            config.write_text(_CONFIG)
            (file := config.with_name("search.yaml")).write_text(head + _PARAMETERS)
            with contextlib.redirect_stdout(io.StringIO()):
                if main([command, f"--config_file={config}", f"--study_file={file}", "--device=cpu", *flags]):
                    raise RuntimeError(f"samerun {command} failed")
            starts = sorted(map(float, config.with_name("times").read_text().split()))[-38:][
                :: 2 if "--nproc=2" in flags else 1
            ]
        gaps = [later - earlier for earlier, later in itertools.pairwise(starts)]
        yield f"{what}, from its start to the next one's: {statistics.median(gaps):.2f} s, at most {max(gaps):.2f} s"
