"""The guide's three steps: each equals a plain loop, and has the same bits wherever it runs."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

from tests.support import files, steps
from tests.support.gpus import ON_GPUS
from tests.support.groups import in_group
from tests.support.kills import killing_after_step

EACH_RECIPE = pytest.mark.parametrize("name", steps.RECIPES)


@EACH_RECIPE
def test_a_recipe_has_under_twenty_lines(name):
    assert 5 < len(steps.source_of(name).splitlines()) < 20


def plain_sam(model, batch, state):
    def backward():
        model.zero_grad()
        (loss := cross_entropy(model(batch[0]), batch[1])).backward()
        return loss.item()

    first = backward()
    norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
    moves = [0.05 * p.grad / norm for p in model.parameters()]
    for p, move in zip(model.parameters(), moves, strict=True):
        p.data += move
    second = backward()
    for p, move in zip(model.parameters(), moves, strict=True):
        p.data -= move
    return (first + second) / 2


def plain_adversarial(model, batch, state):
    inputs, labels = batch
    change = torch.zeros_like(inputs)
    for _ in range(3):
        cross_entropy(model(inputs + change.requires_grad_()), labels).backward()
        change = (change.detach() + 0.04 * change.grad.sign()).clamp(-0.1, 0.1)
    model.zero_grad()
    (loss := cross_entropy(model(inputs + change), labels)).backward()
    return loss.item()


def plain_dino(model, batch, state):
    teacher, centre = state["teacher"], state.get("centre", 0)
    scores = [teacher(view) for view in batch]
    halves = [
        -(((target - centre) / 0.04).softmax(1) * (model(view) / 0.1).log_softmax(1)).sum(1).mean()
        for target, view in zip(scores, batch[::-1], strict=True)
    ]
    model.zero_grad()
    (loss := sum(halves) / 2).backward()
    state["centre"] = 0.9 * centre + 0.1 * torch.cat(scores).mean(0)
    return loss.item()


def train_on_whole_batches(folder, name, shard):
    """The attack begins at zero, because a plain loop has no micro-batches to draw its random start by."""
    uniform = torch.Tensor.uniform_
    torch.Tensor.uniform_ = lambda t, *span, **more: t.zero_() if span == (-0.1, 0.1) else uniform(t, *span, **more)
    changes = {"model__noisy": False, "train__bitwise": False, "train__batch_size": 70, "train__micro_batch_size": 16}
    changes |= {"optim": {"name": "SGD", "lr": 0.05, "momentum": 0.9, "clip_grad_norm": 0.5}}
    first = steps.recipe(name)(steps.config(None, name, **changes)).model.state_dict()
    steps.train(folder, name, distributed__shard=shard, **changes)
    return first


@EACH_RECIPE
@pytest.mark.parametrize(
    ("processes", "shard"), [(1, False), (2, False), pytest.param(3, True, marks=pytest.mark.slow)]
)
def test_a_recipe_equals_a_plain_loop(tmp_path, name, processes, shard):
    model = steps.Blocks(noisy=False)
    model.load_state_dict(in_group(processes, train_on_whole_batches, tmp_path, name, shard)[0])
    state, batch = {"teacher": copy.deepcopy(model).requires_grad_(False)}, default_collate(steps.samples(name))
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), []
    for _ in range(8):
        losses.append(globals()[f"plain_{name.lower()}"](model, batch, state))
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        for slow, fast in zip(state["teacher"].parameters(), model.parameters(), strict=True):
            slow.data = 0.996 * slow.data + 0.004 * fast.data
    saved = files.load(tmp_path)
    torch.testing.assert_close(saved["model"], model.state_dict(), atol=2e-5, rtol=1e-4)
    assert list(files.curve(tmp_path, "train/loss").values()) == pytest.approx(losses, rel=1e-3)
    if name == "DINO":
        torch.testing.assert_close(saved["auxiliary_models"]["teacher"]["model"], state["teacher"].state_dict())


def train_until_killed(folder, name, at, **changes):
    steps.recipe(name).after_step = killing_after_step(folder, at)
    steps.train(folder, name, **changes)


def assert_same_run(folder, reference):
    files.assert_same_run(folder, reference)
    ours, theirs = files.load(folder), files.load(reference)
    for name, saved in theirs["auxiliary_models"].items():
        files.assert_same_bits(ours["auxiliary_models"][name]["model"], saved["model"])


@EACH_RECIPE
@pytest.mark.parametrize(
    ("precision", "legs"),
    [
        ("fp32", [(2, False), (3, True), (1, False)]),
        ("fp32", [(1, False), (2, True), (3, False)]),
        ("fp16", [(3, True), (2, False), (2, True)]),
    ],
)
@pytest.mark.slow
def test_a_recipe_has_the_same_bits_on_any_processes_sharded_or_not_across_kills(tmp_path, name, precision, legs):
    steps.train(tmp_path / "unbroken", name, train__precision=precision)
    for (processes, shard), at in zip(legs, (3, 7, None), strict=True):
        changes = {"train__precision": precision, "distributed__shard": shard}
        if at is None:
            in_group(processes, steps.train, tmp_path / "broken", name, **changes)
        else:
            with pytest.raises(FileNotFoundError, match="result-0"):
                in_group(processes, train_until_killed, tmp_path / "broken", name, at, **changes)
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    assert files.deviations(tmp_path / "broken") == [] and files.log(tmp_path / "broken").count("Resuming from") == 2


def stop_and_go_on(folder, name, **changes):
    steps.train(folder / "unbroken", name, **changes)
    steps.train(folder / "broken", name, pause_at=3, **changes)
    steps.train(folder / "broken", name, **changes)


@EACH_RECIPE
@pytest.mark.parametrize(
    ("processes", "changes"),
    [
        pytest.param(2, {"train__bitwise": False}, marks=pytest.mark.oldest),
        (1, {"train__micro_batch_size": "auto", "train__callbacks": [{"name": "swa", "start": 2, "every": 2}]}),
        pytest.param(2, {"distributed__shard": True, "train__activation_checkpointing": True}, marks=pytest.mark.slow),
    ],
    ids=["ddp", "auto and swa", "sharded"],
)
def test_a_pause_rehearses_the_next_step_and_leaves_no_trace(tmp_path, name, processes, changes):
    in_group(processes, stop_and_go_on, tmp_path, name, **changes)
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    assert "Resume check passed: iteration 4 is as before the stop, bit for bit" in files.log(tmp_path / "broken")


@ON_GPUS
@EACH_RECIPE
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.slow
def test_a_recipe_has_the_same_bits_on_one_and_two_devices(tmp_path, gpus, name, precision):
    gpus.call(1, steps.train, tmp_path / "unbroken", name, train__precision=precision)
    gpus.call(2, move_into_sharding, tmp_path / "broken", name, train__precision=precision)
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    assert "x CPU" not in files.log(tmp_path / "broken")


def move_into_sharding(folder, name, **changes):
    steps.train(folder, name, pause_at=3, **changes)
    steps.train(folder, name, distributed__shard=True, **changes)


@EACH_RECIPE
@pytest.mark.slow
def test_a_recipe_is_verified_and_replayed(project, name):
    project.write_config(
        f"""
        from framework import register_task
        from tests.support import steps

        register_task("toy")(steps.recipe({name!r}))
        trainer_configs = steps.config(None, {name!r}, train__bitwise=False)
        trainer_configs["train"]["micro_batch_size"] = 4
        """
    )
    assert project.call("--nproc=2", fork_ranks=True)[0] == 0
    status, output, error = project.command("replay", project.folder, "--iter=4")
    assert status == 0 and "the logged one, to" in output and "each alone and worst first" in output, output + error
    status, output, error = project.command("verify", "--config_file", project.config, "--steps=4")
    assert status == 0, output + error
