"""When a callback is called, what it may count on, and what it cannot disturb."""

import random
import time

import pytest
import torch
from torch.optim.swa_utils import AveragedModel

from samerun import Callback, UsageError
from tests.support import files, toy
from tests.support.callbacks import Annealed, Gambler, Swapping
from tests.support.scenarios import move_between, stop_often

BITWISE = {"train__bitwise": True, "train__micro_batch_size": 6}


def test_the_order_of_the_calls(tmp_path):
    calls = []

    def noting(who, points):
        return {point: lambda *_, point=point: calls.append(f"{who} {point}") for point in points}

    points = ["before_training", "before_update", "after_step", "after_evaluation", "after_training"]
    trainer = type("Noting", (toy.Toy,), noting("trainer", points))
    callbacks = [type(name, (Callback,), noting(name, [*points, "before_evaluation"])) for name in ("b", "a")]
    toy.train(tmp_path, trainer, train__iters=1, train__callbacks=callbacks)
    expected = [f"{who} {point}" for point in points for who in ("trainer", "b", "a")]
    trial = ["b before_evaluation", "a before_evaluation"]  # also for the check at the start
    assert calls == [*expected[:3], *trial, *expected[3:9], *trial, *expected[9:]]


class Drawing(toy.Toy):
    def before_update(self):
        self.heat += torch.rand(1).item()

    def after_step(self):
        self.heat += random.random()


def test_a_callback_that_draws_changes_no_result(tmp_path):
    toy.train(tmp_path / "without", Drawing)
    toy.train(tmp_path / "with", Drawing, train__callbacks=[Gambler])
    files.assert_same_run(tmp_path / "with", tmp_path / "without")
    (state,) = files.load(tmp_path / "with")["callbacks"]["Gambler"]
    assert len(set(state["draws"])) == len(state["draws"]) == 1 + 2 * 12 + 2 * 4


def test_a_callbacks_draws_do_not_depend_on_the_others(tmp_path):
    toy.train(tmp_path / "alone", train__callbacks=[Annealed])
    toy.train(tmp_path / "second", train__callbacks=[Gambler, Annealed])
    files.assert_same_run(tmp_path / "second", tmp_path / "alone")


def test_its_state_comes_back(tmp_path):
    stop_often(tmp_path, train__callbacks=[Annealed, Gambler, Swapping])
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    assert files.load(tmp_path / "broken")["callbacks"] == files.load(tmp_path / "unbroken")["callbacks"]


def test_it_keeps_the_promise_on_other_process_counts(tmp_path):
    changes = {"train__callbacks": [Annealed, Gambler, Swapping], **BITWISE}
    toy.train(tmp_path / "one", **changes)
    move_between([2, 1, 3], tmp_path / "moved", **changes)
    files.assert_same_run(tmp_path / "moved", tmp_path / "one")
    assert files.load(tmp_path / "moved")["callbacks"] == files.load(tmp_path / "one")["callbacks"]


def test_a_resume_may_add_or_drop_one(tmp_path):
    toy.train(tmp_path / "unbroken", train__callbacks=[Annealed])
    for pause, callbacks in ((3, [Annealed]), (6, [Gambler, Annealed]), (None, [Annealed])):
        toy.resume(tmp_path / "changed", train__callbacks=callbacks, pause_at=pause)
    files.assert_same_run(tmp_path / "changed", tmp_path / "unbroken")
    assert "no longer has the callback Gambler" in files.log(tmp_path / "changed")


class Forgetful(Annealed):
    state_dict, load_state_dict = Callback.state_dict, Callback.load_state_dict
    state_key = "Annealed"  # which gives it the same seed


def test_its_attributes_are_saved_without_a_state_dict(tmp_path):
    toy.train(tmp_path / "unbroken", train__callbacks=[Annealed])
    toy.train(tmp_path / "broken", train__callbacks=[Forgetful], events={8: "crash"})
    toy.resume(tmp_path / "broken", train__callbacks=[Forgetful])
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


def test_swapped_weights_are_evaluated_and_never_trained_on(tmp_path):
    toy.train(tmp_path / "plain")
    for pause in (4, None):
        toy.resume(tmp_path / "swapping", train__callbacks=[Swapping], pause_at=pause)
    files.assert_same_state(tmp_path / "swapping", tmp_path / "plain")
    assert files.curve(tmp_path / "swapping", "val/loss")[12] > files.curve(tmp_path / "plain", "val/loss")[12]

    trainer = toy.Toy(toy.config(tmp_path / "swapping", train__callbacks=[Swapping], trainer_mode="eval"))
    trainer.load_ckpt(files.checkpoints(tmp_path / "swapping")[12])
    assert trainer.evaluate()["val/loss"] == files.curve(tmp_path / "swapping", "val/loss")[12]
    assert trainer.model.head.weight.any()


class Unloadable(Callback):
    def state_dict(self):
        return {}


class Unsavable(Annealed):
    def state_dict(self):
        return {"file": open}


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (["time_limt"], "Did you mean 'time_limit'"),
        ([dict], "Make it a subclass of samerun.Callback"),
        ([3], "Make it a subclass of samerun.Callback"),
        ([Annealed, {"name": Annealed, "scale": 1}], "another state_key"),
        ([Unloadable], "no load_state_dict"),
        ([Unsavable], "callback Unsavable"),
        ([{"name": "time_limit", "limit": 60}], "should be a time"),
        ([{"name": "swa", "start": "1h"}], r"swa\.start"),
        ([{"name": "swa", "start": 1, "every": "1min"}], "cannot be a time"),
        ([{"name": "gradual_unfreezing", "stages": [{"match": "bdy", "at": 2}]}], "Did you mean 'body'"),
        ([{"name": "gradient_norms", "modules": "hed"}], "Did you mean 'head'"),
    ],
)
def test_a_mistake_is_refused_before_the_first_step(tmp_path, callbacks, message):
    with pytest.raises(UsageError, match=message):
        toy.train(tmp_path, train__callbacks=callbacks)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_method_that_is_never_called_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"Nothing calls Ported.on_train_batch_end.* into after_step"):
        toy.train(tmp_path, train__callbacks=[type("Ported", (Callback,), {"on_train_batch_end": print})])


class Masking(Callback):
    def before_training(self, trainer):
        self.mask = torch.rand_like(trainer.model.head.weight) > 0.5

    def before_update(self, trainer):
        trainer.model.head.weight.grad *= self.mask


class MaskingTrainer(toy.Toy):
    def before_training(self):
        Masking.before_training(self, self)

    def before_update(self):
        Masking.before_update(self, self)


class Averaging(Callback):
    def setup(self, trainer):
        self.average = AveragedModel(trainer.model)

    def after_step(self, trainer):
        self.average.update_parameters(trainer.model)

    def evaluation_weights(self):
        return dict(self.average.module.named_parameters())


class SavedAveraging(Averaging):
    def state_dict(self):
        return self.average.state_dict()

    def load_state_dict(self, state):
        self.average.load_state_dict(state)


class Anchored(Callback):
    def before_training(self, trainer):
        self.anchor, self.began = trainer.model.head.weight.detach().clone(), time.time()


@pytest.mark.parametrize(
    ("trainer", "changes"),
    [
        (toy.Toy, {"train__callbacks": [Masking]}),
        (MaskingTrainer, {}),
        (toy.Toy, {"train__callbacks": [SavedAveraging]}),
        (toy.Toy, {"train__callbacks": [Swapping], "optim__freeze": "head"}),
        (toy.Toy, {"train__callbacks": [{"name": "swa", "start": 2, "every": 2, "batch_norm_steps": 1}]}),
    ],
)
def test_what_a_launch_sets_up_is_the_same_after_a_pause(tmp_path, trainer, changes):
    toy.train(tmp_path / "unbroken", trainer, **changes)
    for pause in (5, None):
        toy.resume(tmp_path / "broken", trainer, pause_at=pause, **changes)
    files.assert_same_bits(*(files.load(tmp_path / run)["model"] for run in ("broken", "unbroken")))
    assert files.summary(tmp_path / "broken")["last"]["val/loss"] == files.curve(tmp_path / "unbroken", "val/loss")[12]
    assert "Resume check passed" in files.log(tmp_path / "broken") and "WARNING" not in files.log(tmp_path / "broken")


def test_state_that_the_next_loss_does_not_show_is_restored_too(tmp_path):
    unbroken, *broken = runs = [(Averaging(), Anchored()) for _ in range(3)]
    for callbacks, (name, pause) in zip(runs, [("unbroken", None), ("broken", 5), ("broken", None)], strict=True):
        toy.resume(tmp_path / name, pause_at=pause, train__callbacks=callbacks)
    files.assert_same_bits(broken[1][0].average.state_dict(), unbroken[0].average.state_dict())
    files.assert_same_bits(broken[1][1].anchor, unbroken[1].anchor)
    assert broken[1][1].began > broken[0][1].began  # a launch's own
