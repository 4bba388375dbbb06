"""What each kind of change does, against plain PyTorch or against counting."""

import copy
import functools
import gc
import json
import weakref
from collections import Counter
from itertools import chain
from pathlib import Path

import pytest
import torch
from torch import nn

from framework import Callback, Tracker, Trainer
from framework.errors import Diverged
from framework.torch_compat import CAN_SHARD
from tests.support import files, staged, toy
from tests.support.groups import in_group

X, Y = (torch.randn(16, size, generator=torch.Generator().manual_seed(size)) for size in (4, 2))
pytestmark = pytest.mark.oldest


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


class Fit(Trainer):
    def __init__(self, configs):
        self.weight = configs.get("weight", 1.0)
        super().__init__(configs)

    def build_model(self):
        return network()

    def compute_loss(self, batch):
        return self.weight * (self.model(X) - Y).square().mean()


def fit(folder, stages, optim, trainer=Fit, **others):
    config = {"data": {"train": None}, "optim": optim, "train": {"stages": stages, "log_every": 1}, "eval": False}
    (made := trainer(config | {"out_dir": folder} | others)).train()
    return made


def plain_steps(model, optimizer, count, weight=1.0, scheduler=None):
    def closure():
        model.zero_grad()
        (loss := weight * (model(X) - Y).square().mean()).backward()
        return loss

    for _ in range(count):
        optimizer.step(closure)
        if scheduler:
            scheduler.step()


def test_the_optimizer_state_follows_each_parameter_into_other_groups(tmp_path):
    second = {"iters": 4, "weight": 3.0, "optim": {"lr": 0.02, "groups": [{"match": "*.bias", "weight_decay": 0}]}}
    trainer = fit(tmp_path, [{"iters": 5}, second], {"name": "AdamW", "lr": 0.05, "weight_decay": 0.1})
    model = network()
    plain_steps(model, first := torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0.1), 5)
    groups = [
        {"params": [model[0].weight, model[2].weight]},
        {"params": [model[0].bias, model[2].bias], "weight_decay": 0},
    ]
    (second := torch.optim.AdamW(groups, 0.02, weight_decay=0.1)).state.update(first.state)
    plain_steps(model, second, 4, weight=3.0)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {"amsgrad": True}),
        ("RMSprop", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.9}),
        ("Adagrad", {"lr": 0.1}),
        ("LBFGS", {"max_iter": 2, "max_eval": 2}),
    ],
)
def test_an_option_changes_and_the_state_stays(tmp_path, name, options):
    trainer = fit(tmp_path, [{"iters": 2}, {"iters": 3, "optim": options}], {"name": name, "lr": 0.01})
    optimizer = getattr(torch.optim, name)((model := network()).parameters(), lr=0.01)
    plain_steps(model, optimizer, 2)
    optimizer.param_groups[0].update(options)
    for parameter in model.parameters() if name in ("Adam", "RMSprop") else ():
        optimizer.state[parameter]["max_exp_avg_sq" if name == "Adam" else "momentum_buffer"] = 0 * parameter.data
    plain_steps(model, optimizer, 3)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())


def test_another_kind_of_optimizer_starts_afresh_and_a_frozen_part_thaws(tmp_path):
    stages = [{"iters": 3}, {"iters": 3, "optim": {"name": "Adam", "lr": 0.01}}]
    trainer = fit(tmp_path, stages, {"name": "AdamW", "lr": 0.05, "freeze": "0"})
    (model := network())[0].requires_grad_(False)
    plain_steps(model, torch.optim.AdamW(model.parameters(), 0.05), 3)
    plain_steps(model, torch.optim.Adam(model.requires_grad_().parameters(), 0.01), 3)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())


class OwnSchedule(Fit):
    def build_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / self.total_iterations)


class ByCounters(Fit):
    def build_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1 - self.num_iterations / self.total_iterations)


@pytest.mark.parametrize("trainer", [Fit, OwnSchedule, ByCounters])
def test_a_schedule_spans_its_stage(tmp_path, trainer):
    optim = {"name": "SGD", "lr": 0.1, "scheduler": "linear"}
    fit(tmp_path, [{"iters": 2}, {"iters": 4}], optim, trainer, pause_at=4)
    fit(tmp_path, [{"iters": 2}, {"iters": 4}], optim, trainer, trainer_mode="train_resume")
    assert list(files.curve(tmp_path, "train/lr").values()) == pytest.approx([0.1, 0.05, 0.1, 0.075, 0.05, 0.025])


def test_a_warm_up_counts_from_the_start_of_its_stage(tmp_path):
    fit(tmp_path, [{"iters": 2}, {"iters": 3, "optim.warmup": 2}], {"name": "SGD", "lr": 0.1})
    assert list(files.curve(tmp_path, "train/lr").values()) == pytest.approx([0.1, 0.1, 0.05, 0.1, 0.1])


def test_a_stage_sees_nothing_of_a_later_one(tmp_path):
    seen = []

    class Looking(Fit):
        def after_step(self):
            seen.append((self.stage, self.stage_start, self.total_iterations, self.configs["train"]))

    fit(tmp_path, [{"iters": 1}, {"iters": 2, "weight": 2}], {}, Looking)
    assert seen == [(0, 0, 1, {"log_every": 1, "iters": 1})] + [(1, 1, 3, {"log_every": 1, "iters": 2})] * 2


def test_a_subclass_may_have_its_own_stage(tmp_path):
    class Own(Fit):
        def before_training(self):
            self.stage = "mine"

    assert fit(tmp_path, [{"iters": 1}, {"iters": 1}], {}, Own).stage == "mine"


def test_patience_ends_a_stage_and_the_next_has_all_of_it(tmp_path):
    stages = [{"iters": 50, "optim": {"lr": 0}}, {"iters": 50}]
    fit(tmp_path, stages, {"name": "SGD"}, eval={"every": 1, "patience": 2})
    assert [end["iter"] for end in files.summary(tmp_path)["stages"]] == [3, 6]


def test_callbacks_and_trackers_through_the_stages(tmp_path):
    calls = []

    class Noting(Callback):
        def after_step(self, trainer):
            calls.append(trainer.num_iterations)

        def after_training(self, trainer):
            calls.append("end")

    class Following(Tracker):
        def start(self, run):
            calls.append("start")

        def log(self, iteration, values, images):
            logged.append(iteration)

        def finish(self, summary):
            calls.append(summary["status"])

    logged = []
    stages = [{"iters": 2}, {"iters": 2, "train": {"callbacks": [Noting]}}, {"iters": 1}]
    fit(tmp_path, stages, {}, track=[Following()])
    assert sorted(map(str, calls)) == ["3", "4", "5", "end", "finished", "start"] and logged == [1, 2, 3, 4, 5]


def models_alive_at_each_build(folder, shard):
    class Counting(Fit):
        def build_model(self):
            alive.append(len(models))
            return network()

        def build_optimizer(self):
            models.add(next(self.model.parameters()))
            return super().build_optimizer()

    models, alive = weakref.WeakSet(), []
    gc.disable()
    try:
        fit(folder, [{"iters": 2}] * 3, {}, Counting, ema={}, distributed={"shard": shard})
    finally:
        gc.enable()
    return alive


@pytest.mark.parametrize(("ranks", "shard"), [(1, False), (2, False), (2, True)])
def test_the_weights_are_freed_before_the_next_stage_builds_its_own(tmp_path, ranks, shard):
    for alive in in_group(ranks, models_alive_at_each_build, tmp_path, shard and CAN_SHARD):
        assert alive[-2:] == [0, 0] and max(alive) == 1  # a script's own is there while the others are checked


def test_objects_in_the_config_and_attributes_of_a_script_last(tmp_path):
    stages = [{"iters": 3, "optim": {"freeze": "0"}}, {"iters": 3, "optim": {"freeze": []}}]

    class Given(Trainer):
        def __init__(self, configs, weight):
            super().__init__(configs)
            self.weight, self.bonus = weight, 0

        def compute_loss(self, batch):
            self.count += 1
            return (self.weight + self.bonus) * (self.model(X) - Y).square().mean()

    config = {"data": {"train": None}, "optim": {"name": "SGD"}, "train": {"stages": stages}, "eval": False}
    trainer = Given(config | {"model": (model := network()), "out_dir": tmp_path / "given"}, weight=2.0)
    trainer.bonus, trainer.count = 1, 0
    trainer.train()
    expected = fit(tmp_path / "built", stages, {"name": "SGD"}, weight=3.0)
    assert trainer.model is model and trainer.count == 6
    files.assert_same_bits(model.state_dict(), expected.model.state_dict())


class Anchored(Fit):
    """Knows of stages."""

    def before_training(self):
        if self.num_iterations == self.stage_start:
            self.anchor, self.steps = copy.deepcopy(self.model), 0

    def after_step(self):
        self.steps += 1
        self.log("steps", self.steps)
        self.log("anchor", self.anchor[2].bias[0])


def test_what_before_training_sets_for_a_stage_takes_effect(tmp_path):
    for pause_at in (2, 3, None):
        fit(
            tmp_path,
            [{"iters": 2}, {"iters": 2}],
            {"lr": 0.1},
            Anchored,
            pause_at=pause_at,
            trainer_mode="train_resume",
        )
    assert list(files.curve(tmp_path, "train/steps").values()) == [1, 2, 1, 2]
    first, second = network()[2].bias[0].item(), files.load(tmp_path, 2)["model"]["2.bias"][0].item()
    assert list(files.curve(tmp_path, "train/anchor").values()) == [first, first, second, second]


class Halving(Callback):
    def __init__(self, value):
        self.value = value

    def after_step(self, trainer):
        trainer.log("of_callback", self.value)
        self.value /= 2


class Cooling(Fit):
    """Knows nothing of stages."""

    def __init__(self, configs):
        super().__init__(configs)
        self.built, self.count = torch.tensor(configs["built"]), 0

    def before_training(self):
        self.begun, self.teacher = self.configs["begun"], copy.deepcopy(self.model)

    def after_step(self):
        for name in ("built", "begun", "count"):
            self.log(name, float(getattr(self, name)))
        self.log("teacher", self.teacher[2].bias[0])
        self.built /= 2
        self.begun, self.count = self.begun / 2, self.count + 1


def test_an_attribute_goes_on_unless_the_stage_changes_its_first_value(tmp_path):
    def halving(value):
        return {"train.callbacks": [{"name": Halving, "value": value}]}

    stages = [{"iters": 2} | halving(8.0), {"iters": 1}, {"iters": 2, "built": 100.0, "begun": 100.0} | halving(100.0)]
    for pause_at in (3, 4, None):
        fit(
            tmp_path, stages, {"lr": 0.1}, Cooling, built=8.0, begun=8.0, pause_at=pause_at, trainer_mode="train_resume"
        )
    for name in ("built", "begun", "of_callback"):
        assert list(files.curve(tmp_path, f"train/{name}").values()) == [8, 4, 2, 100, 50]
    assert list(files.curve(tmp_path, "train/count").values()) == [0, 1, 2, 3, 4]
    assert len(set(files.curve(tmp_path, "train/teacher").values())) == 1


@pytest.mark.parametrize(("key", "best"), [("weight", 4), ("nothing", 1)])
def test_the_best_is_chosen_anew_if_a_stage_changes_what_the_metric_means(tmp_path, key, best):
    class Reading(Fit):
        def after_step(self):
            self.configs.get("nothing")

    fit(tmp_path, [{"iters": 3}, {"iters": 2, key: 50.0}], {"name": "SGD", "lr": 0}, Reading, eval={"every": 1})
    assert files.summary(tmp_path)["best"]["iter"] == best


SHARED = {"scale": 1.0}


def test_checking_the_later_stages_leaves_nothing_behind(tmp_path):
    @functools.cache
    def cached():
        return toy.Points(8, noise=0)

    class Leaking(Fit):
        def build_train_data(self):
            if self.stage:
                cached().noise = SHARED["scale"] = 5.0
                torch.set_default_dtype(torch.float64)
            return cached()

        def build_model(self):
            return network().float()

        def after_step(self):
            seen.append((self.train_data.noise, SHARED["scale"], torch.get_default_dtype()))

    seen = []
    try:
        fit(tmp_path, [{"iters": 1}, {"iters": 1}], {}, Leaking)
    finally:
        torch.set_default_dtype(torch.float32)
        SHARED["scale"] = 1.0
    assert seen == [(0, 1.0, torch.float32), (5.0, 5.0, torch.float64)]


# The data.


def mix(*sets, weights):
    return {"data": {"train": {"name": "concat", "datasets": list(sets), "weights": weights}}}


def alone(entry):
    return {"data.train": entry}


class Noting(toy.Toy):
    """A sample is known by the size of its set and its index there."""

    def collate(self, samples):
        return super().collate(samples) | {"of": [sample["of"] for sample in samples]}

    def compute_loss(self, batch):
        if self.model.training:
            self.drawn = list(zip(batch["of"], batch["index"].tolist(), strict=True))
        return super().compute_loss(batch)

    def after_step(self):
        with Path(self.configs["notes"]).open("a") as file:
            file.write(json.dumps([self.stage, self.drawn]) + "\n")


class Labelled(toy.Points):
    def __getitem__(self, index):
        return super().__getitem__(index) | {"of": len(self)}


A, B, C = ({"name": Labelled, "size": size} for size in (30, 50, 20))


def drawn(folder, stages, pauses=(), **changes):
    """The samples of each stage."""
    same = {"notes": str(folder / "drawn"), "data__train": A, "train__batch_size": 7, "eval": {"enabled": False}}
    for pause_at in (*pauses, None):
        assert staged.resume(folder, stages, trainer=Noting, pause_at=pause_at, **same | changes) == 0
    found = [[] for _ in stages]
    for stage, samples in map(json.loads, (folder / "drawn").read_text().splitlines()):
        found[stage] += map(tuple, samples)
    return found


def assert_read_pass_by_pass(samples):
    for size in {size for size, _ in samples}:
        indices = [index for of, index in samples if of == size]
        for start in range(0, len(indices), size):
            assert len(set(one := indices[start : start + size])) == len(one), (size, start)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        [{}, {"train": {"batch_size": 11}}, {}],
        [{}, alone(B), alone(A), alone(B)],
        [mix(A, B, weights=[1, 1]), {"data": {"train": {"weights": [3, 1]}}}, mix(C, B, A, weights=[1, 1, 1])],
        [{}, mix(B, A, weights=[1, 2]), alone(B), mix(B, A, weights=[1, 2]), alone(A)],
    ],
)
def test_no_sample_comes_twice_before_its_whole_set_has(tmp_path, changes):
    stages = [{"iters": 3} | change for change in changes]
    samples = drawn(tmp_path / "unbroken", stages)
    assert_read_pass_by_pass(list(chain(*samples)))
    assert drawn(tmp_path / "paused", stages, pauses=range(1, 3 * len(stages))) == samples


def test_each_stage_has_its_own_weights(tmp_path):
    first, second = drawn(tmp_path, [{"iters": 8} | mix(A, B, weights=w) for w in ([1, 3], [7, 1])])
    assert Counter(size for size, _ in first) == {30: 14, 50: 42}
    assert Counter(size for size, _ in second) == {30: 49, 50: 7}


def test_epochs_are_those_of_the_stage_s_own_set(tmp_path):
    first, second = drawn(tmp_path, [{"iters": 2}, {"epochs": 2} | alone(B)], train__batch_size=10, checkpoint={})
    assert len(first) == 20 and Counter(second) == {(50, index): 2 for index in range(50)}
    assert list(files.checkpoints(tmp_path)) == [2, 7, 12]


def test_a_sample_that_is_not_finite_is_named_in_a_later_stage_too(tmp_path):
    stages = [{"iters": 3}, {"epochs": 1} | alone(B | {"poison": 17})]
    with pytest.raises(Diverged, match=r"by dataset indices: 17\."):
        staged.train(tmp_path, stages, train__micro_batch_size=1, model__norm=False)


class Uneven(Labelled):
    @property
    def lengths(self):
        return [1 + index % 4 for index in range(len(self))]


def test_budgets_of_tokens(tmp_path):
    uneven = [{"name": Uneven, "size": size} for size in (30, 50)]
    stages = [{"iters": 2}, {"epochs": 1, "train.batch_tokens": 24}, {"epochs": 1} | alone(uneven[1])]
    budget = {"data__train": uneven[0], "train__batch_tokens": 16, "model__norm": False}
    _, second, third = samples = drawn(tmp_path / "unbroken", stages, **budget)
    assert sorted(second) == [(30, n) for n in range(30)] and sorted(third) == [(50, n) for n in range(50)]
    assert drawn(tmp_path / "paused", stages, pauses=[3, 8], **budget) == samples


def test_a_set_that_the_trainer_builds_is_known_by_its_samples(tmp_path):
    class Building(Noting):
        def build_train_data(self):
            return Labelled(30, noise=self.configs["noise"])

    stages = [{"iters": 2}, {"iters": 2, "nap": 0}, {"epochs": 1, "noise": 2.0}]
    staged.train(tmp_path, stages, Building, notes=str(tmp_path / "drawn"), noise=0.0, train__batch_size=6, eval=False)
    steps = [[index for _, index in samples] for _, samples in map(json.loads, (tmp_path / "drawn").open())]
    assert len(set(chain(*steps[:4]))) == 24 and sorted(chain(*steps[4:])) == list(range(30))
