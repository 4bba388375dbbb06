"""What a job inherits from the process that it is forked from."""

import os

import pytest

from framework.cluster import fork_server
from framework.distributed.launchers import current_launcher

pytest.importorskip("cloudpickle")
pytest.importorskip("threadpoolctl")


def count_a_lease_of_two():
    """torch's own count and its cache. Only the CUDA build's question to NVML is replaced."""
    import torch

    os.environ["CUDA_VISIBLE_DEVICES"] = "GPU-a,GPU-b"
    torch.cuda._is_compiled = lambda: True
    torch.cuda._device_count_nvml = lambda: len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    return torch.cuda.device_count()


@pytest.mark.slow
def test_a_job_counts_its_own_gpus():
    assert fork_server.call(count_a_lease_of_two) == 2


@pytest.mark.slow
def test_a_job_joins_no_group_of_the_commands(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert not fork_server.call(current_launcher).started_us
