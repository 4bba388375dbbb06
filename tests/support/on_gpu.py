"""What tests/test_gpu.py runs in processes that can see the GPUs."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from framework.distributed.ballot import SEATS, Ballot
from framework.distributed.context import join, leave
from framework.engine.gradients import DistributedGradients
from framework.errors import RunFailure
from framework.tasks.classification import ClassificationTrainer
from tests.support import files


def network():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 6 * 6, 4))


def images():
    return TensorDataset(torch.randn(256, 3, 8, 8), torch.randint(4, (256,)))


def config(out_dir, workers=0, **train):
    return {
        "model": network,
        "data": {"train": images, "num_workers": workers},
        "optim": {"clip_grad_norm": 1.0, "scheduler": {"name": "cosine"}},
        "train": {"batch_size": 32, "micro_batch_size": 16, "iters": 20, "channels_last": True, **train},
        "checkpoint": {"every": None},
        "ema": {},
        "out_dir": out_dir,
    }


def steps_without_sync(precision, workers):
    class Strict(ClassificationTrainer):
        def after_step(self):
            torch.cuda.set_sync_debug_mode("error" if 3 <= self.num_iterations < 15 else "default")

    trainer = Strict(config("run", workers, precision=precision))
    trainer.train()
    assert trainer.device.type == "cuda" and trainer.optimizer.defaults["fused"]


def ddp_alone():
    """One rank never uses DDP by itself, so this hands it the parts."""
    device = join("cuda").device
    assert torch.distributed.get_backend() == "nccl"
    model, ballot = nn.Linear(4, 2).to(device), Ballot()
    batches = torch.randn(2, 5, 4, device=device)
    expected = torch.autograd.grad(model(batches).square().sum(), list(model.parameters()))
    ballot.cast("tag", [torch.ones((), device=device)], [2.0] * (SEATS - 1))
    DistributedGradients(model, ballot, {}).accumulate([lambda x=x: model(x).square().sum() for x in batches], None)
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], list(expected))
    assert list(ballot.count(drain=True)) == [("tag", [1.0] + [2.0] * (SEATS - 1))]
    leave()


def under_a_memory_limit():
    """Half of the card, of which each sample takes a twentieth, and the trial's headroom a tenth."""
    half = torch.cuda.get_device_properties(0).total_memory // 2
    torch.cuda.set_per_process_memory_fraction(0.5)

    class Hungry(ClassificationTrainer):
        def compute_loss(self, batch):
            torch.empty(len(batch[0]) * half // 20, dtype=torch.uint8, device=self.device)
            return super().compute_loss(batch)

    with pytest.raises(RunFailure, match=r"train\.micro_batch_size"):
        Hungry(config("whole", micro_batch_size=None)).train()
    Hungry(config("auto", micro_batch_size="auto")).train()
    assert files.load("auto")["micro_batch_size"] == 16


def compiled_like_eager(mode):
    train = {"tf32": False, "log_every": 1, "micro_batch_size": 16 if mode == "default" else None}
    for name, choice in (("eager", False), ("compiled", mode)):
        ClassificationTrainer(config(name, compile=choice, **train)).train()
    assert files.curve("compiled", "train/loss") == pytest.approx(files.curve("eager", "train/loss"), abs=0.02)
