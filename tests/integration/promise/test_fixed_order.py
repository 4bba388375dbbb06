"""`train.bitwise`'s reducer: its bits, when it sends, and how much it holds."""

import functools
import hashlib
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from framework import Trainer, UsageError
from framework import device as devices
from framework.data.batch_plan import StepLayout
from framework.distributed.group import join
from framework.parallel.fixed_order import FixedOrderReducer
from framework.parallel.mesh import Mesh
from framework.parallel.tree_exchange import TreeExchange
from framework.parallel.used_parameters import UsedParameters
from tests.support import files, toy
from tests.support.gpus import ON_GPUS
from tests.support.gradient_cases import Case, digest
from tests.support.groups import in_group
from tests.support.project import PATIENCE

SEEDS = range(40)
OF_0_2_0 = "3c4e739f73755eda155b866cbcc98cd6b259b95ec594cdb6350cc4ea6f793132"  # by the reducer of commit 37ce7e4


def reducer_for(model, bucket_bytes, node="job"):
    mesh = Mesh.of(join(), node)
    context = mesh.data_parallel_context()
    model.to(context.device)
    return FixedOrderReducer(model, context, UsedParameters(context), TreeExchange(mesh), bucket_bytes), context


def sums_of_cases(seeds, node="job"):
    digests = []
    for case in map(Case, seeds):
        reducer, context = reducer_for(case.model, case.bucket_bytes, node)
        for step, count in enumerate(case.counts):
            layout = StepLayout.cut(count, 1, context.dp_size, 2)
            reducer.accumulate(case.forwards(step, layout.shares[context.dp_rank]), layout)
            assert all(p.grad is None or p.grad.stride() == p.stride() for p in case.model.parameters())
            digests.append(digest(case.take_gradients()))
    return digests


@functools.cache
def by_definition(seeds):
    return [digest(case.by_definition(step)) for case in map(Case, seeds) for step in range(len(case.counts))]


@pytest.mark.oldest
def test_the_definition_is_the_arithmetic_of_0_2_0():
    assert hashlib.sha256("".join(by_definition(SEEDS)).encode()).hexdigest() == OF_0_2_0


MANY = [
    pytest.param(*shape, marks=pytest.mark.slow) for shape in [(3, 1), (4, 2), (4, 4), (5, 5), (6, 2), (6, 3), (7, 7)]
]


@pytest.mark.parametrize(("ranks", "node"), [(1, 1), (2, 2), (3, 3), *MANY])
@pytest.mark.oldest
def test_any_ranks_micro_batches_and_buckets_give_those_bits(ranks, node):
    seeds = SEEDS if ranks <= 2 else SEEDS[ranks % 4 :: 4]
    assert in_group(ranks, sums_of_cases, seeds, node) == [by_definition(seeds)] * ranks


@ON_GPUS
@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "seeds"), [(2, SEEDS[:12]), (4, SEEDS[12:16])], ids=["one node", "two nodes"])
def test_so_they_do_on_devices(gpus, ranks, seeds):
    assert gpus.call(ranks, sums_of_cases, seeds, 2) == [by_definition(seeds)] * ranks


def sends_during_backward():
    """The model's first layer is registered last, and one is never used. Neither may hold the buckets up."""
    *layers, _, first = model = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))
    reducer, context = reducer_for(model, 200)
    layout, has_sent, all_to_all = StepLayout.cut(2, 1, 2, 2), threading.Event(), dist.all_to_all_single
    dist.all_to_all_single = lambda *arguments: (all_to_all(*arguments), has_sent.set())
    seen = []

    def forward(is_watched):
        hidden = first(torch.ones(8))
        if is_watched:
            hidden.register_hook(lambda _: seen.append(has_sent.wait(PATIENCE)))
        return nn.Sequential(*layers)(hidden).sum()

    for is_watched in (False, True):
        model.zero_grad()
        has_sent.clear()
        reducer.accumulate([functools.partial(forward, is_watched)], layout)
    return seen, context.dp_size


@pytest.mark.oldest
def test_a_bucket_is_sent_while_the_backward_pass_goes_on():
    assert in_group(2, sends_during_backward) == [([True], 2)] * 2


def copies_held(count):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(64)))
    reducer, context = reducer_for(model, 2**15)
    layout, inputs = StepLayout.cut(count, 1, context.dp_size, 2), torch.ones(64, device=context.device)
    before = getattr(torch, context.device.type).memory_allocated()
    getattr(torch, context.device.type).reset_peak_memory_stats()
    for _ in range(2):
        model.zero_grad()
        reducer.accumulate([lambda: model(inputs).sum()] * len(layout.shares[context.dp_rank]), layout)
    return (devices.peak_memory(context.device) - before) / sum(p.nbytes for p in model.parameters())


def copies_after_warming_up(count):
    copies_held(2)  # a GPU's libraries take their workspaces
    return copies_held(count)


@ON_GPUS
@pytest.mark.slow
def test_the_pending_sums_are_spread_over_the_ranks(gpus):
    """Beside the gradients and the buckets, 15 micro-batches on two ranks leave two pending sums of half a copy."""
    assert all(3 <= copies < 3.25 for copies in gpus.call(2, copies_after_warming_up, 15))


class Recomputing(Trainer):
    """From its third step on, the first layer gets gradients from the outer backward pass and then from two inner."""

    def build_model(self):
        return nn.ModuleList(nn.Linear(6, 6) for _ in range(4))

    def compute_loss(self, batch):
        shared, *others = self.model
        hidden = others[0](batch["x"])
        for _ in range(2 if self.num_iterations >= 2 else 0):
            hidden = checkpoint(shared, hidden, use_reentrant=True).tanh()
        return others[2](others[1](shared(hidden))).square().mean()


def bitwise(folder, trainer, **changes):
    toy.train(folder, trainer, eval=False, train__bitwise=True, train__micro_batch_size=3, **changes)


@pytest.mark.oldest
def test_reentrant_checkpointing_keeps_its_bits_in_small_buckets(tmp_path):
    bitwise(tmp_path / "one", Recomputing)
    in_group(3, bitwise, tmp_path / "three", Recomputing, distributed__ddp={"bucket_cap_mb": 1e-4})
    files.assert_same_bits(*(files.load(tmp_path / name)["model"] for name in ("three", "one")))


def clip(layers):
    nn.utils.clip_grad_norm_(layers.parameters(), 0.01)


def through_data(layers):
    layers[3].weight.grad.data.neg_()


def replace(layers):
    layers[3].weight.grad = layers[3].weight.grad / 2


def once_more(layers):
    with torch.enable_grad():
        layers[3].weight.sum().backward()


def by_hand(layers):
    """For a weight that is no part of the graph, as a fused kernel would."""
    layers[1].weight.grad = layers[3].weight.grad.clone()


def only_read(layers):
    return layers[3].weight.grad.norm()


def meddling(meddle, first_step):
    class Meddling(Recomputing):
        def compute_loss(self, batch):
            def hook(gradient):
                factor = meddle(self.model) if self.num_iterations >= first_step else None
                return gradient if factor is None else gradient * factor

            (hidden := self.model[0](batch["x"])).register_hook(hook)
            return nn.Sequential(*self.model[2:])(hidden).square().mean()

    return Meddling


WRITERS = [clip, through_data, replace, once_more, by_hand]
SMALL_BUCKETS = {"distributed__ddp": {"bucket_cap_mb": 1e-4}, "train__iters": 4}


def meddle_in_each_way(folder, **changes):
    for meddle, first_step in [*((writer, 0) for writer in WRITERS), (only_read, 2)]:
        bitwise(folder / meddle.__name__, meddling(meddle, first_step), **changes)


def assert_same_in_each_way(folder):
    for meddle in (*WRITERS, only_read):
        files.assert_same_bits(*(files.load(folder / name / meddle.__name__)["model"] for name in ("two", "one")))


@pytest.mark.oldest
def test_a_hook_may_read_and_change_any_gradient(tmp_path):
    meddle_in_each_way(tmp_path / "one", train__iters=4)
    in_group(2, meddle_in_each_way, tmp_path / "two", **SMALL_BUCKETS)
    assert_same_in_each_way(tmp_path)


@ON_GPUS
@pytest.mark.slow
def test_so_it_may_on_devices(tmp_path, gpus):
    gpus.call(1, meddle_in_each_way, tmp_path / "one", train__iters=4)
    gpus.call(2, meddle_in_each_way, tmp_path / "two", **SMALL_BUCKETS)
    assert_same_in_each_way(tmp_path)


def meddle_late(folder, meddle):
    with pytest.raises(UsageError, match=r"--set distributed.ddp.bucket_cap_mb=1,"):
        bitwise(folder / "stopped", meddling(meddle, 2), **SMALL_BUCKETS)


def take_the_advice(folder, meddle):
    bitwise(folder, meddling(meddle, 2), distributed__ddp={"bucket_cap_mb": 1}, train__iters=4)


@pytest.mark.parametrize(
    "meddle", [through_data, *(pytest.param(w, marks=pytest.mark.slow) for w in (replace, once_more))]
)
@pytest.mark.oldest
def test_a_change_to_a_gradient_that_has_gone_is_never_lost_silently(tmp_path, meddle):
    in_group(2, meddle_late, tmp_path, meddle)
    in_group(2, take_the_advice, tmp_path / "two", meddle)
    bitwise(tmp_path / "one", meddling(meddle, 2), train__iters=4)
    files.assert_same_bits(*(files.load(tmp_path / name)["model"] for name in ("two", "one")))


class Talking(Recomputing):
    """Its loss makes a collective of its own, while the wave before is still being sent."""

    def compute_loss(self, batch):
        if dist.is_initialized():
            dist.all_reduce(count := torch.ones(1))
            assert count == dist.get_world_size()
        return nn.Sequential(*self.model)(batch["x"]).square().mean()


@pytest.mark.oldest
def test_the_background_does_not_mix_with_the_collectives_of_a_loss(tmp_path):
    bitwise(tmp_path / "one", Talking)
    in_group(2, bitwise, tmp_path / "two", Talking, distributed__ddp={"bucket_cap_mb": 1e-4})
    files.assert_same_bits(*(files.load(tmp_path / name)["model"] for name in ("two", "one")))
