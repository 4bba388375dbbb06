"""The example with a frozen and then a thawed body, cut short, on the body that the digits example has trained."""

import gzip
import signal

import numpy as np
import pytest
import torch
from torch.nn import functional

from framework.data.orders import epoch_key
from framework.seeding import Seeder, shuffled
from tests.support import files
from tests.support.project import ROOT, Project, sets
from trainers.fashion_mnist import DEBIAN_COPY
from trainers.transfer import TransferNet

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not DEBIAN_COPY.exists(), reason="Debian's dataset-fashion-mnist is not installed"),
]

CONFIG = """
    import os, samerun

    class Witness(samerun.Callback):
        def after_step(self, trainer):
            self.happen(f"after {{trainer.num_iterations}}")

        def before_training(self, trainer):
            self.happen(f"stage {{trainer.stage}}")

        def happen(self, moment):
            if moment == os.environ.get("MOMENT"):
                os.kill(os.getpid(), int(os.environ["SIGNAL"]))

    trainer_configs = {{
        "extends": "{root}/output/classification/fashion_mnist/thaw/thaw.py",
        "pretrained.path": "{digits}",
        "train.callbacks": [Witness],
        "train.log_every": 1,
        "train.stages.0.iters": 5,
        "train.stages.1.iters": 5,
        "train.stages.1.optim.warmup": 2,
        "checkpoint": {{"every": 2, "keep": None}},
        "eval": {{"max_batches": 1, "batch_size": 50}},
    }}
"""


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """A project with the unbroken run."""
    with Project(tmp_path_factory.mktemp("thaw")) as project:
        project.config = ROOT / "output/classification/digits/cnn/cnn.py"
        assert project.call("--out_dir=digits", *sets(train__epochs=2))[0] == 0
        project.write_config(CONFIG.format(root=ROOT, digits=project.root / "digits"), task="classification")
        status, _, error = project.call("--out_dir=unbroken")
        assert status == 0, error
        yield project


def read(name, header):
    return torch.tensor(np.frombuffer(gzip.decompress((DEBIAN_COPY / name).read_bytes()), np.uint8, offset=header))


def test_it_equals_a_plain_loop(example):
    images = read("train-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
    labels = read("train-labels-idx1-ubyte.gz", 8).long()
    Seeder(0, torch.device("cpu")).seed_for("build", "model")  # the head's first weights and the order are the run's
    model = TransferNet().to(memory_format=torch.channels_last)  # as in the config, for Adam magnifies rounding
    digits = files.load(example.root / "digits")["model"]
    model.body.load_state_dict({name: digits[name] for name in model.body.state_dict()})
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    rates = [[0.01, 0.008, 0.006, 0.004, 0.002], [0.0025, 0.005, 0.005, 0.005 * 2 / 3, 0.005 / 3]]
    for stage, size in enumerate((14, 28)):
        model.body.requires_grad_(stage == 1).train(stage == 1)
        order = torch.tensor(shuffled(55_000, epoch_key(0, stage)))
        for rate, indices in zip(rates[stage], order.split(128), strict=False):
            optimizer.param_groups[0]["lr"], kept, loss = rate, None, 0.0
            optimizer.zero_grad()
            for half in indices.split(64):
                pictures = functional.avg_pool2d(images[half] / 255, 28 // size)
                part = functional.cross_entropy(model(pictures), labels[half]) / 2
                part.backward()
                loss += part.item()
                kept = kept or {name: buffer.clone() for name, buffer in model.named_buffers()}
            model.load_state_dict(kept, strict=False)  # BatchNorm keeps the statistics of the first micro-batch
            optimizer.step()
            losses.append(loss)
    assert list(files.curve(example.root / "unbroken", "train/loss").values()) == pytest.approx(losses, rel=1e-4)
    torch.testing.assert_close(files.load(example.root / "unbroken")["model"], model.state_dict())


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGTERM], ids=lambda sent: sent.name)
def test_a_kill_before_at_and_after_the_change_alters_no_bit(example, sent):
    flags = f"--out_dir={sent.name}", "--trainer_mode=train_resume"
    for moment in ("after 3", "after 5", "stage 1", "after 7"):
        status, _, error = example.call(*flags, env={"MOMENT": moment, "SIGNAL": str(int(sent))})
        assert status != 0 and files.summary(example.root / sent.name)["status"] != "finished", (moment, error)
    assert example.call(*flags)[0] == 0
    files.assert_same_run(example.root / sent.name, example.root / "unbroken")
