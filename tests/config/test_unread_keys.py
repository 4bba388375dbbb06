"""Keys that no code reads stop a run, and no other key does."""

import copy
import dataclasses
import functools
import importlib
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from framework.checks.config import check_config
from framework.config.overrides import added_keys, apply_overrides
from framework.engine import training
from samerun import Callback, Trainer, UsageError
from tests.support import files, toy
from tests.support.project import TOY, sets

pytestmark = pytest.mark.oldest


class Net(nn.Module):
    def __init__(self, width=4, dropout=0.0):
        super().__init__()
        self.layer, self.dropout = nn.Linear(2, width), dropout

    def forward(self, x):
        return nn.functional.dropout(self.layer(x), self.dropout)


class Plain(Trainer):
    """It has the words `optimizer`, `lr_scheduler` and `lr`, but reads none of them from its config."""

    def build_model(self):
        return Net()

    def build_train_data(self):
        return [torch.ones(2)] * 8

    def build_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.1)

    def build_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def compute_loss(self, batch):
        self.log("lr", len(self.optimizer.param_groups))
        return self.model(batch).square().mean()


BASE = {"train": {"batch_size": 4, "iters": 2}}


def refusal(trainer, extra, *overrides):
    """The lines of the error, by key."""
    written = BASE | extra
    try:
        run = trainer(apply_overrides(written, overrides))._run
        check_config(run.trainer, run.callbacks, run.state.provenance, added_keys(written, overrides))
    except UsageError as error:
        return dict(line.strip().split(": ", 1) for line in str(error).splitlines()[1:-1])
    return {}


@pytest.mark.parametrize(
    ("extra", "key", "fix"),
    [
        ({"optimizer": {"name": "SGD"}}, "optimizer", "optim?"),
        ({"lr_scheduler": "cosine"}, "lr_scheduler", "optim.scheduler?"),
        ({"lr": 0.5}, "lr", "optim.lr?"),
        ({"epochs": 3}, "epochs", "train.epochs?"),
        ({"checkpoints": False}, "checkpoints", "checkpoint?"),
        ({"chekpoint": {"keep": 1}}, "chekpoint", "checkpoint?"),
        ({"pretrain": "a.pt"}, "pretrain", "pretrained?"),
        ({"sed": 1}, "sed", "seed?"),
        ({"mixup": 0.2}, "mixup", "compute_loss"),
        ({"criterion": "MSELoss"}, "criterion", "classification"),
        ({"extends": "a.py"}, "extends", "launcher"),
        ({"optim.lr": 0.5}, "optim.lr", "nested"),
        ({"data": {"val": "hdf5"}}, "data.val", "data.evaluate.val?"),
        ({"data": {"num_worker": 2}}, "data.num_worker", "data.num_workers?"),
        ({"data": {"batch_size": 2}}, "data.batch_size", "train.batch_size?"),
        ({"data": {"sampler": "balanced"}}, "data.sampler", "weighted"),
    ],
)
def test_a_key_that_was_meant_for_us_is_refused_with_its_fix(extra, key, fix):
    found = refusal(Plain, extra)
    assert list(found) == [key] and fix in found[key]


def test_notes_and_keys_that_ask_for_nothing_are_left_alone():
    notes = {"notes": {"epochs": 3}, "date": "today", "speed": 2, "mode": "fast", "name": "a", "email": "a@b", 7: 1}
    notes |= {"dataset": {"name": "CIFAR"}, "baseline": {"lr": 1}, "seeds_tried": [1], "predictor": 1, "trainer": "me"}
    idle = {"batch_size": 4, "mixup": 0, "scheduler": None, "data": {"source": "web", "test": 0.2, "mirror": "eu"}}
    assert refusal(Plain, notes | idle) == {}


def test_set_of_a_key_that_nothing_has_is_refused():
    class Reads(Plain):
        def build_model(self):
            model = self.configs["model"]
            return Net(model["width"], self.configs["model"].get("rate", 0))

    extra = {"model": {"width": 4, "dropout": 0}, "note": 1}
    found = refusal(Reads, extra, "dropout=0.1", "model.widht=8", "optm.lr=1", "data.size=3")
    assert list(found) == ["optm", "dropout", "model.widht", "data.size"]
    _, first, second, _ = found.values()
    assert "mean model.dropout?" in first and "mean model.width?" in second
    assert refusal(Reads, extra, "note=2", "model.rate=0.1", "ema.decay=0.5", "optim.lr=1", "data.num_workers=0") == {}


@dataclasses.dataclass
class Options:
    epochs: int = 1


def takes_all(epochs, **_):
    return epochs


@functools.cache
def cached_key():
    return "epochs"


def helper(configs):
    return configs.get("epochs")


class Helping:
    def read(self, configs):
        return configs["epochs"]


KEYS, REGISTRY = ["epochs"], {"one": helper}
READERS = {
    "late": lambda self: self.configs["epochs"],
    "test": lambda self: "epochs" in self.configs,
    "copy": lambda self: copy.deepcopy(self.configs).pop("epochs"),
    "namespace": lambda self: SimpleNamespace(**self.configs).epochs,
    "spread": lambda self: takes_all(**self.configs),
    "fields": lambda self: Options(*[self.configs[field.name] for field in dataclasses.fields(Options)]),
    "attributes": lambda self: vars(self).update(self.configs) or self.epochs,
    "helper": lambda self: helper(self.configs),
    "object": lambda self: Helping().read(self.configs),
    "registry": lambda self: REGISTRY["one"](self.configs),
    "list": lambda self: [self.configs[key] for key in KEYS],
    "wrapped": lambda self: self.configs[cached_key()],
    "format": lambda self: "{epochs}".format_map(self.configs),
}


@pytest.mark.parametrize("way", READERS)
def test_a_key_that_the_trainer_reads_is_the_users(way):
    trainer = type("Reads", (Plain,), {"after_step": READERS[way]})
    assert refusal(trainer, {"epochs": 3}) == refusal(trainer, {}, "epochs=3") == {}
    assert list(refusal(trainer, {"mixup": 0.2})) == ["mixup"]


def test_so_is_one_that_is_read_early_by_a_callback_or_by_a_computed_name():
    class Reads(Plain):
        def __init__(self, configs):
            self.kind = SimpleNamespace(**configs).optimizer
            super().__init__(configs)

        def after_step(self):
            return [self.configs[f"{term}_weight"] for term in "ab"], dict(self.configs["data"])

    class Mixing(Callback):
        def after_step(self, trainer):
            return trainer.configs["mixup"]

    extra = {"optimizer": "SGD", "mixup": 1, "data": {"val": "a"}, "train": BASE["train"] | {"callbacks": [Mixing]}}
    assert refusal(Reads, extra, "a_weight=2", "data.size=1") == {}


@pytest.mark.parametrize("way", ["statement", "by name"])
@pytest.mark.slow
def test_so_is_one_that_a_module_reads_which_a_method_imports(project, monkeypatch, request, way):
    project.write("late/__init__.py", "")
    project.write("late/first.py", "from . import second\ndef read(configs): return second.read(configs)")
    project.write("late/second.py", "def read(configs): return configs.get('warmup_steps')")
    monkeypatch.syspath_prepend(project.root)
    request.addfinalizer(lambda: [sys.modules.pop(name, None) for name in ("late", "late.first", "late.second")])

    class Late(Plain):
        def after_step(self):
            from late.first import read

            return read(self.configs)

    class ByName(Plain):
        def build_model(self):
            importlib.import_module("late.first").read(self.configs)
            return Net()

    extra = dict.fromkeys(["warmup_steps"], 3)
    assert refusal(Late if way == "statement" else ByName, extra) == {}
    assert ("late" in sys.modules) == (way == "by name")


def test_a_script_is_stopped_before_it_writes(tmp_path):
    with pytest.raises(UsageError, match="Did you mean optim"):
        Plain(BASE | {"out_dir": tmp_path, "optimizer": "SGD"}).train()
    assert not any(file.stat().st_size for file in tmp_path.iterdir())


def test_a_script_may_read_its_own_key(tmp_path):
    configs = BASE | {"out_dir": tmp_path, "max_steps": 1}
    Plain(configs | {"train": {"batch_size": 4, "iters": configs["max_steps"]}}).train()
    assert files.summary(tmp_path)["iter"] == 1


def test_a_run_that_was_trained_with_an_unread_key_goes_on(tmp_path, monkeypatch):
    with monkeypatch.context() as as_in_0_2_0:
        as_in_0_2_0.setattr(training, "check_config", lambda *_: None)
        toy.train(tmp_path, mixup=0.2, pause_at=4)
    with pytest.raises(UsageError, match="mixup"):
        toy.resume(tmp_path, mixup=0.3)
    assert toy.resume(tmp_path, mixup=0.2) == 0 and files.summary(tmp_path)["iter"] == 12


@pytest.mark.slow
def test_from_the_command_line(project):
    assert project.call(*sets(nap=0, events={}, seen=str(project.root / "seen")), "--pause_at=4")[0] == 0
    before = files.contents(project.folder)
    project.write_config(TOY + "trainer_configs |= {'epochs': 3, 'max_steps': 5}\nprint(trainer_configs['max_steps'])")
    status, _, error = project.call("--trainer_mode=train", *sets(width=8))
    assert status == 2 and "epochs: Did you mean train.epochs?" in error and "width: --set" in error, error
    assert "max_steps" not in error
    assert files.contents(project.folder) | {project.config.name: 0} == before | {project.config.name: 0}
    evaluate = ("--trainer_mode=eval", "--checkpoint=last")
    assert project.call(*evaluate)[0] == 0
    assert project.call(*evaluate, *sets(max_batches=1))[0] == 2
