import random
import resource
import signal
import threading
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from framework import UsageError
from framework.checkpoint.reading import peek_at_checkpoint, read_checkpoint, read_file
from framework.checkpoint.snapshot import Snapshot
from framework.checkpoint.store import CheckpointStore
from framework.checkpoint.writing import CheckpointWriter
from framework.errors import DamagedCheckpoint, RunFailure
from framework.run_folder.checkpoints import list_checkpoints
from tests.support import files, toy
from tests.support.groups import in_group

SWITCHES = ("load_model", "load_schedule", "load_random", "load_optimize")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    toy.train(folder)
    return folder


def test_names_and_keys(unbroken):
    assert files.checkpoints(unbroken)[8].parent.name == "epc[3]_iter[8]_sap[192]"
    saved = files.load(unbroken, 8)
    assert (saved["format"], saved["num_iterations"], saved["num_samples"]) == (4, 8, 192)
    assert saved["scheduler"]["last_epoch"] == 6  # after two steps of warm-up
    toy.Net().load_state_dict(saved["model"])


def test_checkpoints_sort_by_sap_as_a_number(tmp_path):
    names = ["epc[9]_sap[90]", "epc[1_25]_iter[7]_sap[100]", "epc[0]_iter[3]_sap[1000]"]
    for name in [*names, "epc[2]_iter[1]_sap[5]_old", "notes"]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "ckpt.pth.tar").touch()
    (tmp_path / "epc[2]_iter[9]_sap[9999]").mkdir()
    assert [file.parent.name for file in list_checkpoints(tmp_path)] == names


@pytest.mark.parametrize("switch", SWITCHES)
def test_each_switch_does_just_its_part(tmp_path, switch):
    trained = toy.Toy(toy.config(tmp_path))
    trained.train()
    draws_after_saving = (random.random(), np.random.rand(), torch.rand(1).item())

    trainer = toy.Toy(toy.config(tmp_path))
    trainer.load_ckpt(str(files.checkpoints(tmp_path)[12]), **{name: name == switch for name in SWITCHES})
    loaded = {
        "load_random": [(random.random(), np.random.rand(), torch.rand(1).item()) == draws_after_saving],
        "load_model": [torch.equal(trainer.model.head.weight, trained.model.head.weight), trainer.heat == trained.heat],
        "load_schedule": [trainer.num_iterations == 12, trainer.num_samples == 288],
        "load_optimize": [bool(trainer.optimizer.state), trainer.scheduler.last_epoch == 10],
    }
    assert {name: set(parts) for name, parts in loaded.items()} == {name: {name == switch} for name in SWITCHES}


@pytest.mark.parametrize("name", ["epc[1_25]_iter[5]_sap[120]", "epc[2]_sap[120]"])
def test_a_hand_written_launchers_checkpoint_resumes(tmp_path, name):
    model = toy.Net()
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 7])
    for _ in range(5):
        model(torch.randn(4, 6), torch.arange(4)).sum().backward()
        optimizer.step()
        scheduler.step()
    generators = {"py": random.getstate(), "np": np.random.get_state(), "torch": torch.get_rng_state()}
    saved = {
        "model": nn.DataParallel(model).state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "num_samples": 120,
        "num_iterations": 5,
        "metrics": {"dice": np.float32(0.5), "counts": np.arange(3)},
        "rng_state_dict_by_rank": {0: generators, 1: generators},
    }
    (tmp_path / name).mkdir()
    torch.save(saved, tmp_path / name / "ckpt.pth.tar")

    changes = {"optim": {"lr": 0.02, "scheduler": {"name": "MultiStepLR", "milestones": [3, 7]}}, "train__iters": 8}
    trainer = toy.Toy(toy.config(tmp_path, **changes))
    trainer.load_ckpt(str(tmp_path / name / "ckpt.pth.tar"))
    files.assert_same_bits(trainer.model.state_dict(), model.state_dict())
    files.assert_same_bits(trainer.optimizer.state_dict()["state"], optimizer.state_dict()["state"])
    toy.resume(tmp_path, **changes)
    assert files.curve(tmp_path, "train/lr") == pytest.approx({6: 2e-3, 7: 2e-3, 8: 2e-4})
    assert (tmp_path / "epc[3]_iter[8]_sap[192]").exists()


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.oldest
@pytest.mark.oldest
def test_a_torchscript_program_is_not_opened(tmp_path):
    torch.jit.save(torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)), tmp_path / "model.pt")
    with pytest.raises(UsageError, match="is a TorchScript program"):
        read_file(tmp_path / "model.pt")
    assert peek_at_checkpoint(tmp_path / "model.pt") == {}


def test_a_checkpoint_never_runs_code(tmp_path):
    torch.save({"model": {}, "metrics": Touches(tmp_path / "ran")}, tmp_path / "ckpt")
    with pytest.raises(UsageError, match="could run code"):
        read_checkpoint(tmp_path / "ckpt")
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_is_refused(tmp_path):
    torch.save({"format": 5, "model": {}}, tmp_path / "ckpt")
    with pytest.raises(UsageError, match=r"format 5, .* Upgrade"):
        read_checkpoint(tmp_path / "ckpt")


def test_state_that_could_not_be_loaded_is_refused_before_training(tmp_path):
    class Hoarder(toy.Toy):
        def state_dict(self):
            return {"queues": [np.zeros(3)]}

    with pytest.raises(UsageError, match=r"state_dict\(\)\['queues'\]\[0\] is of type ndarray"):
        toy.train(tmp_path, Hoarder)
    assert not (tmp_path / "train.txt").exists()


@pytest.mark.oldest
def test_any_flipped_byte_or_cut_is_noticed(tmp_path, unbroken):
    whole, file = files.checkpoints(unbroken)[12].read_bytes(), tmp_path / "ckpt"
    places = [*range(40), *random.Random(0).sample(range(len(whole)), 200), *range(len(whole) - 60, len(whole))]
    for place in places:
        for damaged in (whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :], whole[:place]):
            file.write_bytes(damaged)
            with pytest.raises(DamagedCheckpoint):
                read_checkpoint(file)


def test_a_flipped_bit_that_the_archives_own_crcs_miss_is_noticed(tmp_path, unbroken):
    """It marks a tensor's member as a folder, which torch then does not read."""
    data = bytearray(files.checkpoints(unbroken)[12].read_bytes())
    entry = data.rindex(b"PK\x01\x02", 0, data.rindex(b"/data/0"))
    data[entry + 38] ^= 0x10
    (file := tmp_path / "ckpt").write_bytes(data)
    with zipfile.ZipFile(file) as archive:
        assert archive.testzip() is None
    with pytest.raises(DamagedCheckpoint):
        read_checkpoint(file)


def test_a_resume_passes_over_damaged_checkpoints_and_keeps_them(tmp_path, unbroken):
    toy.train(tmp_path)
    *_, flipped, cut = files.checkpoints(tmp_path).values()
    cut.write_bytes(cut.read_bytes()[:5000])
    data = bytearray(flipped.read_bytes())
    data[len(data) // 2] ^= 0x10
    flipped.write_bytes(data)
    toy.resume(tmp_path)
    files.assert_same_run(tmp_path, unbroken)
    assert f"{cut} is damaged" in files.log(tmp_path)
    assert f"{flipped} is damaged" in files.log(tmp_path)
    assert (tmp_path / "attempts/1" / flipped.parent.name / flipped.name).read_bytes() == data


def test_checkpoints_of_which_none_loads_are_an_error(tmp_path):
    toy.train(tmp_path)
    for file in files.checkpoints(tmp_path).values():
        file.write_bytes(b"")
    with pytest.raises(UsageError, match="None of the run's checkpoints loads"):
        toy.resume(tmp_path)


def test_a_slow_disk_gets_the_state_of_the_step_and_does_not_hold_training_up(tmp_path, unbroken, monkeypatch):
    trained_on, save, during = threading.Event(), torch.save, []
    monkeypatch.setattr(torch, "save", lambda *arguments: trained_on.wait(60) and save(*arguments))

    class Watching(toy.Toy):
        def after_step(self):
            super().after_step()
            if self.num_iterations == 7:
                during.extend(files.checkpoints(tmp_path))
                trained_on.set()

    toy.train(tmp_path, Watching, eval=False)
    assert during == []
    files.assert_same_bits(files.load(tmp_path, 4)["model"], files.load(unbroken, 4)["model"])
    files.assert_same_bits(files.load(tmp_path, 4)["optimizer"]["state"], files.load(unbroken, 4)["optimizer"]["state"])


def test_a_snapshot_reuses_its_buffers_and_stores_tied_weights_once():
    weight, snapshot = torch.zeros(3), Snapshot()
    first = snapshot.take({"a": weight, "b": weight})
    assert first["a"].data_ptr() == first["b"].data_ptr() != weight.data_ptr()
    assert snapshot.take({"a": weight + 1})["a"].data_ptr() == first["a"].data_ptr()


class FillsTheDisk(toy.Toy):
    def after_step(self):
        super().after_step()
        if self.num_iterations == 12:  # the save at 8 has waited for the one at 4
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def train_until_full(folder, **changes):
    with pytest.raises(RunFailure, match=r"Could not save .*File too large"):
        toy.train(folder, FillsTheDisk, **changes)


def test_a_failed_write_fails_the_run_and_prunes_nothing(tmp_path):
    changes = {"model__width": 4000, "checkpoint__keep": 1, "eval": False, "train__iters": 40}
    in_group(1, train_until_full, tmp_path, **changes)
    assert files.summary(tmp_path)["status"] == "failed"
    assert "Could not save" in files.log(tmp_path)
    assert list(files.checkpoints(tmp_path)) in ([4], [8])
    assert not (tmp_path / ".saving").exists()
    assert toy.resume(tmp_path, **changes) == 0


def test_saving_can_be_turned_off(tmp_path):
    toy.train(tmp_path, checkpoint=False)
    assert not files.checkpoints(tmp_path)
    assert files.summary(tmp_path)["best"]["checkpoint"] is None


def test_wrappers_stay_out_of_the_keys(tmp_path):
    changes = {"model": lambda: torch.compile(toy.Net(), backend="eager"), "train__iters": 2}
    toy.train(tmp_path, **changes, events={1: "SIGTERM"})
    assert toy.resume(tmp_path, **changes) == 0
    assert files.load(tmp_path)["model"].keys() == toy.Net().state_dict().keys()


def test_the_first_copy_goes_into_buffers_that_were_prepared(monkeypatch):
    state = {"plain": torch.rand(256, 256), "turned": torch.rand(128, 256).T, "other": torch.rand(256, 128)}
    snapshot = Snapshot()
    snapshot.prepare(state.values())
    monkeypatch.delattr(torch, "empty_like")
    copied = snapshot.take(state)
    monkeypatch.undo()
    torch.testing.assert_close(copied, state, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize(("every", "warnings"), [(1, 1), (11, 0)])
def test_saves_that_keep_waiting_for_the_disk_get_one_warning(tmp_path, monkeypatch, every, warnings):
    """This disk finishes a save only once training waits for it."""
    is_awaited, wait, save = threading.Event(), CheckpointWriter.wait, CheckpointStore.save

    def waiting(writer, timeout=None):
        if timeout is None:
            is_awaited.set()
        has_ended = wait(writer, timeout)
        is_awaited.clear()
        return has_ended

    monkeypatch.setattr(CheckpointWriter, "wait", waiting)
    monkeypatch.setattr(CheckpointStore, "save", lambda *arguments: is_awaited.wait() and save(*arguments))
    monkeypatch.setattr("framework.checkpoint.writing._PATIENCE", 0)
    toy.train(tmp_path, checkpoint__every=every, eval=False)
    assert files.log(tmp_path).count("Checkpoints come faster than the disk takes them") == warnings
