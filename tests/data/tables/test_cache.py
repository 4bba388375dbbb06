"""A table is converted once for each content, and its rows stay on the disk."""

import os
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from framework import UsageError
from tests.data.tables.samples import plain
from tests.support.groups import forkserver

pa = pytest.importorskip("pyarrow")

from framework.data.datasets import json_rows  # noqa: E402
from framework.data.datasets.table import Table  # noqa: E402
from framework.data.datasets.tables import chunks, conversion  # noqa: E402

NUMBERS = "x\n" + "".join(f"{number}\n" for number in range(2000))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/samerun/tables"


def converted(cache):
    return [file for file in cache.iterdir() if file.suffix != ".lock"]


def test_a_copy_shares_the_cache_and_other_arguments_do_not(table, cache):
    table("a.csv", "x;y\n1;2\n")
    [file] = converted(cache)
    inode = file.stat().st_ino
    assert plain(table("copy.csv", "x;y\n1;2\n")) == [{"x": 1, "y": 2}]
    assert [file.stat().st_ino for file in converted(cache)] == [inode]
    assert plain(table("a.csv", delimiter=",")) == [{"x;y": "1;2"}]


def test_a_cache_that_lacks_its_end_is_made_again(table, small_chunks, cache):
    table("a.csv", NUMBERS)
    [file] = converted(cache)
    os.truncate(file, file.stat().st_size // 2)
    assert plain(table("a.csv", inputs="x")) == list(range(2000))


def test_a_file_that_changes_while_it_is_read_leaves_no_cache(table, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "note_background_progress", lambda: (tmp_path / "a.csv").write_text("x\n2\n"))
    with pytest.raises(UsageError, match="changed while it was being read"):
        table("a.csv", "x\n1\n")
    assert converted(cache) == []


def read_as_a_rank(file, cache_home, barrier):
    os.environ["XDG_CACHE_HOME"] = cache_home
    convert = conversion.csv_chunks

    def noted(*args, **options):
        file.with_name(f"converted-by-{os.getpid()}").touch()
        return convert(*args, **options)

    conversion.csv_chunks = noted
    barrier.wait(180)
    assert plain(Table(file, "x")) == list(range(2000))


def test_of_several_ranks_one_converts(tmp_path):
    (file := tmp_path / "a.csv").write_text(NUMBERS)
    arguments = file, os.environ["XDG_CACHE_HOME"], forkserver.Barrier(3)
    ranks = [forkserver.Process(target=read_as_a_rank, args=arguments) for _ in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0, 0, 0]
    assert len(list(tmp_path.glob("converted-by-*"))) == 1


def test_a_disk_with_no_locks(table, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    (tmp_path / "a.csv").write_text(NUMBERS)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: plain(table("a.csv", inputs="x")), range(3))) == [list(range(2000))] * 3


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [("a.csv", "x\n", "{}\n", ""), ("a.jsonl", "", '{{"x": "{}"}}\n', ""), ("a.json", "[", '"{}",', '"end"]')],
)
def test_the_rows_are_never_all_in_memory(table, tmp_path, monkeypatch, name, start, row, end):
    monkeypatch.setattr(chunks, "MOST_CHARACTERS", 2**16)
    monkeypatch.setattr(json_rows, "_BLOCK", 2**14)
    size = (tmp_path / name).write_text(start + row.format("word " * 2000) * 2000 + end)
    table("first.csv", "x\n1\n")  # for what is imported on first use
    held_by_arrow = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        samples = table(name)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size / 4 and pa.total_allocated_bytes() - held_by_arrow < size / 100
    assert len(sent := pickle.dumps(samples._rows)) < 1000
    assert list(pickle.loads(sent).read(1999, samples[0]).values()) == ["word " * 2000]


def test_parts_hold_no_files_open(table, tmp_path):
    for number in range(20):
        (tmp_path / f"{number}.csv").write_text(f"x\n{number}\n")
    samples = table("*.csv", inputs="x")
    assert not [link for link in Path("/proc/self/fd").iterdir() if link.resolve().is_relative_to(tmp_path)]
    assert plain(samples) == list(range(20))
