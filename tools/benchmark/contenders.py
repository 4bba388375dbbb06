"""The same training, five ways. Each calls `tick` after every step, and reads the loss on every fiftieth."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tools.benchmark.workloads import LEARNING_RATE, Samples, Workload, loss_of

LOG_EVERY = 50


@dataclass
class Entry:
    """One contender's run, on one rank."""

    workload: Workload
    steps: int
    device: torch.device
    tick: Callable[[], None]

    def __post_init__(self) -> None:
        self.rank, self.processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        torch.manual_seed(0)
        self.model, self.tensors = self.workload.model(), self.workload.tensors()
        # One epoch, so that no contender pays for starting its loader again.
        self.samples = Samples(*self.tensors, self.steps * self.workload.batch_size * self.processes)

    def loader(self, **options: Any) -> DataLoader[Any]:
        on_gpu = self.device.type == "cuda"
        options = {"batch_size": self.workload.batch_size, "shuffle": "sampler" not in options} | options
        return DataLoader(self.samples, num_workers=self.workload.workers, pin_memory=on_gpu, **options)

    def wrapped(self, **options: Any) -> nn.Module:
        if self.processes == 1:
            return self.model.to(self.device)
        dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
        return DistributedDataParallel(self.model.to(self.device), **options)

    def shuffled_loader(self) -> DataLoader[Any]:
        return self.loader(sampler=DistributedSampler(self.samples)) if self.processes > 1 else self.loader()


def _loop(entry: Entry, model: nn.Module, batches: Iterable[Any], optimizer: Any, non_blocking: bool) -> None:
    for step, batch in enumerate(batches, start=1):
        inputs, targets = (tensor.to(entry.device, non_blocking=non_blocking) for tensor in batch)
        optimizer.zero_grad()
        if entry.workload.bf16:
            with torch.autocast(entry.device.type, torch.bfloat16):
                loss = loss_of(model, inputs, targets)
        else:
            loss = loss_of(model, inputs, targets)
        loss.backward()
        optimizer.step()
        if step % LOG_EVERY == 0:
            print(step, loss.item())
        entry.tick()


def baseline(entry: Entry) -> None:
    """As torch's tutorials have it."""
    model = entry.wrapped()
    _loop(entry, model, entry.shuffled_loader(), torch.optim.AdamW(model.parameters(), LEARNING_RATE), False)


def limit(entry: Entry) -> None:
    """That loop, with every option that Samerun uses."""
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    if entry.device.type == "cpu":
        from framework.engine.host_allocator import keep_freed_memory

        keep_freed_memory()
    if entry.workload.channels_last:
        entry.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    model = entry.wrapped(gradient_as_bucket_view=True)
    batches: Iterable[Any] = entry.shuffled_loader()
    if entry.workload.whole_batches:
        order = torch.randperm(len(entry.samples))[entry.rank :: entry.processes] % entry.samples.rows
        batches = ([t.index_select(0, rows) for t in entry.tensors] for rows in order.split(entry.workload.batch_size))
    _loop(entry, model, batches, torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True), True)


def lightning(entry: Entry) -> None:
    """On its defaults, less the progress bar, the logger and checkpoints."""
    from lightning import pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = entry.model

        def training_step(self, batch: Any) -> Tensor:
            loss = loss_of(self.model, *batch)
            if (self.global_step + 1) % LOG_EVERY == 0:
                print(self.global_step + 1, loss.item())
            return loss

        def on_train_batch_end(self, *_: Any, **__: Any) -> None:
            entry.tick()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), LEARNING_RATE)

    pl.Trainer(
        accelerator=entry.device.type,
        devices=entry.processes,
        precision="bf16-mixed" if entry.workload.bf16 else "32-true",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Module(), entry.loader())


def accelerate(entry: Entry) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=entry.device.type == "cpu", mixed_precision="bf16" if entry.workload.bf16 else "no")
    optimizer = torch.optim.AdamW(entry.model.parameters(), LEARNING_RATE)
    model, optimizer, loader = accelerator.prepare(entry.model, optimizer, entry.loader())
    for step, batch in enumerate(loader, start=1):
        optimizer.zero_grad()
        loss = loss_of(model, *batch)
        accelerator.backward(loss)
        optimizer.step()
        if step % LOG_EVERY == 0:
            print(step, loss.item())
        entry.tick()


def samerun(entry: Entry, saves_once_at: int | None = None, **train: Any) -> None:
    """On its defaults, with its log and metrics files, less checkpoints. `train` has further keys of that section."""
    from framework import Trainer

    class Contender(Trainer):
        def compute_loss(self, batch: Any) -> Tensor:
            return loss_of(self.model, *batch)

        def after_step(self) -> None:
            entry.tick()
            if self.num_iterations == saves_once_at:
                self.request_save()

    workload = entry.workload
    train = {
        "batch_size": workload.batch_size * entry.processes,
        "iters": entry.steps,
        "precision": "bf16" if workload.bf16 else "fp32",
        "channels_last": workload.channels_last,
    } | train
    dataset = TensorDataset(*entry.tensors) if workload.whole_batches else entry.samples
    configs = {"model": entry.model, "data": {"train": dataset, "num_workers": workload.workers}, "train": train}
    checkpoint = {"every": None} if saves_once_at else False
    Contender(configs | {"optim": {"lr": LEARNING_RATE}, "checkpoint": checkpoint, "out_dir": "run"}).train()


CONTENDERS = (baseline, limit, lightning, accelerate, samerun)
