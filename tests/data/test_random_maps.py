"""Random steps anywhere in a Hugging Face stream are repeatable, and resume exactly."""

import concurrent
import json
import random
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from framework.data.iterable import Cursor, Reader
from framework.data.stream_adapters import adapted

datasets = pytest.importorskip("datasets")


def noisy(row):
    return {"noise": random.random(), "thread": threading.get_ident()}


def noisy_batch(batch):
    return {"noise": np.random.rand(len(batch["n"])).tolist()}


class Wrapping(IterableDataset):
    def __init__(self, rows):
        self._rows = rows

    def __iter__(self):
        yield from self._rows


def mixed(rows, **options):
    return datasets.interleave_datasets([rows, rows.skip(7)], **options)


PIPELINES = {
    "shuffle": lambda rows: rows.map(noisy).shuffle(seed=0, buffer_size=4),
    "interleave": lambda rows: mixed(rows.map(noisy)),
    "by chance": lambda rows: mixed(rows.map(noisy), probabilities=[0.8, 0.2], seed=0),
    "wrapped": lambda rows: Wrapping(mixed(rows.map(noisy))),
    "batched": lambda rows: rows.map(noisy_batch, batched=True, batch_size=6),
    "filter": lambda rows: rows.filter(lambda row: torch.rand(()).item() < 0.5),
}


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)
    for shard in range(4):
        (tmp_path / f"{shard}.jsonl").write_text("".join(json.dumps({"n": 5 * shard + n}) + "\n" for n in range(5)))
    return datasets.load_dataset("json", data_files=f"{tmp_path}/*.jsonl", split="train", streaming=True)


def reader(stream, cursor=None):
    return Reader(adapted(stream), "stream", 0, cursor or Cursor(), endless=True)


@pytest.mark.parametrize("name", PIPELINES)
def test_a_resume_gives_the_draws_of_an_unbroken_reading(rows, name):
    unbroken, samples, cursors = reader(PIPELINES[name](rows)), [], []
    for _ in range(12):
        samples += unbroken.take(4)
        cursors.append(unbroken.cursor)
    assert {sample.get("thread", threading.get_ident()) for sample in samples} == {threading.get_ident()}
    for stop in (1, 2, 5, 9):
        assert reader(PIPELINES[name](rows), cursors[stop - 1]).take(12) == samples[4 * stop : 4 * stop + 12]


def test_a_stream_that_the_user_reads_keeps_its_threads(rows):
    def threads():
        return {row["thread"] == threading.get_ident() for row in PIPELINES["interleave"](rows)}

    before = threads()
    reader(PIPELINES["interleave"](rows)).take(4)
    assert threads() == before and datasets.iterable_dataset.concurrent is concurrent


def test_a_pipeline_without_draws_keeps_its_order_and_still_jumps(rows):
    stream = mixed(rows.map(lambda batch: {"twice": [2 * n for n in batch["n"]]}, batched=True, batch_size=3))
    first = reader(stream)
    numbers = [sample["n"] for sample in first.take(6)]
    assert first.cursor.state is not None
    numbers += [sample["n"] for sample in reader(stream, first.cursor).take(6)]
    assert numbers == [n for pair in zip(range(6), range(7, 13), strict=True) for n in pair]
