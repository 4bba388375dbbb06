"""What the methods of a step do, and what they refuse."""

import copy
import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from framework import Trainer, UsageError
from framework.errors import RunFailure
from framework.shards import is_sharded
from tests.support import files, steps, toy
from tests.support.groups import in_group


class Stepping(Trainer):
    """Its step is the function `configs["step"]`."""

    def compute_loss(self, batch):
        return cross_entropy(self.model(batch[0]), batch[1])

    def take_step(self, step):
        self.configs["step"](self, step)


def train(folder, step, trainer=Stepping, **changes):
    configs = steps.config(folder, "plain", step=step, **{"train__iters": 4} | changes)
    (trainer := trainer(configs)).train()
    return {name: value for name, value in vars(trainer).items() if name.startswith("seen")}


def refusal(processes, *arguments, **changes):
    with pytest.raises(AssertionError) as raised:
        in_group(processes, train, *arguments, **changes)
    return str(raised.value)


def update(self, step):
    step.update()


def backward_and_apply(self, step):
    step.backward()
    step.apply()


class Default(Trainer):
    compute_loss = Stepping.compute_loss


class Overflowing:
    def compute_loss(self, batch):
        return 20 * super().compute_loss(batch)


@pytest.mark.parametrize(("processes", "precision"), [(1, "fp16"), (2, "fp32"), (2, "fp16")])
def test_the_default_step_is_update_and_that_is_backward_and_apply(tmp_path, processes, precision):
    in_group(processes, in_three_ways, tmp_path, train__precision=precision, train__bitwise=False, train__iters=8)
    for name in ("update", "apart"):
        files.assert_same_run(tmp_path / name, tmp_path / "default")
    if precision == "fp16":
        assert 1 < files.load(tmp_path / "apart")["scaler"]["scale"] < 65536, "some steps have overflowed"
        assert files.load(tmp_path / "apart")["optimizer"]["state"][0]["step"] > 0, "and some have not"


def in_three_ways(folder, **changes):
    for name, trainer, step in (
        ("default", Default, None),
        ("update", Stepping, update),
        ("apart", Stepping, backward_and_apply),
    ):
        train(folder / name, step, type("Large", (Overflowing, trainer), {}), params_hash={"ignore": "step"}, **changes)


def test_gradients_that_overflow_and_are_never_applied_still_lower_the_scale(tmp_path):
    def step(self, step):
        step.backward(loss=lambda batch: 100 * self.compute_loss(batch))
        self.seen = [*getattr(self, "seen", []), float(step.grad_norm())]

    norms = train(
        tmp_path, None, type("Own", (Default,), {"take_step": step}), train__precision="fp16", train__iters=12
    )["seen"]
    assert norms[0] == 0 and 10 < norms[-1] < 1000


def three_updates(self, step):
    for number in range(3):
        step.update(
            loss=lambda batch, number=number: (
                {"fit": self.compute_loss(batch) * 0 + number + 1} | ({"once": 6} if number else {})
            )
        )


def test_several_updates_log_their_mean_loss_and_the_scheduler_steps_once(tmp_path):
    in_group(2, train, tmp_path, three_updates)
    row = files.rows(tmp_path)[0]
    assert (row["train/loss"], row["train/fit"], row["train/once"]) == pytest.approx((2 + 4, 2, 6))
    saved = files.load(tmp_path)
    assert (saved["optimizer"]["state"][0]["step"], saved["scheduler"]["last_epoch"]) == (12, 2)


def every_other(self, step):
    step.map(lambda batch: self.log("ones", batch[1] == 1))
    if self.num_iterations % 2:
        step.update()


def test_a_step_may_update_nothing(tmp_path):
    for pause in (2, None):
        in_group(2, train, tmp_path, every_other, pause_at=pause, trainer_mode="train_resume")
    assert list(files.curve(tmp_path, "train/loss")) == [2, 4] and len(files.curve(tmp_path, "train/ones")) == 4
    train(tmp_path / "idle", lambda self, step: None)
    assert files.summary(tmp_path / "idle")["status"] == "finished" and files.deviations(tmp_path) == []


def noisy_in_loops(self, step):
    shift = torch.randn(())
    noisy = [(x + torch.randn_like(x), y) for (x, y), _ in zip(step.batches, step.batches, strict=False)]
    masks = step.map(lambda batch: torch.rand(len(batch[0])), noisy)
    self.seen = float(torch.cat(step.gather(masks)).sum() + torch.randn(()))
    step.update([(x + shift + torch.rand_like(x), y) for (x, y), _ in zip(step.batches, noisy, strict=True)])
    step.update(noisy)


def test_draws_in_take_step_and_in_its_loops_do_not_depend_on_the_process_count(tmp_path):
    [alone], together = (in_group(n, train, tmp_path / str(n), noisy_in_loops, train__batch_size=6) for n in (1, 3))
    assert together == [alone] * 3, "with two micro-batches, so that a rank has none"
    files.assert_same_run(tmp_path / "3", tmp_path / "1")


def noisy_after_a_map(self, step):
    self.kept = doubled = step.map(lambda batch: (2 * batch[0], batch[1]))
    self.log("first", torch.cat([x[:, 0] for x, _ in doubled]).mean())
    self.log("same", 0.1)
    step.update([(x + torch.randn_like(x), y) for x, y in doubled])
    doubled.append(None)
    assert len(list(doubled)) == len(step.batches) + 1
    assert step.gather(step.numbers) == list(range(5))


def test_a_loop_over_what_map_returns_is_seeded_and_a_ranks_own_mean_is_logged_as_that_of_all(tmp_path):
    train(tmp_path / "1", noisy_after_a_map)
    for pause in (2, None):
        in_group(3, train, tmp_path / "3", noisy_after_a_map, pause_at=pause, trainer_mode="train_resume")
    one, three = (files.load(tmp_path / name) for name in "13")
    files.assert_same_bits(three["model"], one["model"])
    assert files.curve(tmp_path / "3", "train/first") == pytest.approx(files.curve(tmp_path / "1", "train/first"))
    assert set(files.curve(tmp_path / "3", "train/same").values()) == {0.1} and files.deviations(tmp_path / "3") == []


def zipped_loosely(self, step):
    scales = step.map(lambda batch: 2.0)
    pairs = zip(step.batches, scales)  # noqa: B905
    inputs = [x * scale for (x, _), scale in pairs]
    for x in step.map(lambda batch: batch[0].clone().requires_grad_()):
        torch.optim.SGD([x], lr=0.1).step()
    step.update(zip(inputs, step.batches), lambda pair: self.compute_loss((pair[0], pair[1][1])))  # noqa: B905


def test_a_zip_that_leaves_a_loop_unfinished_and_an_optimizer_of_inputs_are_allowed(tmp_path):
    train(tmp_path / "zipped", zipped_loosely)
    train(tmp_path / "plain", lambda self, step: step.update([(2.0 * x, y) for x, y in step.batches]))
    files.assert_same_bits(files.load(tmp_path / "zipped")["model"], files.load(tmp_path / "plain")["model"])


def prepares(self, step):
    self.optimizer.param_groups[0]["weight_decay"] += 0.1
    self.model.first.weight.mul_(2)
    try:
        step.backward()
    finally:
        self.model.first.weight.div_(2)
    step.apply()


@pytest.mark.parametrize("shard", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_rehearsal_has_the_loss_of_the_real_step_and_leaves_the_optimizer_alone(tmp_path, shard):
    sgd = {"optim": {"name": "SGD", "lr": 0.1}, "distributed__shard": shard, "trainer_mode": "train_resume"}
    for pause in (2, None):
        in_group(2, train, tmp_path, prepares, pause_at=pause, **sgd)
    assert files.load(tmp_path)["optimizer"]["param_groups"][0]["weight_decay"] == pytest.approx(0.4)
    assert files.deviations(tmp_path) == []


def test_no_check_rehearses_a_step_whose_attributes_it_could_not_put_back(tmp_path):
    class Counting(Default):
        def before_training(self):
            self.counts = np.zeros(2**22)

        def take_step(self, step):
            self.counts[0] += 1
            self.seen = self.counts[0]
            step.update()

    assert train(tmp_path, None, Counting, checkpoint__enabled=False)["seen"] == 4


def test_an_overflow_in_a_backward_pass_skips_the_update_that_follows(tmp_path):
    def step(self, step):
        step.backward(loss=lambda batch: self.compute_loss(batch) * (1e9 if self.num_iterations == 1 else 0.01))
        step.update(loss=lambda batch: 0.01 * self.compute_loss(batch))

    train(tmp_path, step, train__precision="fp16")
    saved = files.load(tmp_path)
    assert (saved["optimizer"]["state"][0]["step"], saved["scaler"]["scale"]) == (3, 32768)


def logs_when_due(self, step):
    if self.is_due(3):
        self.log("first", torch.cat([x[:, 0] for x, _ in step.batches]).mean())
    if 4 in step.numbers:
        self.log("last", 7)
    step.update()


def test_values_that_are_due_and_those_of_one_rank_are_pooled_too(tmp_path):
    for processes in (1, 2):
        in_group(processes, train, tmp_path / str(processes), logs_when_due, train__log_every=100)
    one, two = (files.curve(tmp_path / name, "train/first") for name in "12")
    assert list(one) == [1, 4] and two == pytest.approx(one) and files.curve(tmp_path / "2", "train/last")[4] == 7


def scaled_by_own_mean(self, step):
    mean = torch.stack(step.map(self.compute_loss)).mean()
    step.update(loss=lambda batch: self.compute_loss(batch) / mean)


def draws_in_a_later_loop(self, step):
    batches = list(step.batches)
    step.update([(x + torch.randn_like(x), y) for x, y in batches])


def keeps_own_baseline(self, step):
    step.update(loss=lambda batch: self.compute_loss(batch) * getattr(self, "baseline", 1))
    self.baseline = float(sum(step.map(self.compute_loss)))


@pytest.mark.parametrize("step", [scaled_by_own_mean, draws_in_a_later_loop])
def test_a_step_that_would_differ_on_more_processes_is_stopped_on_one(tmp_path, step):
    with pytest.raises(RunFailure, match=r"deviation \(rank_state\)"):
        train(tmp_path, step)


@pytest.mark.parametrize(
    ("step", "message"),
    [(scaled_by_own_mean, "which others its rank has"), (keeps_own_baseline, "its own self.baseline")],
)
def test_a_loss_that_depends_on_what_one_rank_has_seen_stops_the_run(tmp_path, step, message):
    assert "deviation (rank_state)" in refusal(2, tmp_path, step, train__bitwise=False, train__batch_size=6)
    assert message in files.summary(tmp_path)["deviations"][0]["message"]


def asks_a_server(self, step):
    FORGOTTEN["answers"] = answer = FORGOTTEN.get("answers", 0) + 1
    self.own_samples = getattr(self, "own_samples", 0) + len(step.batches)
    step.update(loss=lambda batch: self.compute_loss(batch) * answer)


def test_a_step_that_never_repeats_itself_is_not_taken_for_one_of_those(tmp_path):
    in_group(2, train, tmp_path, asks_a_server)
    assert files.summary(tmp_path)["status"] == "finished"


def test_a_step_that_never_applies_is_refused_after_a_pause_too(tmp_path):
    forgetful = type("Own", (Default,), {"take_step": lambda self, step: step.backward()})
    train(tmp_path, None, forgetful, pause_at=1)
    with pytest.raises(UsageError, match="never uses them"):
        train(tmp_path, None, forgetful, trainer_mode="train_resume")


def drops_weights(self, step):
    step.update()
    weight = self.model.first.weight
    weight.mul_(torch.bernoulli(weight.sigmoid()) + 1)
    weight.add_(torch.native_dropout(weight, 0.5, True)[0])


@pytest.mark.slow
def test_draws_from_the_values_of_a_sharded_weight_are_those_of_the_whole(tmp_path):
    train(tmp_path / "whole", drops_weights, train__iters=1)
    in_group(2, train, tmp_path / "sharded", drops_weights, train__iters=1, distributed__shard=True)
    torch.testing.assert_close(files.load(tmp_path / "sharded")["model"], files.load(tmp_path / "whole")["model"])


def assigns_data(self, step):
    step.update()
    for weight in self.model.parameters():
        weight.data -= 0.1
        with pytest.raises(UsageError, match=r"x\.data\.copy_") if is_sharded(weight) else nullcontext():
            weight.data = weight.data.clone()
    with pytest.raises(UsageError, match="Make the copy in build_auxiliary_models"):
        copy.deepcopy(self.model)


@pytest.mark.slow
def test_what_has_no_effect_on_a_sharded_model_is_refused(tmp_path):
    in_group(2, train, tmp_path, assigns_data, distributed__shard=True, train__iters=1)
    assert files.load(tmp_path)["model"]["first.weight"].mean() < -0.05


def test_map_draws_what_the_next_forward_pass_does(tmp_path):
    def step(self, step):
        self.seen = []
        for _ in range(2):
            outputs = step.map(lambda batch: self.model(batch[0]))

            def loss(pair):
                again = self.model(pair[0][0])
                self.seen.append(torch.equal(again, pair[1]))
                return again.square().mean()

            step.update(zip(step.batches, outputs, strict=True), loss)

    assert train(tmp_path, step, train__bitwise=False)["seen"] == [True] * 10


def keeps_gradients(self, step):
    step.backward()
    first = [parameter.grad for parameter in self.model.parameters()]

    def pollute(batch):
        with torch.enable_grad():
            self.compute_loss(batch).backward()

    step.backward(loss=lambda batch: self.model(batch[0]).square().mean())
    step.map(pollute)
    for parameter, gradient in zip(self.model.parameters(), first, strict=True):
        parameter.grad += 3 * gradient
    step.apply()


def test_gradients_outlast_a_later_backward_pass_and_a_map(tmp_path):
    for processes in (1, 2):
        in_group(
            processes,
            train,
            tmp_path / str(processes),
            keeps_gradients,
            model__noisy=False,
            train__bitwise=False,
            optim={"name": "SGD", "lr": 0.1},
        )
    torch.testing.assert_close(files.load(tmp_path / "2")["model"], files.load(tmp_path / "1")["model"])


def both_at_once(self, step):
    for phase in ("first", "rest"):
        step.backward(phase=phase)
    for phase in ("first", "rest"):
        assert step.apply(phase=phase)


class InTwoParts(Stepping):
    def build_optimizer(self):
        first = {*self.model.first.parameters(), self.model.gain}
        parts = {"first": [p for p in self.model.parameters() if p in first]}
        parts["rest"] = [p for p in self.model.parameters() if p not in first]
        return {name: torch.optim.SGD(parameters, 0.1) for name, parameters in parts.items()}


@pytest.mark.parametrize("shard", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_two_optimizers_can_both_step_from_the_same_weights(tmp_path, shard):
    same = {"model__noisy": False, "optim": {"name": "SGD", "lr": 0.1}, "train__bitwise": False}
    in_group(2, train, tmp_path / "two", both_at_once, InTwoParts, distributed__shard=shard, **same)
    train(tmp_path / "one", update, **same)
    torch.testing.assert_close(files.load(tmp_path / "two")["model"], files.load(tmp_path / "one")["model"])


def test_count_weighs_a_loss_of_its_own(tmp_path):
    def step(self, step):
        chosen = step.map(lambda batch: batch[0][batch[1] == 0, 0])
        self.seen = float(torch.cat(step.gather(chosen)).mean())
        step.update(chosen, lambda values: values.mean() + 0 * self.model.gain, count=len)

    assert train(tmp_path, step)["seen"] == pytest.approx(files.curve(tmp_path, "train/loss")[4])


def test_gradients_may_be_made_by_hand_and_a_harmless_optimizer_step_too(tmp_path):
    def step(self, step):
        self.model.gain.grad = torch.ones(())
        assert step.apply()
        step.backward(loss=lambda batch: self.model.gain * 1)
        self.optimizer.step()

    train(tmp_path, step, optim={"name": "SGD", "lr": 0.1})
    assert files.load(tmp_path)["model"]["gain"] == pytest.approx(0.9 - 8 * 0.1)


def test_lbfgs_searches_along_the_loss_and_the_batches_that_it_was_given(tmp_path):
    def step(self, step):
        step.update(step.map(lambda batch: 2.0), lambda target: (self.model.gain - target).square())

    train(tmp_path, step, optim={"name": "LBFGS"}, train__bitwise=False, train__iters=1)
    assert files.load(tmp_path)["model"]["gain"] == pytest.approx(2)


def test_a_skipped_update_takes_back_the_buffers_of_every_pass(tmp_path):
    def step(self, step):
        poisoned = step.map(lambda batch: (batch[0] * (math.nan if self.num_iterations == 1 else 1), batch[1]))
        step.map(lambda batch: self.model(batch[0]), poisoned)
        self.seen = [*getattr(self, "seen", []), step.update(poisoned)]

    assert train(tmp_path, step, train__on_nonfinite="skip")["seen"] == [True, False, True, True]
    assert all(value.isfinite().all() for value in files.load(tmp_path)["model"].values())


FORGOTTEN = {"steps": 0}


def test_the_resume_check_sees_state_that_the_step_keeps_in_a_global(tmp_path):
    def step(self, step):
        step.update(step.map(lambda batch: (batch[0] + FORGOTTEN["steps"], batch[1])))
        FORGOTTEN["steps"] += 1

    train(tmp_path, step, pause_at=2)
    FORGOTTEN["steps"] = 0
    with pytest.raises(RunFailure, match=r"deviation \(loss\)"):
        train(tmp_path, step, trainer_mode="train_resume")


def fails_on_one_rank(self, step):
    step.gather(step.map(lambda batch: toy.crash() if (self.num_iterations, self.rank) == (2, 1) else 0))
    step.update()


@pytest.mark.parametrize("shard", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_error_on_one_rank_in_the_rehearsal_does_not_spoil_a_pause(tmp_path, shard):
    in_group(2, train, tmp_path, fails_on_one_rank, pause_at=2, distributed__shard=shard)
    assert files.summary(tmp_path)["status"] == "stopped"


def by_hand(self, step):
    for batch in step.batches:
        self.compute_loss(batch).backward()


def by_hand_with_gradients(self, step):
    with torch.enable_grad():
        by_hand(self, step)
    step.apply()


def in_a_loop(self, step):
    for _ in step.batches:
        step.update()


def steps_the_optimizer(self, step):
    step.backward()
    self.optimizer.step()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (by_hand, "run without gradients.*call step.backward"),
        (by_hand_with_gradients, "A loop over micro-batches has changed"),
        (lambda self, step: [self.model(x) for x, _ in step.batches], "has changed blocks.0.1.num_batches_tracked"),
        (lambda self, step: [self.model(b[0]) for _, b in zip(range(5), step.batches, strict=False)], "A loop over"),
        (in_a_loop, "called in a loop over micro-batches"),
        (steps_the_optimizer, r"passes over clipping. Call step.apply\(\)"),
        (lambda self, step: step.apply(), "no gradients to apply"),
        (lambda self, step: step.backward(), r"never uses them, so nothing is learnt. Call step.apply"),
        (lambda self, step: step.update(step.batches[:2]), r"given 2 item\(s\), and this rank has 5"),
        (lambda self, step: step.update(self.compute_loss), "given one method"),
        (lambda self, step: step.gather(torch.ones(5)), "given one Tensor"),
        (lambda self, step: step.gather(lambda: 0 for _ in range(5)), "cannot send this"),
        (lambda self, step: step.update(loss=torch.ones(())), "given a Tensor where it needs a function"),
        (lambda self, step: step.map(lambda batch: step.gather([0] * 5)), "belongs in take_step itself"),
        (lambda self, step: step.update(phase="generator"), "leave phase='generator' out"),
    ],
)
def test_a_step_that_could_not_work_is_refused(tmp_path, step, message):
    with pytest.raises(UsageError, match=f"(?s){message}"):
        train(tmp_path, step, type("Own", (Default,), {"take_step": step}))


def test_several_optimizers_need_a_phase(tmp_path):
    with pytest.raises(UsageError, match=r"give step\.update a phase: first, rest"):
        train(tmp_path, update, InTwoParts)


def test_a_take_step_that_means_something_else_is_named(tmp_path):
    with pytest.raises(UsageError, match="takes other arguments"):
        train(tmp_path, None, type("Own", (Default,), {"take_step": lambda self, state, action: None}))


def test_a_take_step_that_is_assigned_is_not_passed_over_in_silence(tmp_path):
    def before_training(self):
        self.take_step = lambda step: step.update()

    with pytest.raises(UsageError, match=r"self\.take_step is assigned"):
        train(tmp_path, None, type("Own", (Default,), {"before_training": before_training}))


def decides_alone(self, step):
    if self.rank == 0:
        step.update()


def centres_alone(self, step):
    self.model.blocks[0][1].running_mean.fill_(step.batches[0][0].mean())
    step.update()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (decides_alone, "rank 0 has come to step.update(), and rank 1 to the end of take_step"),
        (centres_alone, "its own values of the buffer blocks.0.1.running_mean"),
    ],
)
def test_ranks_that_part_ways_are_told_where(tmp_path, step, message):
    assert message in refusal(2, tmp_path, step)


def test_the_new_names_can_be_assigned(tmp_path):
    class Own(Default):
        def __init__(self, configs):
            self.auxiliary_models = nn.Identity()
            super().__init__(configs)
            self.take_step = self.sample_numbers = self.iterations_in = self.trained_classes = True

        def after_step(self):
            self.seen = isinstance(self.auxiliary_models, nn.Identity)

    assert train(tmp_path, None, Own)["seen"]
