"""A mirror in a folder reaches the disk in a safe order, and a damaged manifest never restarts a run in silence."""

import os
from pathlib import Path

import pytest

from framework.errors import UsageError
from tests.support import files, toy


def test_objects_are_on_the_disk_before_their_manifest_and_that_before_any_deletion(tmp_path, url, monkeypatch):
    """A file survives a power cut if it was synced, and each folder above it was synced while it had that entry."""
    root, synced, entries, checked = tmp_path / "mirror", set(), set(), []
    fsync, replace, remove = os.fsync, os.replace, os.remove

    def identity(path):
        return (stat := path.stat()).st_ino, stat.st_mtime_ns

    def noting_fsync(descriptor):
        path = Path(f"/proc/self/fd/{descriptor}").readlink()
        if path.is_relative_to(root) or path == tmp_path:
            entries.update(path.iterdir()) if path.is_dir() else synced.add(identity(path))
        fsync(descriptor)

    def check(moment, *folders):
        found = [path for folder in folders for path in (root / folder).rglob("[!.]*")]
        lost = [path for path in found if path not in entries or (path.is_file() and identity(path) not in synced)]
        checked.append((moment, lost))

    def checking_replace(source, target):
        if Path(target).parent == root / "manifests":
            check("manifest", "attempts")
        replace(source, target)

    def checking_remove(path):
        if Path(path).is_relative_to(root):
            check("deletion", "attempts", "manifests")
        remove(path)

    monkeypatch.setattr(os, "fsync", noting_fsync), monkeypatch.setattr(os, "remove", checking_remove)
    monkeypatch.setattr(Path, "replace", checking_replace)
    toy.train(tmp_path / "a", checkpoint__mirror=url, checkpoint__keep=1, pause_at=4)
    toy.resume(tmp_path / "a", checkpoint__mirror=url, checkpoint__keep=1)
    assert {moment for moment, _ in checked} == {"manifest", "deletion"}
    assert not [lost for _, lost in checked if lost] and {root, root / "attempts", root / "manifests"} <= entries


def tear(tmp_path, attempt, serial=7):
    [manifest] = tmp_path.glob(f"mirror/manifests/{attempt}-*")
    manifest.unlink()
    manifest.with_name(f"{attempt}-{attempt}-{serial}.json").touch()


@pytest.mark.parametrize(("attempt", "serial"), [(1, 1), (2, 7)], ids=["the first", "after an earlier attempt"])
def test_a_torn_manifest_is_refused_on_an_empty_disk_unless_a_fresh_start_is_asked_for(tmp_path, url, attempt, serial):
    for _ in range(attempt):
        toy.train(tmp_path / "a", checkpoint__mirror=url, trainer_mode="train", pause_at=3)
    tear(tmp_path, attempt, serial)
    before = files.contents(tmp_path / "mirror")
    for launch in (toy.train, toy.resume):
        with pytest.raises(UsageError, match=f"manifests/{attempt}-{attempt}-{serial}.json is damaged"):
            launch(tmp_path / "b", checkpoint__mirror=url)
    assert files.contents(tmp_path / "mirror") == before
    toy.train(tmp_path / "b", checkpoint__mirror=url, trainer_mode="train", pause_at=2)
    assert before.items() <= files.contents(tmp_path / "mirror").items()
    toy.resume(tmp_path / "c", checkpoint__mirror=url, pause_at=3)
    assert ".tar, at iteration 2." in files.log(tmp_path / "c")


def test_the_folder_that_wrote_a_torn_manifest_mends_the_mirror(tmp_path, url):
    toy.train(tmp_path / "a", checkpoint__mirror=url, pause_at=3)
    tear(tmp_path, 1)
    toy.resume(tmp_path / "a", checkpoint__mirror=url, pause_at=6)
    toy.resume(tmp_path / "b", checkpoint__mirror=url)
    toy.train(tmp_path / "unbroken")
    files.assert_same_run(tmp_path / "b", tmp_path / "unbroken")
    assert ".tar, at iteration 6." in files.log(tmp_path / "b")


def test_a_first_manifest_that_was_never_finished_stops_no_launch(tmp_path, url):
    (tmp_path / "mirror/manifests").mkdir(parents=True)
    (tmp_path / "mirror/manifests/1-1-1.json").write_text('{"format": 1, "ver')
    assert toy.resume(tmp_path / "a", checkpoint__mirror=url, pause_at=1) == 0
