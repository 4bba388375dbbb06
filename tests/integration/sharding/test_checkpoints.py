"""Sharded checkpoints: whole or not at all, checked when read, and open to a single process."""

import os
import pickle
import shutil
import signal

import pytest
import torch

from framework.checkpoint.reading import read_checkpoint
from framework.checkpoint.seal import checksum_of
from framework.cli.main import main
from framework.errors import DamagedCheckpoint, RunFailure
from tests.support import files, sharded, toy
from tests.support.groups import in_group
from tests.support.sharded import Language, train_on

CHANGES = {"train__iters": 4, "eval__every": 2, "ema": {}}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    train_on(1, folder / "plain", shard=False, **CHANGES)
    train_on(2, folder / "sharded", **CHANGES)
    return folder


@pytest.fixture
def run(runs, tmp_path):
    return shutil.copytree(runs / "sharded", tmp_path / "run")


def flip(file, share=0.5):
    content = bytearray(file.read_bytes())
    content[int(share * (len(content) - 1))] ^= 1
    file.write_bytes(content)


def test_each_rank_has_saved_its_rows_and_tied_weights_once(runs):
    file = files.checkpoints(runs / "sharded")[4]
    main_file, plain = torch.load(file), torch.load(files.checkpoints(runs / "plain")[4])
    assert (main_file["format"], plain["format"]) == (4, 4) and main_file["model"]["head.weight"].is_meta
    assert sorted(path.name for path in file.with_name("shards").iterdir()) == [
        ".metadata",
        "__0_0.distcp",
        "__1_0.distcp",
    ]
    keys = main_file["shards"]["keys"]
    assert keys["['model']['head.weight']"] == keys["['model']['embedding.weight']"] != keys["['model']['head.bias']"]
    files.assert_same_state(runs / "sharded", runs / "plain")


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp", "__1_0.distcp"])
def test_a_flipped_bit_or_a_missing_shard_is_noticed(run, name):
    file = files.checkpoints(run)[4]
    for share in (0, 0.3, 1):
        flip(shard := file.parent / "shards" / name, share)
        with pytest.raises(DamagedCheckpoint, match=f"{name} is damaged"):
            read_checkpoint(file)
        flip(shard, share)
    shard.unlink()
    with pytest.raises(DamagedCheckpoint, match=f"{name} is missing"):
        read_checkpoint(file)


@pytest.mark.slow
def test_when_one_rank_finds_damage_all_go_on_from_the_checkpoint_before(runs, run):
    flip(files.checkpoints(run)[4].parent / "shards/__1_0.distcp")
    train_on(2, run, **CHANGES)
    assert "__1_0.distcp is damaged" in files.log(run) and "at iteration 2." in files.log(run)
    files.assert_same_run(run, runs / "plain")


class Payload:
    def __reduce__(self):
        return open, ("ran", "w")


class Member:
    """As Python 3.11.2, which Debian 12 has, pickles a member of an enum."""

    def __init__(self, *owner_and_name):
        self.owner_and_name = owner_and_name

    def __reduce__(self):
        return getattr, self.owner_and_name


def replace_metadata(file, content):
    (metadata := file.parent / "shards/.metadata").write_bytes(pickle.dumps(content))
    (main_file := torch.load(file))["shards"]["files"][".metadata"] = checksum_of(metadata)
    torch.save(main_file, file)


def test_metadata_opens_however_python_has_pickled_its_enums(runs, run, monkeypatch):
    from torch.distributed.checkpoint.metadata import _MEM_FORMAT_ENCODING as Encoding

    content = pickle.loads(((file := files.checkpoints(run)[4]).parent / "shards/.metadata").read_bytes())
    monkeypatch.setattr(Encoding, "__reduce_ex__", lambda member, _: Member(Encoding, member.name).__reduce__())
    replace_metadata(file, content)
    assert b"getattr" in (file.parent / "shards/.metadata").read_bytes()
    files.assert_same_state(run, runs / "plain")


def test_the_metadata_cannot_run_code(run, monkeypatch):
    monkeypatch.chdir(run)
    file = files.checkpoints(run)[4]
    for payload in (Payload(), os.system, Member(torch.Size, "__class__")):
        replace_metadata(file, payload)
        with pytest.raises(DamagedCheckpoint):
            read_checkpoint(file)
    assert not (run / "ran").exists()


def test_one_process_evaluates_exports_and_starts_from_one(runs, run, tmp_path):
    for name in ("plain", "sharded"):
        assert main(["export", str(runs / name), "--average=2", "--output", str(tmp_path / name)]) == 0
    files.assert_same_bits(*(torch.load(tmp_path / name / "model.pt") for name in ("sharded", "plain")))

    file, expected = files.checkpoints(run)[4], files.load(runs / "plain")["model"]
    files.assert_same_bits(
        Language(sharded.config(pretrained={"path": file, "key": "model"})).model.state_dict(), expected
    )
    (trainer := Language(sharded.config(run, **CHANGES))).load_ckpt(str(file))
    assert trainer.evaluate()["val/loss"] == files.curve(runs / "plain", "val/loss")[4]

    (fork := Language(sharded.config(tmp_path / "fork", **CHANGES))).load_ckpt(str(files.checkpoints(run)[2]))
    fork.train()
    files.assert_same_run(tmp_path / "fork", runs / "plain")
    files.assert_same_bits(files.load(tmp_path / "fork", 2)["model"], files.load(runs / "plain", 2)["model"])


def saving_goes_wrong(folder, victim, accident):
    """After that rank has written its shard of iteration 4."""
    from framework.checkpoint import shard_files

    real, calls = shard_files.checksum_of, []

    def checksum_of(path):
        calls.extend([path] if path.suffix == ".distcp" else [])
        if sharded.rank() == victim and calls.count(path) == 2:
            if accident == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(28, "No space left on device")
        return real(path)

    shard_files.checksum_of = checksum_of
    try:
        sharded.train(folder, checkpoint__keep=1, **CHANGES)
    except (RunFailure, RuntimeError) as error:
        (folder.parent / f"failure-{sharded.rank()}").write_text(str(error))
    os._exit(0)


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "accident"), [(0, "killed"), (1, "killed"), (1, "full")])
def test_a_save_that_one_rank_does_not_finish_leaves_no_checkpoint(runs, tmp_path, victim, accident):
    with pytest.raises(FileNotFoundError):  # no rank has a result
        in_group(2, saving_goes_wrong, run := tmp_path / "run", victim, accident)
    assert [path.name for path in run.glob("epc*")] == [files.checkpoints(runs / "plain")[2].parent.name]
    assert accident == "killed" or "No space left on device" in (tmp_path / "failure-0").read_text()
    sharded.resume(run, checkpoint__keep=1, **CHANGES)
    files.assert_same_run(run, runs / "plain")


class Stopping(Language):
    def after_step(self):
        if self.num_iterations == 2 and self.rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)


def stop_before_an_evaluation(folder):
    changes = CHANGES | {"checkpoint__keep": 1, "eval__monitor": "val/loss", "eval__mode": "max"}
    with pytest.raises(SystemExit):
        sharded.train(folder, Stopping, **changes)
    sharded.resume(folder, **changes)


@pytest.mark.slow
def test_a_checkpoint_that_is_saved_again_has_only_its_new_shards(runs, tmp_path):
    in_group(2, stop_before_an_evaluation, tmp_path)
    assert sorted(path.name for path in tmp_path.glob("epc*/shards*")) == ["shards", "shards-2"]
    for iteration in files.checkpoints(tmp_path):
        files.assert_same_bits(files.load(tmp_path, iteration)["model"], files.load(runs / "plain", iteration)["model"])


# Stored runs. Each is the toy run with these changes, stopped after step 6. The fixtures are never to be rewritten.

STORED = {"train__bitwise": True, "train__micro_batch_size": 6, "checkpoint": {"every": None, "keep": 1}}


def assert_goes_on_as_it_did(folder, fixture):
    """Not bit for bit, which is promised on one kind of hardware only. Any other sample or mask would be far off."""
    for row, expected in zip(files.rows(folder), files.rows(fixture, "unbroken.jsonl"), strict=True):
        assert row == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("source", ["stopped", "mirror"])
def test_a_stored_sharded_run_resumes_from_its_folder_and_from_its_mirror(tmp_path, source):
    shutil.copytree((fixture := files.FIXTURES / "format_3") / source, tmp_path / source)
    mirror = {"checkpoint__mirror": f"file://{tmp_path}/mirror"} if source == "mirror" else {}
    toy.resume(run := tmp_path / "stopped", **STORED | mirror)
    assert "at iteration 6." in files.log(run) and "Resume check passed" in files.log(run)
    assert files.deviations(run) == []
    assert_goes_on_as_it_did(run, fixture)


def test_a_bitwise_run_of_the_first_arithmetic_goes_on_with_todays_and_says_so(tmp_path):
    fixture = files.FIXTURES / "format_1_bitwise"
    for pause in (9, None):
        toy.resume(
            shutil.copytree(fixture / "stopped", tmp_path / "whole") if pause else tmp_path / "whole",
            pause_at=pause,
            **STORED,
        )
    saved = files.load(tmp_path / "whole")
    assert saved["arithmetic"]["version"] == 2 and not saved["optimizer"]["param_groups"][0]["fused"]
    assert files.log(tmp_path / "whole").count("began with an earlier arithmetic") == 1

    sharded_run = shutil.copytree(fixture / "stopped", tmp_path / "sharded")
    in_group(2, toy.resume, sharded_run, distributed__shard=True, **STORED)
    assert files.deviations(sharded_run) == files.deviations(tmp_path / "whole") == [(6, "arithmetic")]
    files.assert_same_state(sharded_run, tmp_path / "whole")
    assert_goes_on_as_it_did(sharded_run, fixture)
