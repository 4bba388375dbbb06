"""A sharded model's device path, on the simulated accelerator, and with `pytest -m gpu` on real GPUs."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from framework import Trainer
from tests.integration.devices.test_gpu import device_module
from tests.support import files, sharded
from tests.support.gpus import ON_GPUS

pytestmark = [ON_GPUS, pytest.mark.slow]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_run_keeps_its_bits_in_and_out_of_sharding(tmp_path, gpus, precision):
    changes = {"train__precision": precision, "train__iters": 4, "eval__every": 2, "ema": {}}
    gpus.call(1, sharded.train, tmp_path / "plain", shard=False, **changes)
    gpus.call(2, sharded.resume, tmp_path / "moved", pause_at=2, train__activation_checkpointing=True, **changes)
    gpus.call(1, sharded.resume, tmp_path / "moved", pause_at=3, shard=False, **changes)
    gpus.call(2, sharded.resume, tmp_path / "moved", **changes)
    files.assert_same_state(tmp_path / "moved", tmp_path / "plain")
    assert files.deviations(tmp_path / "moved") == [] and "x CPU" not in files.log(tmp_path / "moved")


def stop_and_go_on(folder, **changes):
    sharded.train(folder / "unbroken", **changes)
    sharded.train(folder / "broken", pause_at=2, **changes)
    sharded.resume(folder / "broken", **changes)


@pytest.mark.parametrize(("processes", "bitwise"), [(1, False), (2, False), (2, True)])
def test_offloaded_shards_resume_exactly_and_train_alike(tmp_path, gpus, processes, bitwise):
    changes = {"train__bitwise": bitwise, "train__deterministic": True, "train__iters": 4, "eval__every": 2, "ema": {}}
    gpus.call(processes, stop_and_go_on, tmp_path, shard={"cpu_offload": True}, **changes)
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    gpus.call(1, sharded.train, tmp_path / "plain", shard=False, **changes)
    assert files.curve(tmp_path / "broken", "train/loss") == pytest.approx(
        files.curve(tmp_path / "plain", "train/loss"), rel=1e-3
    )


class Deep(Trainer):
    """16 MiB of weights, in 16 units."""

    def build_model(self):
        return nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(16)))

    def build_train_data(self):
        return TensorDataset(torch.randn(64, 512))

    def compute_loss(self, batch):
        return self.model(batch[0]).square().mean()

    def after_step(self):
        if self.configs["never waits"]:
            device_module().set_sync_debug_mode("error" if 3 <= self.num_iterations < 6 else "default")


def peaks(folder, shard, never_waits=False, **train):
    """In MiB: once the trainer is built, and after training."""
    configs = {"train": {"batch_size": 6, "micro_batch_size": 2, "iters": 7, **train}, "optim": {"clip_grad_norm": 1.0}}
    trainer = Deep(configs | {"out_dir": folder, "distributed": {"shard": shard}, "never waits": never_waits})
    built = device_module().max_memory_allocated() / 2**20
    trainer.train()
    return built, device_module().max_memory_allocated() / 2**20


def test_no_device_ever_holds_the_whole_model(tmp_path, gpus):
    whole, halves, offloaded = (max(gpus.call(2, peaks, tmp_path, s)) for s in (False, True, {"cpu_offload": True}))
    assert whole[0] >= 16 > halves[0] > offloaded[0]
    assert halves[1] < 0.6 * whole[1] and offloaded[1] < 0.4 * whole[1]


@pytest.mark.parametrize("train", [{}, {"bitwise": True}], ids=["default", "bitwise"])
def test_an_ordinary_sharded_step_never_waits_for_the_gpu(tmp_path, gpus, train):
    gpus.call(2, peaks, tmp_path, True, never_waits=True, **train)


def test_two_groups_of_two_keep_the_bits(tmp_path, gpus):
    changes = {"train__iters": 3, "eval": False}
    gpus.call(1, sharded.train, tmp_path / "plain", shard=False, **changes)
    gpus.call(4, sharded.train, tmp_path / "groups", shard={"within": 2}, **changes)
    files.assert_same_state(tmp_path / "groups", tmp_path / "plain")
