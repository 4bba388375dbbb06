"""`pretrained` takes the weights of a file that holds other objects too, and runs nothing that the file names."""

import argparse
import collections
import functools
import os
import pathlib
import pickle
import sys

import numpy as np
import pytest
import torch
from torch import nn

from framework import UsageError
from framework.checkpoint.pretrained import load_pretrained
from framework.config.settings import PretrainedSettings


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


def assert_loads(file, source, **options):
    load_pretrained(model := network(), PretrainedSettings(path=str(file), **options))
    expected = {name: tensor.to(model.state_dict()[name].dtype) for name, tensor in source.state_dict().items()}
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_that_lightning_wrote(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def __init__(self, root, options, activation):
            super().__init__()
            self.save_hyperparameters()
            self.net = network()

        def training_step(self, batch, _):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    module = Module(tmp_path, argparse.Namespace(rate=np.float32(0.1)), functools.partial(nn.LeakyReLU, 0.2))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_steps=2, accelerator="cpu", default_root_dir=tmp_path, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(8, 3), batch_size=4))
    [file] = tmp_path.glob("checkpoints/*.ckpt")
    with pytest.raises(pickle.UnpicklingError):
        torch.load(file, weights_only=True)
    assert_loads(file, module.net, take="net")


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_objects_beside_the_weights_are_neither_imported_nor_called(tmp_path, monkeypatch, protocol):
    (tmp_path / "their_project.py").write_text("class Options(dict): pass\nclass Layers(list): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    theirs, made, source = __import__("their_project"), tmp_path / "made", network().bfloat16()
    objects = [
        *(Calls(os.mkdir, str(made)), Calls(eval, f"open({str(made)!r}, 'w')"), Calls(pathlib.Path.touch, made)),
        *(theirs.Options(a=1), theirs.Layers([1, 2]), argparse.Namespace(a={1, 2}), {made: np.arange(3)}, network()),
        *(collections.defaultdict(list, a=[1]), collections.deque([1]), 2**70, b"bytes", torch.device("cpu")),
    ]
    content = {"hyper_parameters": objects, "state_dict": source.state_dict()}
    torch.save(content, file := tmp_path / "a.ckpt", pickle_protocol=protocol)
    del sys.modules["their_project"]
    assert_loads(file, source)
    assert not made.exists() and "their_project" not in sys.modules


@pytest.mark.parametrize("content", [network(), {"state_dict": network().state_dict() | {"x": [argparse.Namespace()]}}])
def test_an_object_in_the_place_of_weights_is_refused(tmp_path, content):
    torch.save(content, tmp_path / "a.pt")
    with pytest.raises(UsageError, match=r"holds a \S+(Sequential|Namespace), and unpickling that could run code"):
        load_pretrained(network(), PretrainedSettings(path=str(tmp_path / "a.pt")))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="older torch loads TorchScript even with weights_only")
@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_not_loaded(tmp_path, monkeypatch):
    torch.jit.script(nn.Linear(1, 1)).save(str(tmp_path / "a.pt"))
    loads = []
    monkeypatch.setattr(torch.jit, "load", lambda *args, **options: loads.append(args))
    with pytest.raises(UsageError):
        load_pretrained(network(), PretrainedSettings(path=str(tmp_path / "a.pt")))
    assert not loads
