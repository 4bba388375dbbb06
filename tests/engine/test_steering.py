"""Pauses, evaluations, other trainers and the order of calls do not steer a run."""

import random

import pytest
import torch
from torch import nn
from torch.utils.data import Subset

import framework
from tests.support import files, toy
from tests.support.groups import in_group
from tests.support.research import Research

SCORES = [9, 8, 1, 7, 0, 7.5, 2, 7.2, 3, 6, 5, 4]  # the odd iterations, at which none is scheduled, are the lowest


class Scripted(toy.Toy):
    def eval_step(self, batch):
        self.heat *= 1.5
        return {"loss": float(SCORES[self.num_iterations - 1])}

    def after_evaluation(self, metrics):
        self.heat += 1


PATIENT = {"eval__every": 2, "eval__patience": 2, "checkpoint__every": None}


@pytest.mark.parametrize("pause", range(1, 8))
def test_a_pauses_evaluation_is_logged_and_no_more(tmp_path, pause):
    toy.train(tmp_path / "unbroken", Scripted, **PATIENT)
    toy.train(tmp_path / "paused", Scripted, **PATIENT, pause_at=pause)
    assert files.summary(tmp_path / "paused")["last"]["val/loss"] == SCORES[pause - 1]
    toy.resume(tmp_path / "paused", Scripted, **PATIENT)
    files.assert_same_state(tmp_path / "paused", tmp_path / "unbroken")
    assert files.summary(tmp_path / "paused") == files.summary(tmp_path / "unbroken")
    assert files.summary(tmp_path / "paused")["iter"] == 8
    assert files.curve(tmp_path / "paused", "val/loss")[pause] == SCORES[pause - 1]
    pytest.importorskip("pandas")
    assert framework.read_curves(tmp_path / "paused")["best/val/loss"].min() == 7


def test_a_pause_that_becomes_the_end_counts(tmp_path):
    toy.train(tmp_path, Scripted, **PATIENT, pause_at=3)
    toy.resume(tmp_path, Scripted, **PATIENT, train__iters=3)
    assert files.summary(tmp_path)["best"]["iter"] == 3
    assert [row["iter"] for row in files.rows(tmp_path) if "val/loss" in row] == [2, 3]


def test_the_last_evaluation_of_a_run_that_is_extended_leaves_patience_alone(tmp_path):
    toy.train(tmp_path, Scripted, **PATIENT, train__iters=3)
    toy.resume(tmp_path, Scripted, **PATIENT)
    assert files.summary(tmp_path)["iter"] == 8


def draws_of_every_call(folder, workers, junk):
    """Whatever came before a call, in the process or in the run, must not show in it."""
    draws = {}

    def drawing(name):
        def method(self, *arguments):
            draws.setdefault((name, self.num_iterations), (random.random(), torch.rand(1).item()))
            return getattr(toy.Predicting, name)(self, *arguments)

        return method

    names = [name for name, member in vars(framework.Trainer).items() if callable(member) and name[0] != "_"]
    called_by_the_user = {"train", "evaluate", "load_ckpt", "log", "log_image", "all_gather", "measure_batch_norm"}
    called_by_the_user |= {"is_due", "has_reached", "request_stop", "request_save", "request_evaluation"}
    called_by_the_user |= {"write_predictions", "iterations_in", "train_criterion"}
    called_by_the_user |= {"sample_numbers", "predicted_dataset", "trained_classes", "log_text"}
    names = set(names) - called_by_the_user - {"collate", "state_dict", "epoch_indices"}
    methods = {name: drawing(name) for name in names}
    counting = {"loss_count": lambda self, batch: methods["loss_count"](self, batch) or 1}
    trainer = type("Drawing", (toy.Toy,), methods | counting)
    parts = {name: {} for name in ("body", "head", "rare", "never")}
    for pause in (2, None):
        random.seed(junk), torch.manual_seed(junk)
        changes = {"data__num_workers": workers, "train__iters": 4, "optim__parts": parts, "pause_at": pause}
        toy.resume(folder, trainer, **changes, eval__batch_size=8 if junk else 7)
    predicting = trainer(toy.config(folder, **changes))
    random.seed(junk), torch.manual_seed(junk)
    predicting.write_predictions()
    return draws, names


def test_every_call_into_the_trainer_is_seeded(tmp_path):
    (one, names), (other, _) = draws_of_every_call(tmp_path / "a", 0, 0), draws_of_every_call(tmp_path / "b", 1, 1)
    assert {name for name, _ in one} == names
    assert [call for call in one if one[call] != other[call]] == []


def test_building_the_training_set_late_changes_no_other_draw():
    class Splitting(toy.Toy):
        def build_eval_data(self):
            return {"val": Subset(self.train_data, torch.randperm(60)[:6].tolist())}

    trainers = [Splitting(toy.config(trainer_mode=mode)) for mode in ("train", "eval")]
    assert trainers[0].eval_data["val"].indices == trainers[1].eval_data["val"].indices


def evaluate_with_observers(folder):
    return Research(toy.config(folder, does=["observes"], eval__batch_size=4)).evaluate()


def test_buffers_that_move_in_eval_mode_do_not_tie_metrics_to_the_process_count(tmp_path):
    assert in_group(3, evaluate_with_observers, tmp_path / "three") == [evaluate_with_observers(tmp_path / "one")] * 3


class Positions(nn.Linear):
    """A table that grows on demand, and notes its length beside it."""

    def __init__(self):
        super().__init__(4, 1)
        self.length = 1
        self.register_buffer("table", torch.ones(1), persistent=False)

    def forward(self, x):
        if self.length < x.shape[1]:
            self.length, self.table = x.shape[1], torch.arange(x.shape[1]).cos()
        return super().forward(x * self.table[: x.shape[1], None])


class Cached(framework.Trainer):
    def compute_loss(self, batch):
        return (self.model(batch) - 1).square().mean()


def train_with_a_cache(folder, lengths):
    def sequences(lengths):
        return [torch.randn(length, 4) for length in lengths]

    train = {"name": sequences, "lengths": [8] * 32}
    data = {"train": train, "evaluate": {"val": {"name": sequences, "lengths": [n for n in lengths for _ in range(4)]}}}
    trainer = Cached(
        {
            "model": Positions,
            "data": data,
            "train": {"batch_size": 8, "micro_batch_size": 4, "iters": 8},
            "out_dir": folder,
        }
    )
    trainer.model(torch.zeros(1, 2 + 3 * trainer.rank, 4))  # so that they differ before any evaluation too
    trainer.train()
    return trainer.model.table.tolist()


@pytest.mark.oldest
@pytest.mark.parametrize("lengths", [(4, 12), (12, 4)])
def test_each_rank_keeps_its_own_caches_and_an_evaluation_leaves_none(tmp_path, lengths):
    assert in_group(2, train_with_a_cache, tmp_path, lengths) == [torch.arange(8).cos().tolist()] * 2


def numerics_of_two_trainers(folder):
    seen = []

    class Looking(toy.Toy):
        def build_model(self):
            self.before_training()
            return super().build_model()

        def before_training(self):
            seen.append((torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()))

    torch.set_num_threads(2)
    strict = Looking(toy.config(folder, train__bitwise=True, train__deterministic=True, train__micro_batch_size=12))
    plain = Looking(toy.config(folder, train__iters=1))
    strict.train()
    plain.train()
    return seen


def test_each_trainer_has_its_own_threads_and_deterministic_mode(tmp_path):
    assert in_group(1, numerics_of_two_trainers, tmp_path) == [[(1, True), (2, False)] * 2]
