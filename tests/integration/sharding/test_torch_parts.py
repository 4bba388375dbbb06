"""The private parts of torch that sharding uses, and what is said where torch is too old or a setting cannot work."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from framework import UsageError
from framework import torch_compat as compat
from tests.support import files, sharded, toy
from tests.support.groups import in_group


def a_sharded_unit():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    from framework.distributed.group import join

    rank, unit = join().rank, nn.Linear(1, 3, bias=False)
    unit.weight.data = torch.tensor([[1.0], [2.0], [3.0]])
    fully_shard(unit, mesh=init_device_mesh("cpu", (2,)))
    shard = unit.weight
    unit(torch.ones(1))
    compat.fsdp_end_pass(unit)
    assert compat.class_name(unit) == "Linear" != type(unit).__name__
    assert compat.fsdp_all_gather_input(unit).view(torch.float32).tolist() == [[1, 2], [3, 0]][rank]
    assert compat.sharded_like(shard, 2 * compat.local_tensor(shard)).full_tensor().flatten().tolist() == [2, 4, 6]
    compat.override_for_dtensors({compat.ITEM: lambda *_: 7.0}, applies=lambda tensor: tensor.ndim == 0)
    assert shard.sum().item() == 7

    whole, mine = torch.empty(2), torch.empty(1)
    compat.all_gather_into(whole, torch.full((1,), rank + 1.0), None)
    compat.reduce_scatter_into(mine, whole, dist.group.WORLD).wait()
    return mine.item()


def test_what_sharding_uses():
    assert in_group(2, a_sharded_unit) == [2, 4]


def refusal(folder):
    try:
        toy.train(folder, distributed__shard=True, train__iters=1)
    except UsageError as error:
        return str(error)
    return None


@pytest.mark.oldest
def test_an_older_torch_says_which_one_sharding_needs(tmp_path):
    message = in_group(2, refusal, tmp_path)[0]
    assert message is None if compat.CAN_SHARD else f"needs torch {compat.TORCH_FOR_SHARDING} or newer" in message
    assert len(files.checkpoints(tmp_path)) == compat.CAN_SHARD


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"train__micro_batch_size": "auto", "train__bitwise": False}, "Give a number"),
        ({"train__channels_last": True}, "Turn train.channels_last off"),
        ({"shard": {"param_dtype": "bf16"}}, "which train.bitwise forbids"),
        ({"shard": {"param_dtype": "bf16"}, "train__bitwise": False}, 'needs train.precision to be "bf16"'),
        ({"shard": {"within": "nod"}}, "distributed.shard.within"),
        ({"shard": {"module": "Block"}}, "Did you mean 'modules'"),
        ({"shard": {"modules": "Blok"}}, "Did you mean 'Block'"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_on_one_process_too(changes, words):
    with pytest.raises(UsageError, match=words):
        sharded.Language(sharded.config(**changes))
