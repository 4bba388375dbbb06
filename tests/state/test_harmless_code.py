"""What trainers keep beside their state never stops a run, on any number of processes."""

import collections
import csv
import datetime
import functools
import io
import logging
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from tqdm import tqdm

from samerun import Callback
from tests.support import files
from tests.support.groups import in_group
from tests.support.natural import Plain, train


class Meter:
    def __init__(self):
        self.total, self.count, self.window = 0.0, 0, collections.deque(maxlen=5)

    def update(self, value):
        self.total, self.count = self.total + value, self.count + 1
        self.window.append(value)


class StepTimer:
    def __enter__(self):
        self.began = time.perf_counter()

    def __exit__(self, *_):
        self.took = time.perf_counter() - self.began


class Diary:
    def __init__(self, path):
        self.file, self.lock, self.lines = path.open("a"), threading.Lock(), 0

    def write(self, text):
        with self.lock:
            self.lines += 1
            print(text, file=self.file)


class Rotary(nn.Module):
    """Its table grows as longer inputs come, which differ by rank."""

    def __init__(self):
        super().__init__()
        self.length, self.masks = 0, {}
        self.register_buffer("table", torch.empty(0), persistent=False)

    def forward(self, x):
        if (length := 6 + int(10 * x[0].abs().sum())) > self.length:
            self.length, self.table = length, torch.arange(length).cos()
        if length not in self.masks:
            self.masks[length] = torch.ones(length)
        self.attention = x.detach()
        return x * self.table[:6] * self.masks[length][:6]


class Printing(Callback):
    def before_training(self, trainer):
        self.bar = tqdm(total=trainer.total_iterations, file=io.StringIO())
        self.launched, self.host, self.pid = datetime.datetime.now(), socket.gethostname(), os.getpid()

    def after_step(self, trainer):
        self.bar.update()
        self.age = datetime.datetime.now() - self.launched
        assert self.pid == os.getpid()


class Busy(Plain):
    def __init__(self, configs):
        import torchmetrics
        from torch.utils.tensorboard import SummaryWriter

        super().__init__(configs)
        self.folder = self.settings.out_dir.parent
        self.writer = SummaryWriter(self.folder / "board") if self.rank == 0 else None
        self.logger, self.pool, self.lock = logging.getLogger("lab"), ThreadPoolExecutor(1), threading.RLock()
        self.meters, self.timer, self.error = (
            collections.defaultdict(lambda: Meter()),
            StepTimer(),
            torchmetrics.MeanMetric(),
        )
        self.cache, self.running, self.durations, self.is_open, self.diary = {}, 0.0, [], False, None
        self.square = functools.lru_cache(lambda n: n * n)
        self.judge = nn.Linear(6, 1).eval()  # which gets gradients, as a perceptual loss's network does
        if self.rank == 0:
            self.history = []

    def build_model(self):
        return nn.Sequential(Rotary(), nn.Linear(6, 6), nn.LSTM(6, 1))

    def build_eval_data(self):
        return {"val": list(torch.randn(20, 6))}

    def before_training(self):
        self.start, self.handles = time.time(), [self.model[1].register_forward_hook(self.on_output)]

    def on_output(self, module, inputs, output):
        self.hidden = output

    def compute_loss(self, batch):
        began = time.perf_counter()
        with self.timer, self.lock:
            self.outputs = self.model(batch)
            loss = (self.outputs[0] - self.judge(self.hidden)).square().mean()
        self.guess = torch.distributions.Normal(self.outputs[0], 1)
        self.cache[tuple(self.batch_indices)] = torch.distributions.Normal(batch, 1)
        self.running += loss.item() * self.square(1)
        self.meters["loss"].update(loss.item())
        self.error.update(loss.detach())
        self.durations.append(time.perf_counter() - began)
        return loss

    def after_step(self):
        if not self.is_open:
            self.file, self.is_open = (self.folder / f"{self.rank}.csv").open("a"), True
            self.rows = csv.writer(self.file)
        self.diary = self.diary or Diary(self.folder / f"{self.rank}.txt")
        self.rows.writerow([self.running]), self.diary.write(time.time() - self.start), self.logger.debug("step")
        self.pending = self.pool.submit(self.file.flush)
        if self.rank == 0:
            self.writer.add_scalar("running", self.running, self.num_iterations)
            self.history.append(self.num_iterations)

    def after_training(self):
        assert self.rank != 0 or self.history == list(range(1, 11))


def busy(folder, pause_at):
    train(folder, Busy, train={"callbacks": [Printing], "micro_batch_size": 2, "bitwise": True}, pause_at=pause_at)


@pytest.mark.slow
def test_it_resumes_on_the_same_and_on_other_process_counts(tmp_path):
    pytest.importorskip("tensorboard")
    in_group(1, busy, tmp_path / "unbroken", None)
    for processes, pause_at in ((2, 1), (2, 3), (1, 5), (3, 7), (2, None)):
        in_group(processes, busy, tmp_path / "moved", pause_at)
    files.assert_same_state(tmp_path / "moved", tmp_path / "unbroken")
    log = files.log(tmp_path / "moved")
    assert files.deviations(tmp_path / "moved") == [] and "WARNING" not in log and log.count("Resume check passed") == 4
