"""The one all-reduce of a step on several processes."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from framework import Trainer
from framework.distributed.group import join
from tests.support import files, toy
from tests.support.gpus import REAL
from tests.support.groups import in_group

pytestmark = pytest.mark.oldest


def collectives_of_steps(folder, norm=False):
    class Profiled(toy.Toy):
        def after_step(self):
            {4: profile.start, 9: profile.stop}.get(self.num_iterations, lambda: None)()

    profile = torch.profiler.profile()
    toy.train(folder, Profiled, model__norm=norm, train__log_every=100, eval=False, checkpoint=False)
    return [event.name for event in profile.events() if event.name.startswith("c10d::")]


def test_a_step_with_unused_parameters_sends_one_message(tmp_path):
    assert in_group(2, collectives_of_steps, tmp_path) == [["c10d::allreduce_"] * 5] * 2


def test_buffers_of_several_dtypes_take_one_more(tmp_path):
    assert in_group(2, collectives_of_steps, tmp_path, True) == [["c10d::allreduce_", "c10d::broadcast_"] * 5] * 2


def odd_tensors(value):
    kinds = [(3, torch.bool), (3, torch.bfloat16), ((), torch.int64), (0, torch.float64), (1, torch.complex128)]
    ones = [torch.ones(shape, dtype=dtype) for shape, dtype in kinds]
    return [(one * value).to(one.dtype) for one in ones] + [(torch.arange(6.0) + value).view(2, 3).T]


def broadcast_odd_tensors():
    context = join("cpu", 60)
    context.broadcast(tensors := odd_tensors(0 if context.rank else 7))
    files.assert_same_bits(tensors, odd_tensors(7))


def test_one_message_holds_any_dtypes_and_strides():
    in_group(2, broadcast_odd_tensors)


def order_of_backward_passes(folder):
    order = []

    class Watched(toy.Toy):
        def before_training(self):
            self.model.head.weight.register_post_accumulate_grad_hook(lambda _: order.append("head is ready"))
            self.model.body.register_forward_hook(watch)

    def watch(module, inputs, output):
        output.register_hook(lambda _: order.append("body begins"))

    toy.train(folder, Watched, train__iters=3, eval=False, checkpoint=False)
    return order[-4:]


def test_a_gradient_can_be_sent_while_the_backward_pass_goes_on(tmp_path):
    assert in_group(2, order_of_backward_passes, tmp_path) == [["head is ready", "body begins"] * 2] * 2


class Shuffled(Trainer):
    """The order in which the gradients arrive changes from step to step."""

    def build_model(self):
        return nn.ModuleList(nn.Linear(6, 6) for _ in range(8))

    def compute_loss(self, batch):
        x = batch["x"]
        for number in torch.randperm(8, generator=torch.Generator().manual_seed(self.num_iterations))[:6]:
            x = self.model[number](x).tanh()
        return x.square().mean()


def broken_and_unbroken(folder):
    changes = {"distributed__ddp": {"bucket_cap_mb": 4e-4}, "eval": False}
    toy.train(folder / "unbroken", Shuffled, **changes)
    toy.train(folder / "broken", Shuffled, pause_at=5, **changes)
    toy.resume(folder / "broken", Shuffled, **changes)


def test_three_ranks_add_in_the_same_order_whichever_step_they_start_at(tmp_path):
    in_group(3, broken_and_unbroken, tmp_path)
    files.assert_same_bits(*(files.load(tmp_path / name)["model"] for name in ("broken", "unbroken")))


def has_gradient(weight):
    assert weight.grad is not None


class Rare(Trainer):
    """Only some samples use the second table, whose gradient a hook doubles."""

    def build_model(self):
        tables = nn.ModuleList(nn.Embedding(60, 2, sparse=self.configs["sparse"]) for _ in range(2))
        tables[1].weight.register_hook(lambda gradient: gradient * 2)
        tables[1].weight.register_post_accumulate_grad_hook(has_gradient)
        return tables

    def compute_loss(self, batch):
        rare = batch["index"][batch["index"] % 5 == 0]
        loss = self.model[0](batch["index"]).square().sum()
        return (loss + self.model[1](rare).square().sum() if len(rare) else loss) / len(batch["index"])


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_hooks_and_sparse_gradients_of_parameters_that_a_rank_leaves_out(tmp_path, sparse, batch_size):
    """Adam would move a parameter that got zeros in place of no gradient."""
    changes = {"sparse": sparse, "optim": {"name": "SparseAdam" if sparse else "Adam", "lr": 0.1}, "eval": False}
    changes |= {"train__batch_size": batch_size, "train__micro_batch_size": 1}
    toy.train(tmp_path / "one", Rare, **changes)
    in_group(2, toy.train, tmp_path / "two", Rare, **changes)
    one, two = (files.load(tmp_path / name) for name in ("one", "two"))
    torch.testing.assert_close(two["model"], one["model"])
    torch.testing.assert_close(two["optimizer"]["state"], one["optimizer"]["state"])
    assert 0 < one["optimizer"]["state"][1]["step"] < 12


class Looking(Trainer):
    """The table's rows are added to a layer's output, so the values of its gradient share that output's memory.

    With `tied`, the table is also the head, and so its gradient is dense.
    """

    def build_model(self):
        return nn.ModuleList([nn.Linear(6, 2), nn.Embedding(60, 2, sparse=True)])

    def compute_loss(self, batch):
        layer, table = self.model
        rows = layer(batch["x"]) + table(batch["index"] % 7)
        return (rows @ table.weight.T if self.configs["tied"] else rows).square().mean()


def look_up(folder, tied):
    changes = {"optim": {"name": "SGD", "lr": 0.1}, "train__batch_size": 4, "train__micro_batch_size": 2}
    toy.train(folder, Looking, tied=tied, eval=False, **changes)


def look_up_under_nccls_rule(folder, tied):
    def refuse(*arguments):
        raise RuntimeError("This back end takes no sparse tensor.")

    library = torch.library.Library("c10d", "IMPL")
    library.impl("allreduce_", refuse, "SparseCPU")
    with pytest.raises(RuntimeError, match="takes no sparse tensor"):
        join().all_reduce_sum(torch.eye(2).to_sparse())
    look_up(folder, tied)


@pytest.mark.parametrize("tied", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sparse_gradients_are_summed_by_a_back_end_that_takes_no_sparse_tensor(tmp_path, tied):
    look_up(tmp_path / "one", tied)
    in_group(2, look_up_under_nccls_rule, tmp_path / "two", tied)
    torch.testing.assert_close(*(files.load(tmp_path / name)["model"] for name in ("two", "one")))


@pytest.mark.gpu
def test_sparse_gradients_are_summed_by_nccl(tmp_path):
    REAL.call(2, look_up, tmp_path / "two", False)
    REAL.call(1, look_up, tmp_path / "one", False)
    torch.testing.assert_close(*(files.load(tmp_path / name)["model"] for name in ("two", "one")))


class Reentrant(toy.Toy):
    def compute_loss(self, batch):
        return checkpoint(self.model.head, self.model.body(batch["x"]), use_reentrant=True).square().mean()


def test_reentrant_checkpointing_is_never_silently_wrong(tmp_path):
    with pytest.raises(AssertionError, match="use_reentrant=False"):
        in_group(2, toy.train, tmp_path, Reentrant, eval=False)
