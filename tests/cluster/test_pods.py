"""A pod's place, from the variables of each system."""

import json
import os
import socket

import pytest

from framework.distributed import pods
from framework.distributed.pods import Pod, detect_pod
from framework.errors import UsageError

TRAIN_JOB = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "head", "PET_MASTER_PORT": "23456"}
INDEXED = {"PET_NNODES": "2", "JOB_COMPLETION_INDEX": "1", "MASTER_ADDR": "job-0.job", "SAMERUN_JOB_ID": "u"}
HOSTS = ["algo-1", "algo-2"]
ON_ETH0 = {"GLOO_SOCKET_IFNAME": "eth0", "NCCL_SOCKET_IFNAME": "eth0"}


@pytest.fixture
def detect(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "job-1")
    return lambda variables: monkeypatch.setattr(os, "environ", variables) or detect_pod()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        (TRAIN_JOB | {"PET_NPROC_PER_NODE": "8"}, Pod(1, 2, "head", 23456, 8)),
        (TRAIN_JOB | {"PET_NPROC_PER_NODE": "auto", "RANK": "1", "WORLD_SIZE": "2"}, Pod(1, 2, "head", 23456)),
        (TRAIN_JOB | {"RANK": "9", "LOCAL_RANK": "1", "WORLD_SIZE": "16"}, None),  # behind torchrun
        (INDEXED, Pod(1, 2, "job-0.job", job_id="u", hosts=["job-0", "job-1"])),
        ({"JOB_COMPLETION_INDEX": "3"}, None),  # one of an array of runs
        ({"JOB_COMPLETION_INDEX": "1", "MASTER_ADDR": "a", "RANK": "1", "WORLD_SIZE": "2"}, None),
        ({"PET_NNODES": "1", "PET_NPROC_PER_NODE": " 4\n"}, Pod(nproc=4)),
        (
            {"SM_HOSTS": json.dumps(HOSTS), "SM_CURRENT_HOST": "algo-2", "TRAINING_JOB_NAME": "t"},
            Pod(1, 2, "algo-1", job_id="t", hosts=HOSTS, kind="host"),
        ),
    ],
)
def test_places(detect, variables, expected):
    assert detect(variables) == expected


def test_sagemaker_without_its_toolkit(detect, monkeypatch, tmp_path):
    monkeypatch.setattr(pods, "_SAGEMAKER_FILE", file := tmp_path / "resourceconfig.json")
    file.write_text(json.dumps({"current_host": "algo-1", "hosts": HOSTS, "network_interface_name": "eth0"}))
    assert detect({}) == Pod(0, 2, "algo-1", hosts=HOSTS, defaults=ON_ETH0, kind="host")


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (TRAIN_JOB | {"PET_NNODES": "1:4"}, "elastic job"),
        (TRAIN_JOB | {"PET_NNODES": "two"}, "PET_NNODES is 'two'"),
        (TRAIN_JOB | {"PET_NODE_RANK": "2"}, "PET_NODE_RANK is '2'. Set it to a number from 0 to 1"),
        (TRAIN_JOB | {"PET_MASTER_ADDR": ""}, "neither PET_MASTER_ADDR nor MASTER_ADDR"),
        (TRAIN_JOB | {"PET_MASTER_PORT": "tcp://10.0.0.1:80"}, "PET_MASTER_PORT is"),
        (TRAIN_JOB | {"PET_NPROC_PER_NODE": "0"}, "PET_NPROC_PER_NODE is '0'"),
        ({"PET_NNODES": "2"}, "neither PET_NODE_RANK nor JOB_COMPLETION_INDEX"),
        ({"JOB_COMPLETION_INDEX": "1", "MASTER_ADDR": "job-0.job"}, "Set PET_NNODES"),
        ({"SM_HOSTS": "algo-1,algo-2", "SM_CURRENT_HOST": "algo-1"}, "a JSON list"),
    ],
)
def test_mistakes(detect, variables, words):
    with pytest.raises(UsageError, match=words):
        detect(variables)
