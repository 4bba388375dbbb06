"""`pytest -m gpu`"""

import functools
import os
import subprocess
import sys

import pytest
import torch

from tests.support import files, parts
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


def call_on_gpu(project, scenario, *arguments, **env):
    """Starts a function of tests/support/on_gpu.py."""
    code = f"from tests.support import on_gpu; on_gpu.{scenario}(*{arguments!r})"
    return project.spawn([sys.executable, "-c", code], env=WITH_GPUS | env)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("workers", [0, 2])
def test_an_ordinary_step_never_waits_for_the_gpu(project, precision, workers):
    need_gpus(1)
    call_on_gpu(project, "steps_without_sync", precision, workers).ends_with(0)


def test_ddp_over_nccl_in_a_group_of_one(project):
    need_gpus(1)
    call_on_gpu(project, "ddp_alone").ends_with(0)


def test_auto_finds_a_size_under_a_real_limit(project):
    need_gpus(1)
    call_on_gpu(project, "under_a_memory_limit").ends_with(0)


def test_two_ranks_that_share_a_gpu_end_like_one(project):
    need_gpus(1)
    changes = sets(train__micro_batch_size=6, train__deterministic=True, train__tf32=False)
    project.run("--nproc=1", "--out_dir=one", *changes, env=WITH_GPUS)
    [port] = parts.free_ports(1)
    group = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    flags = ("--device=cuda", *changes, *sets(distributed__backend="gloo"))
    for job in [project.start(*flags, env=WITH_GPUS | group | {"RANK": rank}) for rank in "01"]:
        job.ends_with(0)
    two, one = files.load(project.folder)["model"], files.load(project.root / "one")["model"]
    torch.testing.assert_close(two, one, atol=1e-3, rtol=1e-3)


def test_a_run_moves_between_the_cpu_and_a_gpu(project):
    need_gpus(1)
    for stop, device in ((3, "cpu"), (6, "cuda"), (99, "cpu")):
        flags = ("--nproc=1", f"--device={device}", "--trainer_mode=train_resume", *sets(events={stop: "SIGTERM"}))
        project.run(*flags, env=WITH_GPUS, status=0 if stop == 99 else 143)
    assert list(files.curve(project.folder, "train/loss")) == list(range(1, 13))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_learns_what_an_eager_one_does(project, mode):
    need_gpus(1)
    call_on_gpu(project, "compiled_like_eager", mode).ends_with(0)
