"""Any mix of features, stopped anywhere: the same bits, or a recorded deviation. Sound code has no deviation."""

import random

import pytest
import torch

from tests.support import files, toy
from tests.support.callbacks import Annealed, Swapping, asks
from tests.support.groups import in_group
from tests.support.research import Master, Research

SOUND = ["thaws", "stills", "makes", "sets", "fills", "grows", "observes", "counts at random", "listens"]
SETTINGS = [
    {"ema": {}},
    {"train__micro_batch_size": 8},
    {"train__precision": "bf16"},
    {"train__batch_size": {0: 24, 100: 16}},
    {"optim__name": Master},
    {"optim__scheduler": {"name": "MultiStepLR", "milestones": ["60sap", 7]}},
    {"optim__scheduler": {"name": "ReduceLROnPlateau", "patience": 0}},
    {"optim__freeze": ["body.1"], "checkpoint__save_frozen": False},
    {"eval__patience": 2, "eval__every": 2},
    {"checkpoint__keep": 1},
    {"data__train__name": toy.StatefulStream},
    {"train__callbacks": [Annealed, Swapping, asks("evaluation", 5)]},
    {"train__callbacks": [{"name": "swa", "start": 3, "every": 2, "batch_norm_steps": 0}, "gradient_norms"]},
]


def draw(seed):
    dice = random.Random(seed)
    changes = {
        "trainer": Research,
        "does": dice.sample(SOUND, dice.randint(0, 4)) + ["forgets"] * (dice.random() < 0.25),
    }
    if "forgets" in changes["does"]:
        changes["train__on_deviation"] = "warn"
    for setting in dice.sample(SETTINGS, dice.randint(0, 4)):
        changes |= setting
    # Only a clean stop always leaves a step on record, so only there can forgetful code count on being caught.
    kinds = ["pause", "SIGTERM"] if "forgets" in changes["does"] else ["pause", "SIGTERM", "crash"]
    steps = sorted(dice.sample(range(1, 12), dice.randint(1, 3)))
    return changes, [(step, dice.choice(kinds)) for step in steps]


def run_both(folder, seed):
    changes, stops = draw(seed)
    toy.train(folder / "unbroken", **changes)
    for step, kind in stops:
        toy.resume(
            folder / "broken", **changes, **({"pause_at": step} if kind == "pause" else {"events": {step: kind}})
        )
    toy.resume(folder / "broken", **changes)


def check(folder, seed):
    broken, unbroken = (files.load(folder / name) for name in ("broken", "unbroken"))
    same = all(torch.equal(value, unbroken["model"][name]) for name, value in broken["model"].items())
    if "forgets" in draw(seed)[0]["does"] and not same:
        assert files.deviations(folder / "broken"), draw(seed)
    else:
        assert same and files.summary(folder / "broken") == files.summary(folder / "unbroken"), draw(seed)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.slow
def test_on_one_process(tmp_path, seed):
    run_both(tmp_path, seed)
    check(tmp_path, seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 112))
def test_on_two_processes(tmp_path, seed):
    in_group(2, run_both, tmp_path, seed)
    check(tmp_path, seed)
