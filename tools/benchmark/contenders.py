"""The same training, in each framework. Each calls `tick` after every step, and reads the loss on every fiftieth."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tools.benchmark.workloads import LEARNING_RATE, WholeBatches, Workload, loss_of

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
        self.tuned = False
        # One epoch, so that no contender pays for starting its loader again.
        self.samples = self.workload.dataset(*self.tensors, self.steps * self.workload.batch_size * self.processes)

    def tune(self) -> None:
        """Turn on the options that Samerun uses, and that any framework's user could set."""
        self.tuned = True
        torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
        if self.workload.channels_last:
            self.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if self.device.type == "cpu":
            from framework.parallel.memory_layout import keep_freed_memory

            keep_freed_memory()  # which a user gets from glibc's MALLOC_ variables

    @property
    def ddp_options(self) -> dict[str, Any]:
        return {"gradient_as_bucket_view": True} if self.tuned else {}

    def loader(self, **options: Any) -> DataLoader[Any]:
        on_gpu = self.device.type == "cuda"
        options = {"batch_size": self.workload.batch_size, "shuffle": "sampler" not in options} | options
        dataset = self.samples
        if self.tuned and self.workload.whole_batches:
            dataset, options["collate_fn"] = WholeBatches(*self.tensors, len(self.samples)), list
        return DataLoader(dataset, num_workers=self.workload.workers, pin_memory=on_gpu, **options)

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.model.parameters(), LEARNING_RATE, fused=self.tuned or None)

    def wrapped(self) -> nn.Module:
        if self.processes == 1:
            return self.model.to(self.device)
        dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
        return DistributedDataParallel(self.model.to(self.device), **self.ddp_options)

    def shuffled_loader(self) -> DataLoader[Any]:
        return self.loader(sampler=DistributedSampler(self.samples)) if self.processes > 1 else self.loader()


def _step(entry: Entry, model: nn.Module, optimizer: Any, step: int, batch: Any) -> None:
    inputs, targets = (tensor.to(entry.device, non_blocking=entry.tuned) for tensor in batch)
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


def plain_loop(entry: Entry) -> None:
    """The baseline, as torch's tutorials have it. Tuned, it has every option that Samerun uses."""
    model, optimizer = entry.wrapped(), entry.optimizer()
    batches: Iterable[Any] = entry.shuffled_loader()
    if entry.tuned and entry.workload.whole_batches:  # with no loader at all, which is faster than WholeBatches
        order = torch.randperm(len(entry.samples))[entry.rank :: entry.processes] % entry.samples.rows
        batches = ([t.index_select(0, rows) for t in entry.tensors] for rows in order.split(entry.workload.batch_size))
    for step, batch in enumerate(batches, start=1):
        _step(entry, model, optimizer, step, batch)


def ignite(entry: Entry) -> None:
    from ignite.engine import Engine

    model, optimizer = entry.wrapped(), entry.optimizer()
    trainer = Engine(lambda engine, batch: _step(entry, model, optimizer, engine.state.iteration, batch))
    trainer.run(entry.shuffled_loader())


def lightning(entry: Entry) -> None:
    """Without the progress bar, the logger and checkpoints."""
    from lightning import pytorch as pl
    from lightning.pytorch.strategies import DDPStrategy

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
            return entry.optimizer()

    pl.Trainer(
        accelerator=entry.device.type,
        devices=entry.processes,
        strategy=DDPStrategy(**entry.ddp_options) if entry.processes > 1 else "auto",
        precision="bf16-mixed" if entry.workload.bf16 else "32-true",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Module(), entry.loader())


def accelerate(entry: Entry) -> None:
    from accelerate import Accelerator, DataLoaderConfiguration, DistributedDataParallelKwargs

    accelerator = Accelerator(
        cpu=entry.device.type == "cpu",
        mixed_precision="bf16" if entry.workload.bf16 else "no",
        dataloader_config=DataLoaderConfiguration(non_blocking=entry.tuned),
        kwargs_handlers=[DistributedDataParallelKwargs(**entry.ddp_options)],
    )
    model = entry.model.to(accelerator.device)
    model, optimizer, loader = accelerator.prepare(model, entry.optimizer(), entry.loader())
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


PEERS = (lightning, accelerate, ignite)
