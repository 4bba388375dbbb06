"""`samerun pbt`: what a population does, with one command."""

import json
import shutil

import pytest
import torch

from framework.search.pbt import evolution
from framework.search.pbt.evolution import Outcome, Turn
from framework.search.pbt.file import read_pbt_file
from tests.support import files, toy
from tests.support.project import ROOT, TOY
from tests.support.searches import LOSS, Search


@pytest.fixture
def pbt(project, capsys):
    return Search(project, capsys, "pbt")


def read(folder, name):
    return json.loads((folder / name).read_text())


@pytest.mark.slow
def test_the_papers_toy_problem(pbt, project, capsys):
    example = ROOT / "output/quadratic/paper/toy"
    project.write_config((example / "toy.py").read_text(), task="quadratic")
    shutil.copy(example / "pbt.yaml", pbt.file)
    pbt.run("--workers=2")
    assert 1.2 - torch.load(pbt.folder / "best_weights.pt")["t"].square().sum() > 1.19
    for fixed in (["--set=h0=1", "--set=h1=0"], ["--set=h0=0", "--set=h1=1"]):
        assert project.call(*fixed)[0] == 0
        assert files.summary(project.folder)["last"]["val/q"] == pytest.approx(0.39, abs=0.001)
    assert sorted(path.name[:9] for path in pbt.folder.glob(".round-*")) == [".round-19"] * 2  # of 40 intervals
    assert len(list(pbt.folder.glob(".round-*/epc*"))) <= 4


# It logs what is in force in each step.
WATCHED = (
    TOY
    + """
@register_task("toy")
class Watched(Toy):
    def compute_loss(self, batch):
        group = self.optimizer.param_groups[0]
        seen = {"momentum": group["momentum"], "decay": group["weight_decay"], "batch": len(batch["x"])}
        for name, value in (seen | {"dropout": self.model.body[3].p, "noise": self.train_data.noise}).items():
            self.log(name, value)
        return super().compute_loss(batch)

trainer_configs["optim"] = {"name": "SGD", "lr": 0.1, "scheduler": {"name": "ExponentialLR", "gamma": 0.9}}
trainer_configs["ema"] = {"decay": 0.5}
"""
)
EVERYTHING = (
    LOSS
    + """
population: 4
interval: 3
fraction: 0.5
parameters:
  optim.lr: {distribution: log_uniform_values, min: 0.01, max: 0.5}
  optim.momentum: {min: 0.1, max: 0.9}
  optim.weight_decay: {min: 0.0, max: 0.1}
  train.batch_size: {values: [8, 12, 24]}
  model.dropout: {min: 0.0, max: 0.5}
  data.train.noise: {min: 0.0, max: 0.5}
"""
)
LOGGED = {
    "optim.momentum": "momentum",
    "optim.weight_decay": "decay",
    "train.batch_size": "batch",
    "model.dropout": "dropout",
    "data.train.noise": "noise",
}


@pytest.mark.slow
def test_changed_values_take_effect_and_the_winner_is_replayed_bit_for_bit(pbt, project, capsys):
    project.write_config(WATCHED)
    pbt.write(EVERYTHING).run("--workers=2", "-e")
    turns = {(turn["round"], turn["member"]): turn for turn in read(pbt.folder, "history.json")["turns"]}
    changed = set()
    for member in range(4):
        line = [turns[3, member]]
        while line[0]["round"]:
            line.insert(0, turns[line[0]["round"] - 1, line[0]["parent"]])
        changed |= {key for turn in line for key in turn["values"] if turn["values"][key] != line[0]["values"][key]}
        for row in [row for row in files.rows(pbt.folder / f"member-{member}") if "train/lr" in row]:
            values = line[(row["iter"] - 1) // 3]["values"]
            assert row["train/lr"] == pytest.approx(values["optim.lr"] * 0.9 ** (row["iter"] - 1))
            assert {key: row[f"train/{name}"] for key, name in LOGGED.items()} == pytest.approx(
                {key: values[key] for key in LOGGED}
            )
    assert changed == {"optim.lr", *LOGGED}

    schedule = read(pbt.folder, "best_schedule.json")
    assert schedule["score"] == min(turns[3, member]["score"] for member in range(4))
    assert len({str(entry["values"]) for entry in schedule["schedule"]}) > 1
    assert "bit for bit" in pbt.run("--replay=1")
    files.assert_same_run(pbt.folder / "replay", pbt.folder / f"member-{schedule['member']}")
    weights = torch.load(pbt.folder / "best_weights.pt", weights_only=True)
    files.assert_same_bits(weights, files.load(pbt.folder / "replay")["ema"])
    toy.Net().load_state_dict(weights)

    torch.save(weights | {"head.bias": weights["head.bias"] + 1}, pbt.folder / "best_weights.pt")
    assert "weights differ" in pbt.run("--replay=-1", status=1)
    assert "has changed since population 1" in pbt.run("-p", "-1", "--set=seed=9", status=2)
    assert "fraction" in pbt.write(EVERYTHING.replace("0.5\npar", "0.2\npar")).run("-p", "pop-001", status=2)


@pytest.mark.slow
def test_a_member_that_diverges_is_replaced(pbt):
    pbt.write(
        "metric: {name: val/loss, goal: maximize}\npopulation: 2\ninterval: 0.5ep\nfraction: 0\nresample: 0\n"
        "parameters: {optim.lr: {min: 0.01, max: 1e38}}\ninitial: [{optim.lr: 1e37}, {optim.lr: 0.1}]"
    )
    pbt.run("--set=train.epochs=1.5")
    turns = read(pbt.folder, "history.json")["turns"]
    assert turns[0]["score"] is None and turns[2]["parent"] == 1 and turns[2]["values"]["optim.lr"] in (0.08, 0.12)
    assert [turn["samples"] for turn in turns[1::2]] == [48, 72, 96]


def test_a_failure_stops_the_worker_and_loses_nothing(pbt, project):
    project.write_config(TOY + "import os\nif os.path.exists(__file__ + '.bug'): Toy.after_step = lambda self: 1 / 0")
    bug = project.write(f"{project.config}.bug", "")
    pbt.write(LOSS + "population: 2\ninterval: 12\nparameters: {optim.lr: {min: 0.01, max: 0.1}}")
    assert "ZeroDivisionError" in pbt.run(status=1) and "no winner yet" in pbt.run("--replay=1", status=2)
    bug.unlink()
    assert "The winner is" in pbt.run("-p", "1")


@pytest.mark.parametrize(
    ("entry", "flag", "words"),
    [
        ("model.width: {values: [8, 16]}", "seed=0", "changes the weights' shapes"),
        ("seed: {min: 0, max: 9}", "seed=0", "the same data order"),
        ("data.train.size: {values: [50, 60]}", "seed=0", "training set's length"),
        ("warmth: {min: 0.0, max: 1.0}", "warmth=1", "loading a checkpoint overwrites"),
        ("optim.amsgrad: {values: [true, false]}", "seed=0", "optimizer's state"),
        ("optim.lr: {min: 0.1, max: 0.2}", "optim.scheduler={'name': 'OneCycleLR', 'max_lr': 1}", "the scheduler"),
        ("train.batch_size: {values: [8, 16]}", "train.epochs=3", "end in different rounds"),
        ("optim.betas.0: {min: 0.9, max: 1.0}", "optim.betas=[0.9, 0.99]", "its bound 1.0"),
        ("optim.rl: {min: 0.1, max: 0.2}", "seed=0", "no key optim.rl"),
    ],
)
def test_a_key_that_could_not_take_effect_is_refused(pbt, project, entry, flag, words):
    project.write_config(TOY + "Toy.heat = property(lambda self: self.configs.get('warmth', 1))")
    assert words in pbt.write(f"{LOSS}population: 2\ninterval: 3\nparameters:\n  {entry}").run("--set", flag, status=2)
    assert not (project.folder / "populations").exists()


@pytest.mark.parametrize("goal", ["minimize", "maximize"])
def test_the_bottom_fifth_takes_from_the_top_fifth(tmp_path, goal):
    text = f"metric: {{name: m, goal: {goal}}}\npopulation: 10\ninterval: 1\nresample: 0\n"
    (tmp_path / "f").write_text(text + "parameters: {x: {min: 0.0, max: 99.0}}")
    file, sign, seen = read_pbt_file(tmp_path / "f"), 1 if goal == "minimize" else -1, set()
    for number in range(20):
        turns = [Turn(number, n, n, {"x": n + 1}, 1, Outcome(sign * n if n else None, 1, 1, False)) for n in range(10)]
        seen |= {(turn.member, turn.parent, turn.values["x"]) for turn in evolution.next_round(turns, file)}
    heirs = {(member, parent, x) for member in (0, 9) for parent, x in ((1, 1.6), (1, 2.4), (2, 2.4), (2, 3.6))}
    assert seen == heirs | {(n, n, n + 1) for n in range(1, 9)}
