"""Which run a launch goes on with, and what stays in the mirror. On a file system, which fsspec treats alike."""

import json
import os
import shutil

import pytest
import torch

import samerun
from framework.cli.main import main
from framework.errors import RunFailure, UsageError
from framework.mirror import blocks, claim, mirroring
from framework.mirror.bucket import Bucket
from framework.mirror.mirror import MirrorTarget
from tests.support import files, toy
from tests.support.project import wait_for


def stored(tmp_path, attempt="*"):
    found = tmp_path.glob(f"mirror/attempts/{attempt}/*/epc*/ckpt.pth.tar")
    return {torch.load(file)["num_iterations"]: file for file in sorted(found)}


def exported(url, output, *flags):
    assert main(["export", url, "--output", str(output), "--overwrite", *flags]) == 0
    return torch.load(output / "model.pt")


@pytest.mark.oldest
def test_a_run_goes_from_disk_to_disk_and_back_with_its_history(tmp_path, url):
    class Patient(toy.Toy):
        def after_step(self):
            if self.num_iterations == 10:  # a crash waits only for the checkpoints that a resume needs
                wait_for(lambda: {6, 8} <= stored(tmp_path).keys(), "the earlier checkpoints")
            super().after_step()

    toy.train(tmp_path / "unbroken")
    assert toy.train(tmp_path / "a", checkpoint__mirror=url, events={5: "SIGTERM"}) == 143
    assert toy.train(tmp_path / "b", Patient, checkpoint__mirror=url, events={10: "crash"}) == 1
    assert samerun.read_runs(url)["status"].tolist() == ["failed"]
    toy.resume(tmp_path / "a", checkpoint__mirror=url)
    files.assert_same_run(tmp_path / "a", tmp_path / "unbroken")
    assert stored(tmp_path).keys() > files.checkpoints(tmp_path / "unbroken").keys()  # and the stop's
    assert files.log(tmp_path / "a").count("Resume check passed") == 2 and (tmp_path / "a/code/1").is_dir()
    assert files.rows(tmp_path / "a/attempts/1")[-1]["iter"] < 8 and not files.checkpoints(tmp_path / "a/attempts/1")


def test_a_fresh_start_deletes_nothing_and_keep_applies_within_an_attempt(tmp_path, url):
    toy.train(tmp_path / "a", checkpoint__mirror=url)
    first = files.contents(tmp_path / "mirror/attempts/1")
    for changes in ({"seed": 4}, {"optim__lr": 0.5}):
        with pytest.raises(UsageError, match="holds a run with another config or seed"):
            toy.train(tmp_path / "b", checkpoint__mirror=url, **changes)
    toy.train(tmp_path / "b", checkpoint__mirror=url, checkpoint__keep=1, trainer_mode="train", optim__lr=0.5)
    assert files.contents(tmp_path / "mirror/attempts/1") == first
    assert sorted(stored(tmp_path, 2)) == list(files.checkpoints(tmp_path / "b"))
    for where, folder in ((url, "b"), (f"{url}/attempts/1", "a")):
        files.assert_same_bits(exported(where, tmp_path, "--checkpoint=last"), files.load(tmp_path / folder)["model"])


def test_a_folder_with_another_run_is_refused_and_one_that_is_further_is_uploaded(tmp_path, url):
    toy.train(tmp_path / "a", checkpoint__mirror=url, pause_at=3)
    toy.train(tmp_path / "other", pause_at=6)
    with pytest.raises(UsageError, match="holds another run than the mirror"):
        toy.resume(tmp_path / "other", checkpoint__mirror=url)
    toy.resume(tmp_path / "a", pause_at=9)
    toy.resume(tmp_path / "a", checkpoint__mirror=url)
    assert sorted(stored(tmp_path, 1)) == list(files.checkpoints(tmp_path / "a"))
    assert not (tmp_path / "a/attempts").exists()


@pytest.mark.parametrize("damage", ["flipped", "deleted", "torn manifest"])
def test_damage_in_the_mirror_costs_one_checkpoint_at_most(tmp_path, url, damage):
    toy.train(tmp_path / "unbroken", eval=False)
    toy.train(tmp_path / "a", checkpoint__mirror=url, eval=False, pause_at=8)
    content = bytearray((file := stored(tmp_path)[8]).read_bytes())
    content[len(content) // 2] ^= 1
    if damage == "torn manifest":
        (tmp_path / "mirror/manifests/1-1-99.json").write_text('{"format": 1, "ver')
    else:
        file.unlink() if damage == "deleted" else file.write_bytes(content)
    toy.resume(tmp_path / "b", checkpoint__mirror=url, eval=False)
    files.assert_same_run(tmp_path / "b", tmp_path / "unbroken")
    assert ("Going on from an earlier checkpoint" in files.log(tmp_path / "b")) == (damage != "torn manifest")
    files.assert_same_bits(exported(url, tmp_path, "--checkpoint=8"), files.load(tmp_path / "unbroken", 8)["model"])


def test_debris_is_cleared_and_what_is_not_ours_stays(tmp_path, url, monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK", 512)
    toy.train(tmp_path / "a", checkpoint__mirror=url, pause_at=6)
    debris, notes = (tmp_path / "mirror/attempts/1" / name for name in ("1/epc[9]_sap[9].0/ckpt.pth.tar", "notes.txt"))
    debris.parent.mkdir(), debris.touch(), notes.touch()
    toy.resume(tmp_path / "b", checkpoint__mirror=url)
    assert not debris.parent.exists() and notes.exists()
    [manifest] = [json.loads(file.read_text()) for file in tmp_path.glob("mirror/manifests/*")]
    listed = {block for of_file in manifest["files"].values() for block in of_file}
    assert listed == {"/".join(path.parts[-3:]) for path in tmp_path.glob("mirror/attempts/1/*/blocks/*")}
    assert {block[0] for block in manifest["files"]["metrics.jsonl"]} == {"1", "2"}  # the old rows were not sent again


@pytest.mark.parametrize(
    ("change", "words"), [({"format": 2}, "from a newer Samerun"), ({"files": {"../x": []}}, "is not a manifest")]
)
def test_a_manifest_that_we_cannot_follow_is_refused(tmp_path, url, change, words):
    toy.train(tmp_path / "a", checkpoint__mirror=url, pause_at=1)
    [file] = tmp_path.glob("mirror/manifests/*")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(UsageError, match=words):
        toy.resume(tmp_path / "b", checkpoint__mirror=url)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("runs/name", "should be a URL"),
        ("s3://lab/run/attempts/1", "use --resume_from"),
        ("s4://lab/run", "Protocol not known: s4"),
    ],
)
def test_a_wrong_url_is_refused_before_training(tmp_path, given, words):
    with pytest.raises(UsageError, match=words):
        toy.train(tmp_path, checkpoint__mirror=given)
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.slow
def test_a_mirror_that_stays_away_fails_the_launch_at_its_end_and_a_resume_sends_the_rest(tmp_path, url):
    class Unmounting(toy.Toy):
        def before_training(self):
            (tmp_path / "mirror").rename(tmp_path / "away"), (tmp_path / "mirror").touch()

    with pytest.raises(RunFailure, match="The run is whole in its folder, and the mirror is behind"):
        toy.train(tmp_path / "a", Unmounting, checkpoint__mirror=url, distributed__timeout=0.5)
    assert files.summary(tmp_path / "a")["status"] == "finished"
    (tmp_path / "mirror").unlink()
    toy.resume(tmp_path / "a", checkpoint__mirror=url)
    assert sorted(stored(tmp_path)) == list(files.checkpoints(tmp_path / "a"))


def test_a_fresh_start_while_the_storage_is_silent_trains_and_is_sent_later(tmp_path, url, monkeypatch):
    toy.train(tmp_path / "a", checkpoint__mirror=url, pause_at=3)
    os.mkfifo(pipe := tmp_path / "mirror/writers/2.json")  # which holds up whoever opens it, as a dead mount does
    with monkeypatch.context() as silent, pytest.raises(RunFailure, match="does not answer"):
        silent.setattr(claim, "LEASE", 0.3)
        silent.setattr(mirroring, "_CLOSE_TIMEOUT", 0.1)
        silent.setattr(Bucket, "names_in", lambda *_: pipe.read_bytes())
        toy.train(tmp_path / "a", checkpoint__mirror=url, trainer_mode="train", distributed__timeout=1)
    pipe.unlink()
    toy.resume(tmp_path / "a", checkpoint__mirror=url)
    assert sorted(stored(tmp_path, 2)) == list(files.checkpoints(tmp_path / "a")) and list(stored(tmp_path, 1)) == [3]


def call(project, *flags, status=0):
    actual, out, err = project.call(*flags)
    assert actual == status, out + err
    return err


def test_set_values_are_remembered_but_no_secret_is_uploaded(project, tmp_path, url):
    mirror = f"--set=checkpoint.mirror={url}"
    call(project, "--out_dir=a", mirror, "--set=optim.lr=0.05", "--set=api_key=hunter2", "--pause_at=6")
    assert not any(b"hunter2" in content for content in files.contents(tmp_path / "mirror").values())
    resume = ["--out_dir=b", mirror, "--trainer_mode=train_resume"]
    assert "Give --set api_key=... again" in call(project, *resume, status=2)
    call(project, *resume, "--set=api_key=hunter2")
    toy.train(tmp_path / "unbroken", optim__lr=0.05)
    files.assert_same_run(tmp_path / "b", tmp_path / "unbroken")


@pytest.mark.slow
def test_a_branch_from_a_url_comes_back_from_its_own_mirror_and_another_config_is_refused(project, tmp_path, url):
    call(project, "--out_dir=a", f"--set=checkpoint.mirror={url}", "--pause_at=6")
    branch = ["--out_dir=b", f"--resume_from={url}", f"--set=checkpoint.mirror={url}-branch"]
    call(project, *branch, "--pause_at=9")
    shutil.rmtree(tmp_path / "b")
    call(project, *branch)
    assert "at iteration 9." in files.log(tmp_path / "b") and f"Resuming from {url}/epc[" in files.log(tmp_path / "b")
    toy.train(tmp_path / "unbroken")
    files.assert_same_run(tmp_path / "b", tmp_path / "unbroken")
    project.write_config(project.config.read_text(), name="sibling")
    refusal = call(project, f"--set=checkpoint.mirror={url}", "--trainer_mode=train_resume", status=2)
    assert "holds a run of toy/group/run, and this is toy/group/sibling" in refusal


def test_a_branch_neither_inherits_nor_takes_its_parents_mirror(project, tmp_path, url):
    call(project, "--out_dir=a", f"--set=checkpoint.mirror={url}", "--pause_at=3")
    before = files.contents(tmp_path / "mirror")
    call(project, "--out_dir=b", "--resume_from=a", "--pause_at=4")
    refusal = call(project, "--out_dir=c", "--resume_from=a", f"--set=checkpoint.mirror={url}", status=2)
    assert "whose place this branch would take" in refusal and files.contents(tmp_path / "mirror") == before


def test_a_run_whose_mirror_was_taken_for_a_fresh_start_does_not_go_on_with_that(tmp_path, url):
    toy.train(tmp_path / "a", checkpoint__mirror=url, pause_at=3)
    toy.train(tmp_path / "b", checkpoint__mirror=url, pause_at=6, trainer_mode="train")
    with pytest.raises(UsageError, match="holds another run than the mirror"):
        toy.resume(tmp_path / "a", checkpoint__mirror=url)


def test_a_folder_that_came_further_during_an_outage_is_not_rolled_back(tmp_path, url):
    toy.train(tmp_path / "a", checkpoint__mirror=url, pause_at=3)
    shutil.copytree(tmp_path / "mirror", tmp_path / "behind")
    toy.resume(tmp_path / "a", checkpoint__mirror=url, pause_at=9)
    shutil.rmtree(tmp_path / "mirror/attempts"), shutil.rmtree(tmp_path / "mirror/manifests")
    shutil.copytree(tmp_path / "behind", tmp_path / "mirror", dirs_exist_ok=True)
    toy.resume(tmp_path / "b", checkpoint__mirror=url, pause_at=5)
    toy.resume(tmp_path / "a", checkpoint__mirror=url)
    assert not (tmp_path / "a/attempts").exists() and max(stored(tmp_path, 1)) == 5
    assert sorted(stored(tmp_path, 4)) == list(files.checkpoints(tmp_path / "a"))


def test_what_the_storage_has_lost_is_sent_again(tmp_path, url):
    class Expiring(toy.Toy):
        def after_step(self):
            super().after_step()
            if self.num_iterations == 11:
                wait_for(
                    lambda: any("iter[9]" in file.read_text() for file in tmp_path.glob("mirror/manifests/*")), "it"
                )
                (tmp_path / "mirror").rename(tmp_path / "expired")

    toy.train(tmp_path / "a", checkpoint__mirror=url, pause_at=3)
    for block in tmp_path.glob("mirror/attempts/1/1/blocks/*"):
        block.unlink()
    toy.resume(tmp_path / "a", Expiring, checkpoint__mirror=url)
    toy.resume(tmp_path / "b", checkpoint__mirror=url)
    files.assert_same_run(tmp_path / "b", tmp_path / "a")
    assert sorted(stored(tmp_path)) == list(files.checkpoints(tmp_path / "a"))


def test_going_back_past_a_damaged_checkpoint_brings_the_best_of_that_time(tmp_path, url):
    changes = {"checkpoint": {"every": 1, "mirror": url}, "eval__every": 4}
    toy.train(tmp_path / "a", pause_at=8, **changes)
    stored(tmp_path)[8].write_bytes(b"")
    toy.resume(tmp_path / "b", pause_at=7, **changes)
    assert files.summary(tmp_path / "b")["best"]["iter"] == 4 and 4 in files.checkpoints(tmp_path / "b")


def test_a_folder_whose_disk_is_not_mounted_is_refused_and_never_made(tmp_path):
    disk, url = tmp_path / "disk", f"file://{tmp_path}/disk/run"
    with pytest.raises(UsageError, match="its disk is probably not mounted"):
        toy.train(tmp_path / "a", checkpoint__mirror=url)
    assert not disk.exists()
    disk.mkdir()
    toy.train(tmp_path / "a", checkpoint__mirror=url, pause_at=3)
    trial = MirrorTarget(url, "sweep/trial-0").open()
    trial.write("note", b"")
    disk.rename(tmp_path / "unmounted")
    with pytest.raises(UsageError, match="its disk is probably not mounted"):
        toy.resume(tmp_path / "a", checkpoint__mirror=url)
    with pytest.raises(RunFailure, match="its disk is probably not mounted"):
        trial.write("note", b"")
    assert not disk.exists() and (tmp_path / "unmounted/run/sweep/trial-0/note").exists()
