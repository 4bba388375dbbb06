"""A resume says that it is the same run, or what differs. It never raises a false alarm."""

import json
import os
import signal
import threading

import numpy as np
import pytest
import torch

from framework.checkpoint import store
from framework.errors import RunFailure
from tests.support import files, toy
from tests.support.groups import in_group
from tests.support.research import Research
from tests.support.tracked import samerun

FORGETS = {"trainer": Research, "does": ["forgets"], "train__on_deviation": "warn"}
STOPS = {"pause": {"pause_at": 5}, "signal": {"events": {5: "SIGTERM"}}, "crash": {"events": {7: "crash"}}}
NO_EVALUATION = {"eval": False}


def verdict(folder):
    return [
        line for line in files.log(folder).splitlines() if "Resume check" in line or "not the run that was" in line
    ][-1]


class Shifted(toy.Points):
    """Its samples depend on a file, which the config does not show."""

    def __init__(self, size, file):
        super().__init__(size)
        self.x += float(file.read_text())


def shifted(tmp_path, shift):
    (tmp_path / "shift").write_text(str(shift))
    return {"data__train": {"name": Shifted, "size": 60, "file": tmp_path / "shift"}}


@pytest.mark.parametrize(("stop", "steps"), [("pause", "iteration 6 is"), ("crash", "iterations 5 to 7 are")])
def test_an_honest_resume_passes(tmp_path, stop, steps):
    toy.train(tmp_path, **STOPS[stop], **NO_EVALUATION)
    toy.resume(tmp_path, **NO_EVALUATION)
    assert verdict(tmp_path).endswith(f"passed: {steps} as before the stop, bit for bit.")
    assert files.deviations(tmp_path) == []


@pytest.mark.oldest
@pytest.mark.parametrize("stop", STOPS)
def test_an_attribute_that_is_wrongly_transient_is_noticed(tmp_path, stop):
    toy.train(tmp_path, **FORGETS, **STOPS[stop], **NO_EVALUATION)
    assert toy.resume(tmp_path, **FORGETS, **NO_EVALUATION) == 0
    assert files.deviations(tmp_path) == [(5 if stop == "crash" else 6, "loss")]
    assert "were not saved: self.heat, self.temperature" in verdict(tmp_path)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stop", STOPS)
def test_changed_data_is_named(tmp_path, stop, workers):
    toy.train(tmp_path, **shifted(tmp_path, 0), **STOPS[stop], **NO_EVALUATION, data__num_workers=workers)
    with pytest.raises(
        RunFailure, match=r"deviation \(data\).* of 32 samples .* at index 0, 1, 3, 5 and 28 more differ"
    ):
        toy.resume(tmp_path, **shifted(tmp_path, 0.01), **NO_EVALUATION)


def test_a_generator_that_is_made_with_no_seed_for_each_sample_is_noticed(tmp_path):
    class Noisy(toy.Points):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"x": self.x[index] + np.random.default_rng().random()}

    toy.train(tmp_path, data__train__name=Noisy, pause_at=5)
    with pytest.raises(RunFailure, match=r"deviation \(samples\).* a generator with no seed"):
        toy.resume(tmp_path, data__train__name=Noisy)


def test_a_scheduler_that_forgets_is_noticed(tmp_path):
    class Decaying(toy.Toy):
        decay, transient = 1, ("decay",)

        def before_update(self):
            self.decay *= 0.9

        def build_scheduler(self, optimizer):
            return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: self.decay)

    toy.train(tmp_path, Decaying, events={7: "crash"}, **NO_EVALUATION)
    toy.resume(tmp_path, Decaying, **NO_EVALUATION, accept_deviation=True)
    assert files.deviations(tmp_path) == [(7, "loss")] and "self.decay" in verdict(tmp_path)


def killed_at(iteration, folder):
    class Killed(Research):
        def after_step(self):
            super().after_step()
            while not files.checkpoints(folder) and self.num_iterations == 5:
                pass
            if self.num_iterations == iteration:
                os.kill(os.getpid(), signal.SIGKILL)

    toy.train(folder, Killed, does=["forgets"], **NO_EVALUATION)


def test_the_journal_outlives_a_kill(tmp_path):
    with pytest.raises(FileNotFoundError):  # it leaves no result
        in_group(1, killed_at, 7, tmp_path)
    toy.resume(tmp_path, **FORGETS, **NO_EVALUATION)
    assert files.deviations(tmp_path) == [(5, "loss")]


def killed_as_a_slow_save_ends(folder, changes):
    """The checkpoint of iteration 4 takes as long as iterations 5 and 6."""
    real, two_steps_later = store.save_sealed, threading.Event()
    store.save_sealed = lambda *arguments: two_steps_later.wait() and real(*arguments)

    class Killed(toy.Toy):
        def after_step(self):
            super().after_step()
            if self.num_iterations == 6:
                two_steps_later.set()
                while not files.checkpoints(folder):
                    pass
                os.kill(os.getpid(), signal.SIGKILL)

    toy.train(folder, Killed, **changes)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow, id="sharded")])
def test_a_checkpoint_appears_with_the_steps_taken_while_it_was_written(tmp_path, ranks):
    changes = NO_EVALUATION | {"distributed__shard": ranks > 1}
    with pytest.raises(FileNotFoundError):  # it leaves no result
        in_group(ranks, killed_as_a_slow_save_ends, tmp_path, changes)
    assert in_group(ranks, toy.resume, tmp_path, **changes) == [0] * ranks
    assert "passed: iterations 5 to 6 are as before the stop, bit for bit." in verdict(tmp_path)


@pytest.mark.parametrize(
    ("changes", "words", "notices_loss"),
    [
        ({"train__micro_batch_size": 6, "train__bitwise": True}, "bit for bit", True),
        ({"train__micro_batch_size": 6}, "the same loss up to rounding (processes changed)", True),
        ({}, "same samples and rates. The loss was not checked: a micro-batch had 24 samples, and now has 12", False),
    ],
)
@pytest.mark.slow
def test_another_process_count_is_checked_as_far_as_it_is_promised(tmp_path, changes, words, notices_loss):
    runs = {"honest": {}, "forgets": FORGETS, "data": shifted(tmp_path, 0) | {"accept_deviation": True}}
    for name, more in runs.items():
        toy.train(tmp_path / name, pause_at=5, **changes, **more)
    shifted(tmp_path, 0.01)
    in_group(2, resume_all, {tmp_path / name: changes | more for name, more in runs.items()})
    assert words in verdict(tmp_path / "honest") and files.deviations(tmp_path / "honest") == []
    assert files.deviations(tmp_path / "forgets") == [(6, "loss")] * notices_loss
    assert files.deviations(tmp_path / "data") == [(5, "data")]


def resume_all(runs):
    for folder, changes in runs.items():
        toy.resume(folder, **changes)


@pytest.mark.parametrize(("error", "deviations"), [(1e-6, []), (1e-2, [(6, "loss")])])
def test_another_machine_may_round_otherwise(tmp_path, error, deviations):
    toy.train(tmp_path, pause_at=5)
    journal = files.checkpoints(tmp_path)[5].with_name("journal.jsonl")
    header, step = map(json.loads, journal.read_text().splitlines())
    header["conditions"]["processor"], step["loss"] = "another", step["loss"] * (1 + error)
    journal.write_text(f"{json.dumps(header)}\n{json.dumps(step)}\n")
    toy.resume(tmp_path, accept_deviation=True)
    assert files.deviations(tmp_path) == deviations


@pytest.mark.parametrize(
    "change",
    [
        {"optim__lr": 0.1},
        {"train__iters": 20},
        {"model__dropout": 0.5},
        {"data__train__noise": 0.2},
        {"optim__freeze": ["body"]},
    ],
)
@pytest.mark.parametrize("stop", ["pause", "crash"])
def test_a_deliberate_change_is_no_deviation(tmp_path, stop, change):
    toy.train(tmp_path, **STOPS[stop], **NO_EVALUATION)
    toy.resume(tmp_path, **change, **NO_EVALUATION)
    assert files.deviations(tmp_path) == [] and "Resume check" in verdict(tmp_path)


def test_a_new_rate_excuses_no_other_loss(tmp_path):
    toy.train(tmp_path, **FORGETS, pause_at=5)
    toy.resume(tmp_path, **FORGETS, optim__lr=0.1)
    assert files.deviations(tmp_path) == [(6, "loss")]


@pytest.mark.parametrize(("does", "deviations"), [(["listens"], []), (["listens", "forgets"], [(7, "loss")])])
def test_an_evaluation_that_was_put_off_hides_nothing(tmp_path, does, deviations):
    toy.train(tmp_path, Research, does=does, events={6: "SIGTERM"})
    toy.resume(tmp_path, Research, does=does, accept_deviation=True)
    assert files.deviations(tmp_path) == deviations and ("passed" in verdict(tmp_path)) == (not deviations)


def test_what_training_does_not_use_may_differ(tmp_path):
    class Stamped(toy.Points):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"ticket": os.urandom(4).hex()}

    toy.train(tmp_path, data__train__name=Stamped, pause_at=2)
    toy.resume(tmp_path, data__train__name=Stamped, pause_at=5)
    toy.resume(tmp_path, data__train__name=Stamped, train__micro_batch_size=8)
    assert files.deviations(tmp_path) == []


def test_a_deviation_stops_the_run_which_can_then_be_mended(tmp_path):
    toy.train(tmp_path / "unbroken", **shifted(tmp_path, 0))
    toy.train(run := tmp_path / "run", **shifted(tmp_path, 0), events={5: "SIGTERM"})
    before = files.contents(run)
    with pytest.raises(RunFailure, match=r'(?s)deviation \(data\).*"accept_deviation": True'):
        toy.resume(run, **shifted(tmp_path, 1))
    assert files.contents(run) | {"train.txt": b""} == before | {"train.txt": b""}
    toy.resume(run, **shifted(tmp_path, 0))
    files.assert_same_run(run, tmp_path / "unbroken")


def test_one_that_only_a_step_shows_stops_it_before_anything_is_saved(tmp_path):
    toy.train(tmp_path, Research, does=["forgets"], events={5: "SIGTERM"})
    saved = files.checkpoints(tmp_path)
    with pytest.raises(RunFailure, match=r"deviation \(loss\)"):
        toy.resume(tmp_path, Research, does=["forgets"])
    assert (files.summary(tmp_path)["status"], files.deviations(tmp_path)) == ("failed", [(6, "loss")])
    assert files.checkpoints(tmp_path) == saved


def test_a_deviation_stays_with_the_run_and_is_marked(tmp_path, capsys):
    toy.train(tmp_path / "honest")
    toy.train(run := tmp_path / "deviant", **shifted(tmp_path, 0), pause_at=2)
    toy.resume(run, **shifted(tmp_path, 1), pause_at=5, accept_deviation=True)
    toy.resume(run, **shifted(tmp_path, 1))
    assert files.deviations(run) == [(2, "data")]
    head, *lines = samerun(capsys, "runs", tmp_path).splitlines()
    assert "deviations" in head and sorted((line.split()[0], " data " in line) for line in lines) == [
        ("deviant", True),
        ("honest", False),
    ]
    pytest.importorskip("plotly")
    assert "<b>deviant</b>, at iteration 2: The training set is not" in samerun(
        capsys, "report", tmp_path, "--output=-"
    )


def test_the_extra_call_leaves_no_trace_and_calls_no_callback(tmp_path):
    calls = []

    class Restless(toy.Toy):
        def before_training(self):
            self.history, self.generator = [], torch.Generator().manual_seed(0)

        def compute_loss(self, batch):
            calls.append("loss")
            self.heat += 1
            self.history.append(torch.rand(1, generator=self.generator))
            self.model.never.bias.data += 1
            return super().compute_loss(batch)

        def after_step(self):
            calls.append("step")

    trainer = Restless(toy.config(tmp_path, pause_at=2))
    trainer.train()
    assert calls == ["loss", "step", "loss", "step", "loss"]
    files.assert_same_bits(trainer.model.state_dict(), files.load(tmp_path)["model"])
    assert (trainer.heat, len(trainer.history)) == (3, 2)


@pytest.mark.parametrize("stream", [toy.Stream, toy.StatefulStream, toy.ShardedStream])
def test_a_trainer_that_has_looked_ahead_in_a_stream_can_go_on(tmp_path, stream):
    toy.train(tmp_path / "unbroken", data__train__name=stream)
    trainer = toy.Toy(toy.config(tmp_path / "broken", data__train__name=stream, events={5: "SIGTERM"}))
    with pytest.raises(SystemExit):
        trainer.train()
    trainer.train()
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    assert "passed" in verdict(tmp_path / "broken")


def test_an_error_in_the_extra_call_does_not_spoil_the_stop(tmp_path):
    class Failing(toy.Toy):
        def compute_loss(self, batch):
            return toy.crash() if self.num_iterations == 5 else super().compute_loss(batch)

    assert toy.train(tmp_path, Failing, events={5: "SIGTERM"}) == 143
    toy.resume(tmp_path)
    assert "The loss was not checked" in verdict(tmp_path)


def test_a_term_that_is_a_parameter_is_no_false_alarm(tmp_path):
    class Direct(toy.Toy):
        def compute_loss(self, batch):
            return super().compute_loss(batch) | {"prior": self.model.head.bias[0]}

    toy.train(tmp_path, Direct, pause_at=5)
    toy.resume(tmp_path, Direct)
    assert "bit for bit" in verdict(tmp_path) and files.deviations(tmp_path) == []
    assert files.curve(tmp_path, "train/prior")[1] == Direct(toy.config()).model.head.bias[0].item()
