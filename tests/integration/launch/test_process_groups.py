"""The process groups of a job: how long they wait, and which device each rank takes."""

import os
import socket
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from framework.distributed.group import join
from framework.distributed.launchers import STORE_FILE, placement
from framework.distributed.rendezvous import shared_store
from framework.metrics.evaluators import _group_of
from framework.torch_compat import extend_timeout
from tests.support import accelerator, parts, toy
from tests.support.gpus import SIMULATED
from tests.support.groups import in_group


def timeouts(made_by, shard=False):
    """Those of the store and of every group that torch knows, in seconds."""
    if made_by == "launch":
        _group_of((0,), join())
    elif made_by == "script":
        rank, size, short = placement().rank, placement().size, timedelta(minutes=10)
        dist.init_process_group("gloo", store=shared_store(), rank=rank, world_size=size, timeout=short)
        shared_store().set_timeout(timedelta(seconds=7260))
    context = toy.Toy(toy.config(distributed__timeout=7200, distributed__shard=shard))._run.context
    toy.Toy(toy.config())  # a later trainer with a shorter timeout takes nothing away
    _group_of((1,), context)
    groups = dist.distributed_c10d._world.pg_map
    found = [group._get_backend(torch.device("cpu")).options._timeout for group in groups] + [shared_store().timeout]
    return len(groups), {timeout.total_seconds() for timeout in found}


@pytest.mark.oldest
@pytest.mark.parametrize("made_by", ["trainer", "launch", "script"])
def test_every_group_waits_longer_than_the_watchdog(made_by):
    assert [found for _, found in in_group(2, timeouts, made_by)] == [{7260}] * 2


@pytest.mark.slow
def test_so_do_the_groups_of_a_sharded_model():
    for count, found in in_group(4, timeouts, "trainer", {"within": 2}):
        assert count >= 4 and found == {7260}


def sum_with_a_late_rank():
    """The group is connected with room to spare, and only then gets the short timeout that is to be extended."""
    rank, group, total = join().rank, dist.new_group(), torch.ones(1)
    group._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(milliseconds=50))
    extend_timeout(group, timedelta(minutes=5))
    extend_timeout(group, timedelta(milliseconds=1))
    time.sleep(0.5 * rank)
    dist.all_reduce(total, group=group)
    return total.item()


def test_an_extended_timeout_holds_for_a_real_collective():
    assert in_group(2, sum_with_a_late_rank) == [2, 2]


def without_local_rank(hosts, gpus, port):
    """As on Kubernetes, where a pod is told only its rank, their number and where to meet."""
    for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", STORE_FILE):
        del os.environ[name]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    socket.gethostname = lambda: hosts[int(os.environ["RANK"])]
    accelerator.install(devices=gpus)
    trainer = toy.Toy(toy.config())
    return trainer.device.index, int(os.environ["LOCAL_RANK"]), placement().local_size


@pytest.mark.parametrize(
    ("hosts", "gpus", "expected"),
    [
        ("ab", 1, [(0, 0, 1), (0, 0, 1)]),
        pytest.param("aa", 1, [(0, 0, 2), (0, 1, 2)], marks=pytest.mark.slow),
        pytest.param("aba", 2, [(0, 0, 2), (0, 0, 1), (1, 1, 2)], marks=pytest.mark.slow),
    ],
)
def test_without_local_rank_the_ranks_of_each_host_are_counted(hosts, gpus, expected):
    SIMULATED.need(gpus)
    assert in_group(len(hosts), without_local_rank, hosts, gpus, *parts.free_ports(1)) == expected
