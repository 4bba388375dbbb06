"""The datasets `webdataset` and `table`."""

import gzip
import io
import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch

from framework import UsageError
from framework.data.datasets import build_dataset, tar_index
from framework.data.stream import IndexStream
from framework.tasks.classification import ClassificationTrainer
from tests.support.shards import npy, write_numbers, write_tar

Image = pytest.importorskip("PIL.Image")
pytest.importorskip("braceexpand")


def shards(root, path="*.tar", **options):
    return build_dataset({"name": "webdataset", "path": path, **options}, "data.train", root)


def png(grey):
    Image.new("RGB", (6, 4), (grey,) * 3).save(file := io.BytesIO(), "png")
    return file.getvalue()


def test_what_webdataset_writes_reads_as_webdataset_reads_it(tmp_path):
    wds = pytest.importorskip("webdataset")
    with wds.ShardWriter(str(tmp_path / "part-%d.tar"), maxcount=2, verbose=0) as writer:
        for n in range(23):
            sample = {"png": png(n), "cls": n, "meta.json": {"n": n}, "txt": f"ü{n}", "npy": np.arange(n), "bin": b"x"}
            writer.write({"__key__": f"{'deep/' * 30}{n}", **sample})
    theirs = wds.WebDataset(f"{tmp_path}/part-{{0..11}}.tar", shardshuffle=False).decode("rgb")
    for path in ("part-*.tar", "part-{0..11}.tar"):
        for ours, expected in zip(shards(tmp_path, path), theirs, strict=True):
            torch.testing.assert_close(ours.pop("png"), torch.from_numpy(expected["png"]).permute(2, 0, 1))
            assert ours.pop("npy").tolist() == expected["npy"].tolist()
            assert ours == {name: expected[name] for name in ("__key__", "cls", "meta.json", "txt", "bin")}


def test_a_folder_packed_by_tar_has_whole_samples_in_any_order_and_no_litter(tmp_path):
    (folder := tmp_path / "in [1]").mkdir()
    for name, data in {"a.PNG": png(0), "b.jpg": png(255), "a.cls": b"0\r\n", "._a.cls": b"", "README": b""}.items():
        (folder / name).write_bytes(data)
    os.link(folder / "a.cls", folder / "b.cls")
    subprocess.run(["tar", "--sort=name", "-cf", folder / "x.tar", "--exclude=x.tar", "-C", folder, "."], check=False)
    dataset = shards(folder, inputs="jpg;png", targets="cls", size=2, channels=1)
    assert [(image.tolist(), label) for image, label in dataset] == [([[[grey] * 2] * 2], 0) for grey in (0, 1)]


def test_the_index_is_made_once_and_again_when_it_or_its_shard_is_not_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    scans, scan = [], tar_index._samples_in
    monkeypatch.setattr(tar_index, "_samples_in", lambda shard: scans.append(shard) or scan(shard))
    write_tar(tmp_path / "0.tar", {"a.npy": npy(np.ones(3))})
    dataset = shards(tmp_path, lengths="npy")
    assert dataset.lengths.tolist() == shards(tmp_path, lengths="npy").lengths.tolist() == [3] and len(scans) == 1
    for file in tmp_path.glob("cache/samerun/tar/*"):
        file.write_bytes(file.read_bytes()[:-1])
    assert shards(tmp_path, lengths="npy").lengths.tolist() == [3] and len(scans) == 2
    shutil.rmtree(tmp_path / "cache")
    assert dataset[0]["__key__"] == "a"
    write_tar(tmp_path / "0.tar", {"b.npy": npy(np.ones(5))}), os.utime(tmp_path / "0.tar", (1, 1))
    with pytest.raises(UsageError, match="has changed while the run reads it"):
        dataset[0]
    assert shards(tmp_path, lengths="npy").lengths.tolist() == [5]


def test_the_index_follows_a_shards_content_and_not_its_time(tmp_path):
    shard = tmp_path / "0.tar"
    write_tar(shard, {"a.cls": b"1"}), os.utime(shard, (1, 1))
    dataset = shards(tmp_path)
    shard.touch()
    assert dataset[0] == {"__key__": "a", "cls": 1}
    write_tar(shard, {"b.cls": b"23"}), os.utime(shard, (1, 1))
    assert shards(tmp_path)[0] == {"__key__": "b", "cls": 23}
    with pytest.raises(UsageError, match="has changed while the run reads it"):
        dataset[0]


@pytest.mark.parametrize(
    ("spoil", "options", "words"),
    [
        (lambda data: data[:1024], {}, "breaks off before its end"),
        (lambda data: data[:600], {}, "damaged, or not a plain tar file"),
        (lambda data: data[:1024] + data, {}, "has 0.cls twice"),
        (gzip.compress, {}, "unpack it if it is compressed"),
        (bytes, {"path": "{0..4}.tar"}, "4.tar does not exist"),
        (bytes, {"path": "{0..3.tar"}, "do not match"),
        (bytes, {"path": "."}, "is a folder"),
        (bytes, {"path": ["0.tar", "*.tar"]}, "names a file twice"),
        (bytes, {"path": "s3://bucket/0.tar"}, "Download it"),
        (bytes, {"inputs": "clss"}, "Did you mean 'cls'"),
    ],
)
def test_a_shard_that_cannot_serve_is_refused_at_the_start(tmp_path, spoil, options, words):
    shard = write_numbers(tmp_path) / "0.tar"
    shard.write_bytes(spoil(shard.read_bytes()))
    with pytest.raises(UsageError, match=words):
        shards(tmp_path, **options)


def test_the_order_for_slow_disks_goes_through_a_few_shards_at_a_time_from_front_to_end(tmp_path, monkeypatch):
    from framework.data.datasets import tar_shards

    monkeypatch.setattr(tar_shards, "_SPREAD", 4)
    dataset = shards(write_numbers(tmp_path, [20] * 19 + [0]), order="shards")
    first, second = IndexStream(380, 0, dataset.epoch_indices).indices(0, 760).reshape(2, -1)
    assert sorted(first) == sorted(second) == list(range(380)) and set(first[:100] // 20) != set(second[:100] // 20)
    assert len(set(first[:140] // 20)) in (7, 8) and len(set(first[:24] // 20)) > 4
    for shard in range(19):
        assert abs(first[first // 20 == shard] % 20 - np.arange(20)).max() <= 4


# Tables

ROWS = [
    {"x": 0.1, "y": 2, "text": 'NA, "said" ü', "label": "dog"},
    {"x": -3.5, "y": 0, "text": "null", "label": "cat"},
    {"x": 1e3, "y": 7, "text": "two\nlines", "label": "dog"},
]
CSV = 'x,y,text,label\n0.1,2,"NA, ""said"" ü",dog\n-3.5,0,null,cat\n1e3,7,"two\nlines",dog\n'
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def test_each_format_gives_the_same_samples(table, tmp_path):
    datasets = pytest.importorskip("datasets")

    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "rows.parquet")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    sources = {"a.csv": CSV, "[excel].CSV": "\ufeff" + CSV.replace("g\n", "g\r\n") + "\r\n", "a.json": json.dumps(ROWS)}
    sources |= {"typed.csv": CSV.replace("x,y,text", "x, y ,text") + ",,,\n"}
    sources |= {"a.jsonl": JSONL, "a.jsonl.gz": gzip.compress(JSONL.encode()), "bom.jsonl": f"\ufeff{JSONL}\n"}
    for name, content in (sources | {"rows.parquet": None, "saved/*.arrow": None}).items():
        assert [row["text"] for row in table(name, content)] == [row["text"] for row in ROWS], name
        pairs = table(name, inputs=["x", "y"], targets="label", lengths="text")
        torch.testing.assert_close(pairs[2], (torch.tensor([1e3, 7]), torch.tensor(1)))
        assert pairs.classes == ["cat", "dog"] and pairs.lengths.tolist() == [12, 4, 9]


def test_text_that_looks_like_a_date_stays_text(table):
    rows = [
        {"date": text, "more": [{"at": text, "none": None}], "tags": []} for text in ("1978-05-14", "2001-02-03T04:05")
    ]
    lines = "\n".join(map(json.dumps, rows))
    for name, content in {"a.json": json.dumps(rows), "b.jsonl": lines}.items():
        assert [(row["date"], row["more"]) for row in table(name, content)] == [(r["date"], r["more"]) for r in rows]
    table("a.jsonl", json.dumps(rows[0] | {"date": "soon"}))
    assert list(table("*.jsonl", inputs="date")) == ["soon", "1978-05-14", "2001-02-03T04:05"]


def test_lists_of_ids_are_tensors_with_lengths_and_an_edited_file_is_read_anew(table):
    assert table("a.jsonl", '{"ids": [4]}', inputs="ids")[0].tolist() == [4]
    ids = table("a.jsonl", '{"ids": [1, 2]}\n{"ids": []}', inputs="ids", lengths="ids")
    assert [row.dtype for row in ids] == [torch.int64] * 2 and ids.lengths.tolist() == [2, 0]
    assert table("a.jsonl", inputs="ids", transform=lambda ids: ids.repeat(2), lengths=len).lengths.tolist() == [4, 0]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "x:y\n1:2\n", 'give the "delimiter"'),
        ("a.csv", "x,y\n1,2\n,4\n", "Sample 1 of .* has nothing in 'x'"),
        ("a.csv", 'x,y\n1,2\n"1,5",4\n', "Sample 1 of .* has the text '1,5' in 'x'"),
        ("a.csv", "x,y\n1,5,2\n3,5,4\n", "Line 2 of .* has 3 cells, but line 1, 'x,y', names 2 columns"),
        ("a.csv", b"x,y,t\n1,2,\xfc\n", "Line 2 of .* is not UTF-8"),
        ("a.jsonl", '{"x": 1, "y": 2}\n{"x": 1, "y"\n', "Line 2 of .* does not read as JSON"),
        ("a.jsonl", '{"x": 1, "y": 2}\n{"x": "none", "y": 2}\n', "Sample 1 of .* has the text .*none"),
        ("a.xlsx", "", "should be files of one of these kinds"),
    ],
)
def test_a_table_that_is_unclear_is_refused(table, name, content, words):
    with pytest.raises(UsageError, match=words):
        table(name, content, inputs=["x", "y"])


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.jsonl"])
def test_a_table_that_is_edited_and_keeps_its_size_and_time_is_read_anew(table, tmp_path, name):
    for value in (1, 7):
        text = f'{{"x": {value}, "y": 0}}' if name == "a.jsonl" else f"x,y\n{value},0\n,\n"
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
        os.utime(tmp_path / name, (1, 1))
        assert list(table(name, inputs="x")) == [value]


def test_a_stray_word_does_not_turn_numbers_into_classes(table):
    with pytest.raises(UsageError, match=r"Sample 2 of .* in 'y', has the text 'n/a'"):
        table("a.csv", "x,y\n1,0.5\n2,0.7\n3,n/a\n", inputs=["x"], targets="y")


def test_splits_of_a_table_must_number_their_labels_alike(table):
    train, val = (
        table(name, text, inputs=["x"], targets="y")
        for name, text in (("a.csv", "x,y\n1,a\n2,b"), ("b.csv", "x,y\n1,b"))
    )
    configs = {"model": torch.nn.Linear(1, 2), "train": {"batch_size": 2, "iters": 1}}
    with pytest.raises(UsageError, match='the same "classes"'):
        ClassificationTrainer(configs | {"data": {"train": train, "evaluate": {"val": val}}})
