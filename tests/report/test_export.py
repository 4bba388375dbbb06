"""`samerun export`."""

import json
import sys

import pytest
import torch

from tests.support import files, toy
from tests.support.project import TOY, sets
from tests.support.tracked import samerun

ALONE = """
import json, sys, torch
from safetensors.torch import load_file
sys.modules["framework"] = None
config = json.load(open("out/model_config.json"))
model = getattr(torch.nn, config.pop("name"))(**config)
model.load_state_dict(load_file("out/model.safetensors"), strict=True)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    toy.train(folder, ema={"evaluate": False}, eval__mode="max")
    assert files.summary(folder)["best"]["iter"] == 3
    return folder


@pytest.mark.parametrize(
    ("flags", "iterations", "key"),
    [
        ([], [3], "model"),
        (["--checkpoint=last"], [12], "model"),
        (["--checkpoint=8", "--ema"], [8], "ema"),
        (["--checkpoint=epc[1]_iter[4]_sap[96]", "--checkpoint=last"], [4, 12], "model"),
        (["--average=3"], [4, 8, 12], "model"),
    ],
)
def test_the_chosen_weights_load_strictly(run, tmp_path, capsys, flags, iterations, key):
    samerun(capsys, "export", run, "--output", tmp_path, *flags)
    weights, stored = (
        torch.load(tmp_path / "model.pt", weights_only=True),
        [files.load(run, n)[key] for n in iterations],
    )
    toy.Net().load_state_dict(weights, strict=True)
    torch.testing.assert_close(weights["head.weight"], sum(each["head.weight"] for each in stored) / len(stored))
    assert weights._metadata == toy.Net().state_dict()._metadata
    assert weights["body.1.num_batches_tracked"] == iterations[-1]
    assert json.loads((tmp_path / "model_config.json").read_text()) == {"name": "tests.support.toy.Net"}


def test_the_default_is_what_the_run_evaluated(tmp_path, capsys):
    toy.train(tmp_path, ema={})
    samerun(capsys, "export", tmp_path, "--output", tmp_path / "out")
    best = files.load(tmp_path, files.summary(tmp_path)["best"]["iter"])
    files.assert_same_bits(torch.load(tmp_path / "out/model.pt", weights_only=True), best["ema"])
    assert "--overwrite" in samerun(capsys, "export", tmp_path, "--output", tmp_path / "out", status=2)
    samerun(capsys, "export", tmp_path, "--output", tmp_path / "out", "--overwrite", "--format=safetensors")
    assert [file.name for file in tmp_path.glob("out/model.*")] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("flag", "message"), [("--checkpoint=5", "or one of: epc"), ("--average=9", "from 1 to the 4")]
)
def test_a_checkpoint_that_is_not_there(run, tmp_path, capsys, flag, message):
    assert message in samerun(capsys, "export", run, "--output", tmp_path, flag, status=2)


@pytest.mark.slow
def test_frozen_and_channels_last_weights_come_out_whole_with_no_samerun(project):
    project.write_config(TOY + "Toy.compute_loss = lambda self, batch: self.model(batch['x'].view(-1, 2, 3, 1)).mean()")
    model = {"name": "Conv2d", "in_channels": 2, "out_channels": 3, "kernel_size": [3, 1]}
    changes = sets(
        model=model, eval=False, optim__freeze="bias", checkpoint__save_frozen=False, train__channels_last=True
    )
    assert project.call(*changes)[0] == 0 and list(files.load(project.folder)["model"]) == ["weight"]
    export = ["-m", "samerun", "export", project.folder, "--output=out", "--format=safetensors"]
    project.spawn([sys.executable, *export]).ends_with(0)
    project.spawn([sys.executable, "-c", ALONE]).ends_with(0)
