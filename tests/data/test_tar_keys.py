"""Which files of a tar shard are samples, with WebDataset as the oracle."""

import itertools
import logging

import pytest

from framework.data.datasets.tar_shards import webdataset
from tests.support.shards import write_tar

pytest.importorskip("braceexpand")


def test_every_key_that_webdataset_reads_is_read(tmp_path):
    wds = pytest.importorskip("webdataset")
    folders = ["", "a/", ".cache/", "../", "v1.2/", "__meta__/", "__a/", "a__/", "a/__b__/", "a/.b/", "ü ö/"]
    stems = ["a", "__8fQ2x", "b__", "__c__", "_", "-d", "e f", "scan.1"]
    names = ["".join(parts) for parts in itertools.product(folders, stems, [".cls", ".seg.TXT"])]
    write_tar(shard := tmp_path / "0.tar", {name: name.encode() for name in [*names, "README", "__g.h__"]})
    theirs = [
        {field: value for field, value in sample.items() if field not in ("__url__", "__local_path__")}
        for sample in wds.WebDataset(str(shard), shardshuffle=False)
    ]
    assert list(webdataset(shard, decode=False)) == theirs and len(theirs) == 10 * 8


def test_what_file_managers_leave_is_skipped_and_counted(tmp_path, caplog):
    litter = ["._a.cls", "x/._b.cls", "x/.DS_Store", "__MACOSX/x/b.cls", "x/Thumbs.db", ".ipynb_checkpoints/a.cls"]
    write_tar(shard := tmp_path / "0.tar", dict.fromkeys(["a.cls", *litter, "x/b.cls"], b"1"))
    caplog.set_level(logging.INFO, "framework")
    for _ in ("indexed", "from the cache"):
        caplog.clear()
        assert [sample["__key__"] for sample in webdataset(shard)] == ["a", "x/b"]
        assert "Skipped 6 file(s)" in caplog.text
