"""Evaluating an average keeps the model's own weights out of memory, and brings them back as they were."""

import errno
import tempfile

import psutil
import pytest
import torch
from torch import nn

from framework.checkpoint import parking
from framework.launching.driver import FOR_INFERENCE
from framework.state.objects import tensor_snapshot
from tests.engine.test_undo import Constrained
from tests.support import files, toy
from tests.support.groups import in_group

pytestmark = pytest.mark.oldest


@pytest.fixture
def too_large_for_memory(monkeypatch):
    monkeypatch.setattr(parking, "_MOST_IN_MEMORY", 0)
    monkeypatch.setattr(tensor_snapshot, "MOST_BYTES", 0)  # or the rollback would put the weights back too


def odd_tensors():
    return {
        "scalar": torch.tensor(-0.0),
        "one of many": torch.randn(5, 5)[2:3, 2],
        "empty": torch.zeros(0, 3),
        "channels last": torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "bf16": torch.randn(3).bfloat16(),
        "complex": torch.randn(3, dtype=torch.complex128),
        "mask": torch.rand(7) < 0.5,
        "many pages": torch.randn(300, 301),
    }


@pytest.mark.parametrize("has_room", [True, False])
def test_a_parked_copy_is_its_own_and_survives_a_release(too_large_for_memory, monkeypatch, has_room):
    def full_disk():
        raise OSError(errno.ENOSPC, "No space left on device")

    if not has_room:
        monkeypatch.setattr(tempfile, "TemporaryFile", full_disk)
    tensors = odd_tensors()
    expected, copies = {name: tensor.clone() for name, tensor in tensors.items()}, parking.parked(tensors)
    for name, tensor in tensors.items():
        tensor.fill_(1)
        parking.release(copies[name])
    files.assert_same_bits(copies, expected)


class TiedAndConstrained(toy.Toy):
    def build_model(self):
        model = super().build_model()
        model.body.append(Constrained(16, 16))
        model.rare.weight = model.head.weight
        return model


def test_evaluations_and_a_signal_in_one_change_neither_the_weights_nor_the_average(tmp_path, too_large_for_memory):
    changes = {"ema": {"decay": 0.7}, "train__on_deviation": "warn"}
    toy.train(tmp_path / "never", TiedAndConstrained, **changes, eval=False)
    toy.train(tmp_path / "often", TiedAndConstrained, **changes, eval__every=1, events={"eval 6": "SIGTERM"})
    assert toy.resume(tmp_path / "often", TiedAndConstrained, **changes, eval__every=1) == 0
    for key in ("model", "ema"):
        files.assert_same_bits(*(files.load(tmp_path / run)[key] for run in ("often", "never")))


def test_an_eval_outlives_its_checkpoint_and_an_error(tmp_path, too_large_for_memory):
    toy.train(tmp_path / "run", TiedAndConstrained, ema={}, train__on_deviation="warn")
    saved, file = files.load(tmp_path / "run"), files.checkpoints(tmp_path / "run")[12]
    trainer = TiedAndConstrained(toy.config(tmp_path / "eval", ema={}, trainer_mode="eval"))
    trainer.load_ckpt(str(file), **FOR_INFERENCE)
    file.write_bytes(bytes(file.stat().st_size))
    trainer.configs["events"] = {"eval 12": "crash"}
    with pytest.raises(toy.Crash):
        trainer.evaluate()
    files.assert_same_bits(trainer.model.state_dict(), saved["model"])
    trainer.configs["events"] = {}
    assert trainer.evaluate()["val/loss"] == files.curve(tmp_path / "run", "val/loss")[12]


BALLAST = 2**27  # bytes
ONE_STEP = {"ema": {}, "train__iters": 1, "optim__warmup": 0}


class Heavy(toy.Toy):
    """Notes how much memory the process has gained by the time of an evaluation, as a multiple of the weights."""

    transient = ("before", "gained")
    before = 0

    def build_model(self):
        model = super().build_model()
        model.ballast = nn.ParameterList(torch.ones(BALLAST // 16) for _ in range(4))
        return model

    def after_step(self):
        self.before = psutil.Process().memory_info().rss

    def eval_step(self, batch):
        self.gained = (psutil.Process().memory_info().rss - self.before) / BALLAST
        return super().eval_step(batch)


def gain_of(folder, checkpoint=None):
    tensor_snapshot.MOST_BYTES = 0
    mode = "eval" if checkpoint else "train"
    trainer = Heavy(toy.config(folder, **ONE_STEP, checkpoint=False, trainer_mode=mode))
    if checkpoint:
        trainer.after_step()
        trainer.load_ckpt(str(checkpoint), **FOR_INFERENCE)
        trainer.evaluate()
    else:
        trainer.train()
    return trainer.gained


@pytest.mark.slow
def test_neither_training_nor_an_eval_holds_another_copy_of_the_weights(tmp_path):
    assert in_group(1, gain_of, tmp_path / "train")[0] < 0.5
    in_group(1, toy.train, tmp_path / "saved", Heavy, **ONE_STEP)
    assert in_group(1, gain_of, tmp_path / "eval", files.checkpoints(tmp_path / "saved")[1])[0] < 0.5
