"""Fingerprints of the files of built-in datasets."""

import json
import os
import shutil
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from framework import UsageError
from framework.data.datasets import build_dataset, digests
from framework.data.datasets.file_fingerprints import changed_files, fingerprint_files
from framework.data.datasets.source_files import is_all_files
from framework.distributed.context import ProcessContext
from framework.distributed.group import join
from framework.distributed.watchdog import Watchdog
from tests.support import huggingface
from tests.support.groups import in_group
from tests.support.shards import write_tar

ALONE = ProcessContext(torch.device("cpu"))
PETS = {"name": "image_folder", "path": "pets"}
IDS = {"name": "tokens", "path": "ids.bin", "context": 2}


def image(file, grey):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (2, 2), grey).save(file)


def write(root, value):
    """Each kind of file, with one label that is `value`."""
    labels = np.array([0, value], np.uint8)
    for number, name in enumerate(["pets/cat/1", "pets/cat/2", "pets/dog/3", "images/a", "images/b", "masks/a"]):
        image(root / f"{name}.bmp", 10 + number)
    image(root / "pets/dog/4.bmp", value)
    image(root / "masks/b.bmp", value)
    (root / "t.csv").write_text(f"x,y\n1,{value}\n")
    huggingface.write_rows(root / "talks.jsonl", [{"prompt": "Well?", "completion": str(value)}])
    np.save(root / "x.npy", np.zeros(2))
    np.save(root / "y.npy", labels)
    (root / "x.idx").write_bytes(b"\0\0\x08\x01\0\0\0\x02\0\0")
    (root / "y.idx").write_bytes(b"\0\0\x08\x01\0\0\0\x02" + labels.tobytes())
    np.tile(labels, 50).astype("uint16").tofile(root / "ids.bin")
    write_tar(root / "0.tar", {"a.cls": b"0"})
    write_tar(root / "1.tar", {"b.cls": b"%d" % value})
    with h5py.File(root / "a.h5", "w") as file:
        file["inputs"], file["targets"] = np.zeros(2), labels
        file["images"], file["masks"] = np.zeros((2, 3, 3)), np.full((2, 3, 3), value)
    with h5py.File(root / "linked.h5", "w") as file:
        file["inputs"], file["targets"] = np.zeros(2), h5py.ExternalLink("a.h5", "targets")
    return root


@pytest.fixture
def root(tmp_path):
    return write(tmp_path / "data", 1)


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that are read."""
    names, read = [], digests._read
    monkeypatch.setattr(digests, "_read", lambda file, *rest: names.append(Path(file).name) or read(file, *rest))
    return names


def fingerprint(root, entry, context=ALONE):
    offered = {"tokenizer": huggingface.tokenizer()} if entry["name"] == "chat" else {}
    return fingerprint_files(build_dataset(entry | offered, "data.train", root), context)


def overwrite(file, data):
    """In place, and with its times put back."""
    stat = file.stat()
    assert len(data) == stat.st_size
    file.write_bytes(data)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        ({"name": "table", "path": "t.csv"}, "t.csv"),
        ({"name": "chat", "path": "talks.jsonl"}, "talks.jsonl"),
        ({"name": "npy", "inputs": "x.npy", "targets": "y.npy"}, "y.npy"),
        ({"name": "idx", "inputs": "x.idx", "targets": "y.idx"}, "y.idx"),
        ({"name": "hdf5", "path": "a.h5"}, "a.h5"),
        ({"name": "hdf5", "path": "linked.h5"}, "a.h5"),
        ({"name": "mask_hdf5", "path": "a.h5"}, "a.h5"),
        ({"name": "mask_folder"}, "masks/b.bmp"),
        ({"name": "webdataset", "path": "*.tar"}, "1.tar"),
        ({"name": "images", "path": "pets"}, "dog/4.bmp"),
        (PETS, "dog/4.bmp"),
        (IDS, "ids.bin"),
        ({"name": "subset", "dataset": IDS, "stop": 3}, "ids.bin"),
        ({"name": "subset", "dataset": {"name": "mask_folder"}, "start": 1}, "masks/b.bmp"),
        ({"name": "weighted", "dataset": PETS, "weights": "balanced"}, "dog/4.bmp"),
        ({"name": "concat", "datasets": [{"name": "images", "path": "images"}, PETS]}, "pets/dog/4.bmp"),
    ],
    ids=lambda value: value["name"] if isinstance(value, dict) else value,
)
def test_one_changed_label_is_named_and_a_copy_is_no_change(root, tmp_path, entry, name):
    then = json.loads(json.dumps(fingerprint(root, entry)))
    assert changed_files(then, fingerprint(shutil.copytree(root, tmp_path / "copy"), entry)) == []
    for edited in write(tmp_path / "edited", 2).rglob(Path(name).name):
        overwrite(root / edited.relative_to(tmp_path / "edited"), edited.read_bytes())
    assert changed_files(then, fingerprint(root, entry)) == [name]


def test_names_count_only_by_the_order_and_the_classes_that_they_give(root):
    then = fingerprint(root, IDS)
    (root / "ids.bin").rename(root / "other.bin")
    assert changed_files(then, fingerprint(root, IDS | {"path": "other.bin"})) == []

    then = fingerprint(root, PETS)
    (root / "pets/cat/1.bmp").rename(root / "pets/cat/0.bmp")
    (root / "pets/cat/README").write_text("Cats")
    assert changed_files(then, fingerprint(root, PETS)) == []
    (root / "pets/cat/2.bmp").rename(root / "pets/dog/2.bmp")  # which keeps its place in the order
    assert changed_files(then, fingerprint(root, PETS)) == ["cat/2.bmp", "dog/2.bmp"]

    one, other = (fingerprint(root, {"name": "webdataset", "path": [f"{n}.tar", f"{1 - n}.tar"]}) for n in (0, 1))
    assert changed_files(one, other) == ["the order of the files"]


def test_added_and_removed_files(root):
    then = fingerprint(root, PETS)
    image(root / "pets/cat/0.bmp", 99)
    (root / "pets/dog/3.bmp").unlink()
    assert changed_files(then, fingerprint(root, PETS)) == ["cat/0.bmp", "dog/3.bmp"]


def test_a_subset_of_a_folder_reads_only_its_own_files(root, reads):
    fingerprint(root, {"name": "subset", "dataset": {"name": "subset", "dataset": PETS, "start": 1}, "stop": 2})
    assert sorted(reads) == ["2.bmp", "3.bmp"]


def test_a_file_is_read_once_and_a_missing_or_damaged_cache_only_costs_a_read(root, tmp_path, monkeypatch, reads):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    entry = {"name": "concat", "datasets": [PETS, {"name": "webdataset", "path": "0.tar"}]}
    assert fingerprint(root, entry) == fingerprint(root, entry)
    assert sorted(reads) == ["0.tar", "1.bmp", "2.bmp", "3.bmp", "4.bmp"]
    expected = fingerprint(root, PETS), fingerprint(root, IDS)
    for file in tmp_path.glob("cache/samerun/digests/*"):
        file.write_bytes(file.read_bytes()[:-3])
    assert (fingerprint(root, PETS), fingerprint(root, IDS)) == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(root / "t.csv"))  # no folder can be made there
    assert (fingerprint(root, PETS), fingerprint(root, IDS)) == expected


def test_edits_in_quick_succession_are_all_seen(tmp_path):
    (file := tmp_path / "label").write_bytes(b"-")
    found = set()
    for value in range(20):
        overwrite(file, bytes([value]))
        found.add(digests.file_digest(file))
    assert len(found) == 20


def test_a_long_file_is_read_in_pieces(root, monkeypatch):
    monkeypatch.setattr(digests, "PIECE", 64)
    then, data = fingerprint(root, IDS), (root / "ids.bin").read_bytes()
    for place in (0, 63, 64, 199):
        overwrite(root / "ids.bin", data[:place] + b"\7" + data[place + 1 :])
        assert changed_files(then, fingerprint(root, IDS)) == ["ids.bin"]


def test_many_files_take_little_room_and_changed_ones_are_still_named(tmp_path):
    (tmp_path / "pets/cat").mkdir(parents=True)
    names = [f"cat/{number:060}.jpg" for number in range(3000)]
    for name in names:
        (tmp_path / "pets" / name).write_text(name)
    then = fingerprint(tmp_path, PETS)
    assert len(json.dumps(then)) < 50_000
    for name in names[::300]:
        (tmp_path / "pets" / name).write_text(name.upper())
    assert changed_files(then, fingerprint(tmp_path, PETS)) == names[::300]
    for name in names[::3]:
        (tmp_path / "pets" / name).write_text(name.upper())
    *some, rest = changed_files(then, fingerprint(tmp_path, PETS))
    assert some and set(some) <= set(names[::3]) and rest == "other files"


class Wrapper:
    def __init__(self, inner):
        self.inner, self.itself, self.weights = inner, self, torch.ones(3)

    def __getitem__(self, index):
        return index


def test_datasets_of_the_users_own(root):
    pets, own = build_dataset(PETS, "data.train", root), TensorDataset(torch.zeros(3))
    for wrapper in (Wrapper(pets), Wrapper(Wrapper({"pets": pets})), Wrapper([own, pets]), own + pets):
        assert fingerprint_files(wrapper, ALONE) == fingerprint(root, PETS)
        assert not is_all_files(wrapper)
    for dataset in (own, Wrapper(own), [(1, 2)]):
        assert fingerprint_files(dataset, ALONE) == [] and not is_all_files(dataset)
    assert not is_all_files(type("Own", (type(pets),), {"__module__": "trainers"})("pets", root=root))
    joined = {"name": "concat", "datasets": [{"name": "subset", "dataset": PETS, "stop": 2}, IDS]}
    assert is_all_files(pets) and is_all_files(build_dataset(joined, "data.train", root))


def share(root, entry):
    """One read outlasts the watchdog's limit, which would end the rank that waits for it."""
    names, read = [], digests._read

    def slowly(file, start, length, progress):
        names.append(Path(file).name)
        for _ in range(25 if names[-1] == "ids.bin" else 0):
            time.sleep(0.1)
            progress(0)
        return read(file, start, length, progress)

    digests._read, context = slowly, join("cpu")
    dataset = build_dataset(entry, "data.train", root)
    context.barrier()
    with Watchdog(1.5).watching(lambda: None, lambda: None):
        return fingerprint_files(dataset, context), names


@pytest.mark.slow
def test_ranks_share_the_reading_and_wait_for_a_slow_one(root):
    entry = {"name": "concat", "datasets": [PETS, IDS]}
    (first, names), (second, other_names) = in_group(2, share, root, entry)
    assert first == second == fingerprint(root, entry)
    assert names and other_names and sorted(names + other_names) == ["1.bmp", "2.bmp", "3.bmp", "4.bmp", "ids.bin"]


def from_own_copy(roots):
    context = join("cpu")
    with pytest.raises(UsageError, match="find different files"):
        fingerprint(roots[context.rank], PETS, context)


@pytest.mark.slow
def test_machines_whose_copies_have_other_files_are_refused(root, tmp_path):
    (shutil.copytree(root, tmp_path / "copy") / "pets/dog/3.bmp").unlink()
    in_group(2, from_own_copy, [root, tmp_path / "copy"])
