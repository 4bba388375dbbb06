"""Streams as their libraries' docs write them, and streams that split or shuffle by themselves."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

from framework import Trainer, UsageError
from tests.support import files
from tests.support.groups import in_group
from tests.support.shards import write_numbers

ALL = list(range(96))


def place():
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def of_webdataset(kind, folder):
    import webdataset as wds

    urls = f"{folder}/{{0..3}}.tar"
    if kind == "pipeline":
        stages = wds.detshuffle(4), wds.split_by_node, wds.split_by_worker, wds.tarfile_to_samples(), wds.detshuffle(16)
        return wds.DataPipeline(wds.SimpleShardList(urls), *stages, wds.decode())
    options = {"by_node": {"nodesplitter": wds.split_by_node}, "shuffled": {"nodesplitter": None}}.get(kind, {})
    options |= {"resampled": True} if kind == "resampled" else {}
    return wds.WebDataset(urls, shardshuffle=4 if kind == "by_node" else False, **options).shuffle(16).decode()


def of_datasets(kind, folder):
    import datasets
    from datasets.distributed import split_dataset_by_node

    names = ["all.json"] if kind in ("one_file", "hf_shuffled") else [f"{shard}.jsonl" for shard in range(4)]
    rows = datasets.load_dataset("json", data_files=[f"{folder}/{n}" for n in names], split="train", streaming=True)
    if kind == "hf_by_node":
        return split_dataset_by_node(rows.shuffle(seed=0, buffer_size=8, max_buffer_input_shards=1), *place())
    if kind == "skip_and_take":
        return datasets.concatenate_datasets([rows.skip(30), rows.take(30)])
    if kind == "unseeded":
        return rows.shuffle(buffer_size=16)
    return rows.shuffle(seed=0, buffer_size=16) if kind == "hf_shuffled" else rows


class ByHand(IterableDataset):
    def __init__(self, kind):
        self.kind, self.passes, self.splits_itself = kind, 0, kind.startswith("declared")
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        self.passes += 1
        numbers, worker = list(ALL), get_worker_info()
        shuffler = {"counting": random.Random(self.passes), "generator": self.generator, "clock": random.Random()}
        shuffler.get(self.kind, random).shuffle(numbers)
        if self.kind in ("by_rank", "declared", "declared_by_rank"):
            numbers = numbers[place()[0] :: place()[1]]
        if self.kind == "declared" and worker:
            numbers = numbers[worker.id :: worker.num_workers]
        noise = random.Random().random if self.kind == "noisy" else random.random
        return ({"cls": number, "noise": noise()} for number in numbers)


WEBDATASET = ["by_node", "shuffled", "plain", "pipeline"]
DATASETS = ["one_file", "hf_shuffled", "hf_by_node", "four_files", "skip_and_take"]


def stream(kind, folder):
    if kind in (*WEBDATASET, "resampled"):
        return of_webdataset(kind, folder)
    return of_datasets(kind, folder) if kind in (*DATASETS, "unseeded") else ByHand(kind)


class Counting(Trainer):
    def compute_loss(self, batch):
        self.latest = batch["cls"].tolist()
        return self.model(batch["cls"].float()[:, None] / 96).square().mean()

    def after_step(self):
        with Path(self.configs["out_dir"], f"seen-{self.rank}").open("a") as file:
            file.writelines(f"{self.num_iterations} {number}\n" for number in self.latest)

    def eval_step(self, batch):
        return {"mean": batch["cls"].double() ** 2}


def train(folder, kind, out, workers=0, evaluates=True, **changes):
    entry = {"name": stream, "kind": kind, "folder": folder}
    configs = {
        "model": {"name": "Linear", "in_features": 1, "out_features": 1},
        "data": {"train": entry, "evaluate": {"val": entry if evaluates else None}, "num_workers": workers},
        "train": {"batch_size": 12, "iters": 20, "log_every": 1},
        "eval": {"batch_size": 1},
    }
    Counting(configs | {"out_dir": folder / out, "trainer_mode": "train_resume"} | changes).train()


def seen(folder, steps):
    pairs = [tuple(map(int, line.split())) for file in folder.glob("seen-*") for line in file.read_text().splitlines()]
    return [number for step, number in sorted(pairs) if step in steps]


def with_a_stop(folder, kinds, **changes):
    for kind in kinds:
        train(folder, kind, f"{kind}/unbroken", **changes)
        train(folder, kind, f"{kind}/broken", pause_at=11, **changes)  # in the second pass
        train(folder, kind, f"{kind}/broken", accept_deviation=kind == "noisy", **changes)  # its noise has no seed


@pytest.fixture
def folder(tmp_path):
    pytest.importorskip("webdataset"), pytest.importorskip("datasets")
    return write_numbers(tmp_path)


def assert_whole_and_exact(folder):
    unbroken, broken = folder / "unbroken", folder / "broken"
    assert sorted(seen(unbroken, range(1, 9))) == sorted(seen(unbroken, range(9, 17))) == ALL, folder.name
    assert files.curve(unbroken, "val/mean")[20] == pytest.approx(np.mean(np.square(ALL)), rel=1e-12), folder.name
    assert seen(broken, range(21)) == seen(unbroken, range(21)) and files.deviations(broken) == [], folder.name
    files.assert_same_state(broken, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "workers", "kinds"),
    [
        (2, 0, [*WEBDATASET, *DATASETS, "declared", "noisy"]),
        (2, 2, ["by_node", "hf_by_node", "declared"]),
        (3, 0, ["plain", "four_files"]),  # the files do not divide
    ],
)
def test_each_sample_comes_once_a_pass_and_a_resume_is_exact(folder, processes, workers, kinds):
    in_group(processes, with_a_stop, folder, kinds, workers=workers)
    for kind in set(kinds) - {"noisy"}:
        assert_whole_and_exact(folder / kind)
    assert "noisy" not in kinds or sorted(seen(folder / "noisy/unbroken", range(1, 9))) == ALL


@pytest.mark.parametrize("kind", ["counting", "generator", "pipeline", "hf_shuffled"])
@pytest.mark.slow
def test_a_stream_that_counts_its_passes_is_not_moved_by_our_reads_or_by_a_stop(folder, kind):
    with_a_stop(folder, [kind])
    assert_whole_and_exact(folder / kind)
    assert seen(folder / kind / "unbroken", [1]) != seen(folder / kind / "unbroken", [9])
    if kind not in ("hf_shuffled", "generator"):  # one gets set_epoch, as its docs ask, and the other a seed
        assert seen(folder / kind / "unbroken", [1]) == sorted([sample["cls"] for sample in stream(kind, folder)][:12])


@pytest.mark.slow
def test_resampled_shards_differ_by_reader_and_resume_exactly(folder):
    in_group(2, with_a_stop, folder, ["resampled"], evaluates=False)
    files.assert_same_state(folder / "resampled/broken", folder / "resampled/unbroken")
    assert len({file.read_text() for file in folder.glob("resampled/unbroken/seen-*")}) == 2


def refusals(folder, cases):
    messages = []
    for kind, workers in cases:
        with pytest.raises(UsageError) as refusal:
            train(folder, kind, kind, workers)
        messages.append(str(refusal.value))
    return messages


@pytest.mark.slow
def test_a_stream_that_would_lose_samples_is_refused(folder):
    cases = [("by_rank", 0), ("unseeded", 0), ("clock", 0), ("declared_by_rank", 2)]
    by_rank, unseeded, clock, doubled = in_group(2, refusals, folder, cases)[0]
    assert all("begins with other samples" in message and "splits_itself" in message for message in (by_rank, unseeded))
    assert "other samples each time that it is read" in clock and "also by get_worker_info()" in doubled
    assert not list(folder.glob("*/metrics.jsonl"))


def stored_without_its_way(folder, kind):
    """As 0.2.0 stored it."""
    train(folder, kind, "run", evaluates=False, pause_at=2)
    content = torch.load(file := files.checkpoints(folder / "run")[2])
    del content["data"]["dealt_by"], content["datasets"]
    torch.save(content, file)


@pytest.mark.slow
def test_a_stored_run_on_such_a_stream_is_refused_too_and_loses_nothing(folder):
    stored_without_its_way(folder, "by_rank")
    before = files.contents(folder / "run")
    with pytest.raises(AssertionError, match="splits_itself = True"):
        in_group(2, train, folder, "by_rank", "run", evaluates=False)
    assert files.checkpoints(folder / "run")[2].read_bytes() in before.values()


@pytest.mark.parametrize(("kind", "deviations"), [("counting", []), ("hf_shuffled", [(2, "stream")])])
def test_a_stored_run_on_a_stream_goes_on_and_says_if_that_takes_a_new_pass(folder, kind, deviations):
    stored_without_its_way(folder, kind)
    train(folder, kind, "run", evaluates=False)
    assert files.deviations(folder / "run") == deviations and files.summary(folder / "run")["status"] == "finished"


OVERLAPPING = """
import copy
from framework import register_task
from tests.support.toy import ShardedStream, Toy, config

class Overlapping(ShardedStream):
    def shard(self, num_shards, index):
        part = copy.copy(self)
        part.rows = self.rows[index // 2 :: num_shards]
        return part

register_task("toy")(Toy)
trainer_configs = config(data__train={"name": ShardedStream, "size": 60})
trainer_configs["data"]["evaluate"]["val"] = {"name": Overlapping, "size": 24}
"""


@pytest.mark.slow
def test_verify_finds_shards_that_overlap(project):
    project.write_config(OVERLAPPING)
    job = project.fork("verify", "--steps=4", "--config_file", project.config, fork_ranks=True)
    assert "same     The training set: each sample once a pass" in job.ends_with(1).out
    assert "differs  The split val" in job.out and "all together get 24, but not the same ones" in job.out
