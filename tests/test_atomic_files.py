import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from framework.atomic_files import replacing, sync


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    (file := tmp_path / "file").write_text("old")
    with pytest.raises(KeyError), replacing(file) as draft:
        draft.write_text("half")
        raise KeyError
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "old"


def test_two_threads_may_replace_a_file_with_the_longest_name(tmp_path):
    file = tmp_path / ("n" * 255)

    def write_meanwhile():
        with replacing(file, durable=True) as draft:
            draft.write_text("other")

    with replacing(file) as draft, ThreadPoolExecutor() as pool:
        draft.write_text("last")
        pool.submit(write_meanwhile).result()
        assert file.read_text() == "other"
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == "last"


def test_a_file_must_be_synced_but_a_disk_need_not_sync_folders(tmp_path, monkeypatch):
    def unsupported(descriptor):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", unsupported)
    sync(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Invalid argument"):
        sync(tmp_path / "file")
