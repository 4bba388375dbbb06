"""`pytest -m gpu`"""

import functools
import os
import subprocess
import sys

import pytest

from tests.support import files
from tests.support.project import environment, sets

pytestmark = pytest.mark.gpu

VISIBLE = os.environ["SAMERUN_TEST_GPUS"]
WITH_GPUS = {"CUDA_VISIBLE_DEVICES": None if VISIBLE == "all" else VISIBLE}


@functools.cache
def gpu_count():
    command = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.check_output(command, env=environment(**WITH_GPUS)))


def need_gpus(count):
    if gpu_count() < count:
        pytest.skip(f"needs {count} GPU(s)")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("processes", [1, 2])
def test_resuming_is_exact(project, processes, precision):
    need_gpus(processes)
    changes = sets(
        train__deterministic=True, train__precision=precision, train__micro_batch_size=6, data__num_workers=1
    )
    flags = ("--nproc", processes, "--device", "cuda", *changes)
    project.run(*flags, "--out_dir=unbroken", env=WITH_GPUS)
    project.run(*flags, *sets(events={5: "SIGTERM"}), env=WITH_GPUS, status=143)
    project.run(*flags, "--trainer_mode=train_resume", env=WITH_GPUS)
    files.assert_same_run(project.folder, project.root / "unbroken")


def test_bitwise_is_the_same_on_one_and_two_gpus(project):
    need_gpus(2)
    for count in (1, 2):
        project.run(
            "--nproc", count, f"--out_dir={count}", *sets(train__bitwise=True, train__micro_batch_size=4), env=WITH_GPUS
        )
    files.assert_same_run(project.root / "2", project.root / "1")
