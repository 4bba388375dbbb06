"""Reading tar shards against webdataset, and budgets of tokens against fixed batches on real text."""

import functools
import io
import os
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import torch

from framework.data.datasets import build_dataset
from framework.data.loading import BatchRequest, IndexedSource
from framework.data.stream import IndexStream
from framework.tasks.language_model import LanguageModelTrainer
from tools.benchmark.rounds import in_processes, in_turns, ratio
from trainers.shakespeare import read_text
from trainers.transformer import Transformer

_SAMPLES, _BATCH = 8192, 64
_LONGEST, _FIXED_SIZE, _SPEECHES = 512, 16, 1600


def _write_shards(folder: str, side: int) -> None:
    import webdataset as wds
    from PIL import Image

    with wds.ShardWriter(f"{folder}/%d.tar", maxcount=_SAMPLES // 8, verbose=0) as writer:
        for number in range(_SAMPLES):
            blocks = np.random.RandomState(number).randint(256, size=(8, 8, 3), dtype=np.uint8)
            Image.fromarray(blocks).resize((side, side)).save(file := io.BytesIO(), "jpeg")
            writer.write({"__key__": str(number), "jpg": file.getvalue(), "cls": number % 10})


def _by_index(folder: str, decode: bool) -> float:
    """A shuffled epoch, with each sample seeded as in training."""
    entry = {"name": "webdataset", "path": "*.tar", "inputs": "jpg", "targets": "cls", "decode": decode}
    started, dataset = time.perf_counter(), build_dataset(entry, "data.train", Path(folder))
    source, order = IndexedSource(dataset, list, key=0), IndexStream(_SAMPLES, 0, lambda epoch, key: None)
    for start in range(0, _SAMPLES, _BATCH):
        source.fetch(BatchRequest(0, start, start + _BATCH, 0, order.indices(start, start + _BATCH)))
    return time.perf_counter() - started


def _as_stream(folder: str, decode: bool) -> float:
    import webdataset as wds

    torch.set_num_threads(1)  # as in a loader worker
    started, stream = time.perf_counter(), wds.WebDataset(f"{folder}/{{0..7}}.tar", shardshuffle=8).shuffle(1000)
    assert sum(1 for _ in (stream.decode("torchrgb") if decode else stream).to_tuple("jpg", "cls")) == _SAMPLES
    return time.perf_counter() - started


def tar_shards(rounds: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, XDG_CACHE_HOME=folder):
        _write_shards(folder, side=128)
        yield f"Indexing {_SAMPLES} samples and reading them once: {_by_index(folder, False):.2f} s"
        for decode in (False, True):
            readers = {"ours": _by_index, "theirs": _as_stream}
            times = in_turns({name: functools.partial(read, folder, decode) for name, read in readers.items()}, rounds)
            yield (
                f"An epoch of tar shards {'with its JPEGs decoded' if decode else 'as bytes'}, over webdataset's "
                f"{median(times['theirs']):.2f} s: {ratio(times['ours'], times['theirs'])}"
            )


class _Speeches(list[torch.Tensor]):
    """Paragraphs of Tiny Shakespeare, as bytes."""

    def __init__(self, root: Path) -> None:
        paragraphs = re.split(r"\n\s*\n", read_text(root).strip())[:_SPEECHES]
        super().__init__(torch.tensor(list(text.encode()[:_LONGEST])) for text in paragraphs)
        self.lengths = list(map(len, self))


class _Padding(LanguageModelTrainer):
    real = padded = 0

    def before_training(self) -> None:
        self.started = time.perf_counter()

    def compute_loss(self, batch: Any) -> torch.Tensor:
        self.real, self.padded = self.real + int(self.loss_count(batch)), self.padded + batch[0].numel()
        return super().compute_loss(batch)


def _epoch(root: Path, by_tokens: bool) -> tuple[float, float, int]:
    """Both take about as many steps, so a step learns from as many tokens."""
    speeches = _Speeches(root)
    size = (
        {"batch_tokens": sum(speeches.lengths) * _FIXED_SIZE // _SPEECHES} if by_tokens else {"batch_size": _FIXED_SIZE}
    )
    configs = {"model": Transformer(256, _LONGEST, 2, 4, 128), "data": {"train": speeches}, "checkpoint": False}
    (trainer := _Padding(configs | {"train": size | {"epochs": 1}, "out_dir": "run"})).train()
    return time.perf_counter() - trainer.started, 1 - trainer.real / trainer.padded, trainer.num_iterations


def token_budgets(rounds: int) -> Iterator[str]:
    if not (root := Path(os.environ.get("SAMERUN_DATA", "data"), "shakespeare").absolute()).is_dir():
        yield f"Budgets of tokens are not measured, because {root} is not there. SAMERUN_DATA names its parent."
        return
    kinds = {"budget": True, "fixed": False}
    results = in_turns(
        {name: functools.partial(in_processes, 1, _epoch, root, kind) for name, kind in kinds.items()}, rounds
    )
    (budget, budget_padding, budget_steps), (fixed, padding, steps) = (
        zip(*results[name], strict=True) for name in kinds
    )
    yield (
        f"An epoch of text by a budget of tokens ({budget_steps[0]} steps, {budget_padding[0]:.1%} padding), over "
        f"fixed batches' {median(fixed):.1f} s ({steps[0]} steps, {padding[0]:.1%} padding): {ratio(budget, fixed)}"
    )
