"""A change that cannot work is refused before the first step, and one that could have no effect is too."""

import re

import pytest
import torch
from torch import nn

from framework import Trainer, UsageError
from tests.support import files, staged, toy
from tests.support.project import sets

CONFIG = """
from framework import register_task
from tests.support import staged, toy

register_task("toy")(toy.Toy)
trainer_configs = staged.config(stages=[{"iters": 4, "optim.lr": 0.1}, {"iters": 4, "optim.lr": 0.01}])
"""


@pytest.mark.parametrize(
    ("stage", "words"),
    [
        ({"optim": {"lr": 1}}, "needs one length"),
        ({"iters": 2, "epochs": 1}, "needs one length"),
        ({"iters": 2, "train": {"iters": 3}}, "needs one length"),
        ({"iters": 0}, "train.iters should be greater than 0"),
        ("decay", "should be a dict"),
        ({"iters": 2, "seed": 1}, "seed holds for the whole run"),
        ({"iters": 2, "distributed.shard": True}, "distributed holds for the whole run"),
        ({"iters": 2, "train": {"batchsize": 3}}, "Unknown config key train.batchsize"),
        ({"iters": 2, "lr": 0.1}, "optim.lr"),
        ({"iters": 2, "batch_size": 3}, "train.batch_size"),
        ({"iters": 2, "nothing_reads_this": 3}, "nothing_reads_this"),
        ({"iters": 2, "optim": {"name": "LBGFS"}}, "LBFGS"),
        ({"iters": 2, "optim": {"lrr": 1}}, "lrr"),
        ({"iters": 2, "optim": {"freeze": "bodyy"}}, "no parameter matches"),
        ({"iters": 2, "optim": {"scheduler": "cosin"}}, "cosine"),
        ({"iters": 2, "model": {"width": 8}}, "other weights"),
        (
            {"iters": 2, "data": {"train": {"name": "npy", "inputs": "absent.npy", "targets": "absent.npy"}}},
            "absent.npy",
        ),
        ({"iters": 2, "train": {"callbacks": ["swaa"]}}, "swa"),
        ({"iters": 2, "data.train": [{"x": torch.ones(5), "y": 0, "index": 0}]}, "cannot be multiplied"),
    ],
)
def test_before_the_first_step(tmp_path, stage, words):
    with pytest.raises(UsageError, match=f"(?s)In train.stages.2: .*{re.escape(words)}"):
        staged.train(tmp_path, [{"iters": 2}, {"iters": 2}, stage])
    assert not (tmp_path / "metrics.jsonl").exists()


class Scaled(nn.Linear):
    def __init__(self, scale):
        super().__init__(1, 1)
        self.register_buffer("scale", torch.tensor(scale))


class Plain(Trainer):
    def compute_loss(self, batch):
        return self.model(torch.ones(1)).sum()


def plain(folder, *stages, trainer=Plain):
    config = {"model": {"name": Scaled, "scale": 1.0}, "data": {"train": None}, "out_dir": folder}
    return trainer(config | {"train": {"stages": list(stages)}})


def test_a_key_that_acts_through_what_the_checkpoint_overwrites(tmp_path):
    with pytest.raises(UsageError, match="the buffer scale"):
        plain(tmp_path, {"iters": 1}, {"iters": 1, "model": {"scale": 2.0}}).train()


def test_a_metric_that_a_later_stage_lacks(tmp_path):
    with pytest.raises(UsageError, match=r"In train\.stages\.1: eval\.monitor"):
        plain(tmp_path, {"iters": 1}, {"iters": 1, "eval": {"monitor": "val/los"}}).train()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda trainer: trainer.model.head.requires_grad_(False), "which parameters train"),
        (lambda trainer: setattr(trainer.model.body[3], "p", 0.5), "the model's layers"),
        (lambda trainer: trainer.train_data.x.mul_(2), "the training set"),
        (lambda trainer: trainer.optimizer.param_groups[0].update(lr=1), "the optimizer"),
    ],
)
def test_what_a_script_changes_and_the_next_stage_would_lose(tmp_path, change, words):
    change(trainer := toy.Toy(staged.config(tmp_path)))
    with pytest.raises(UsageError, match=f"The script has changed {words}"):
        trainer.train()


def test_a_first_stage_that_a_script_s_constructor_would_not_see(tmp_path):
    class Reading(Plain):
        def __init__(self, configs):
            self.weight = configs.get("weight")
            super().__init__(configs)

    with pytest.raises(UsageError, match=r"Move that from train\.stages\.0"):
        plain(tmp_path, {"iters": 1, "weight": 2}, trainer=Reading)


def test_state_that_earlier_steps_make_is_no_reason_to_refuse(tmp_path):
    class Anchored(Plain):
        def after_step(self):
            if self.stage == 0:
                self.anchor = self.model.weight.detach().clone()

        def compute_loss(self, batch):
            return super().compute_loss(batch) + ((self.model.weight - self.anchor).square().sum() if self.stage else 0)

    plain(tmp_path, {"iters": 2}, {"iters": 2}, trainer=Anchored).train()
    assert files.summary(tmp_path)["iter"] == 4


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"optim__lr": 0.5}, "Set train.stages.0.optim.lr"),
        ({"train__iters": 3}, "set train.stages.1.iters"),
        ({"train__stages__3__iters": 3}, "which has no '3'"),
    ],
)
def test_a_set_value_that_would_have_no_effect(project, changes, words):
    project.write_config(CONFIG)
    status, _, err = project.call(*sets(**changes))
    assert status == 2 and words in err


def test_a_key_of_a_stage_is_set_however_the_stage_spells_it(project):
    project.write_config(CONFIG)
    changes = sets(train__stages__1__optim__lr=0.5, train__stages__1__epochs=1, optim__scheduler=None, optim__warmup=0)
    assert project.call(*changes)[0] == 0
    assert list(files.curve(project.folder, "train/lr").values()) == [0.1] * 4 + [0.5] * 3


@pytest.mark.parametrize("pause_at", [4, 6])
def test_only_stages_with_steps_left_can_be_changed(tmp_path, pause_at):
    stages = [{"iters": 4, "optim.lr": 0.1}, {"iters": 4, "optim.lr": 0.01}]
    staged.train(tmp_path, stages, pause_at=pause_at)
    before = files.contents(tmp_path)
    with pytest.raises(UsageError, match=r"Stage 0 has ended, so its change of optim\.lr"):
        staged.resume(tmp_path, [stages[0] | {"optim.lr": 0.2}, stages[1]])
    if pause_at == 6:
        with pytest.raises(UsageError, match=r"its change of train\.iters"):
            staged.resume(tmp_path, [stages[0] | {"iters": 5}, stages[1]])
        with pytest.raises(UsageError, match="now ends with stage 0"):
            staged.resume(tmp_path, stages[:1])
        with pytest.raises(UsageError, match=r"has no train\.stages"):
            toy.resume(tmp_path)
    assert files.contents(tmp_path) == before
    staged.resume(tmp_path, stages, optim__weight_decay=0.3, pause_at=7)  # which the second stage takes over
    staged.resume(tmp_path, stages, optim__weight_decay=0.3)
    assert files.load(tmp_path)["optimizer"]["param_groups"][0]["weight_decay"] == 0.3
