"""The first two rows of the promise: a stop, loader workers and the intervals change nothing."""

import shutil

import pytest
import torch

from framework import UsageError
from tests.support import files, toy
from tests.support.groups import in_group
from tests.support.scenarios import stop_often


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    toy.train(folder)
    return folder


@pytest.mark.oldest
@pytest.mark.parametrize("event", ["SIGTERM", "crash"])
@pytest.mark.parametrize("step", range(1, 13))
def test_a_run_stopped_at_any_step_equals_one_that_was_not(tmp_path, unbroken, step, event):
    """An epoch is 2.5 steps, so this covers its middle and its edge, and every third step has an evaluation due."""
    assert toy.train(tmp_path, events={step: event}) == (143 if event == "SIGTERM" else 1)
    assert files.summary(tmp_path)["status"] == ("stopped" if event == "SIGTERM" else "failed")
    assert toy.resume(tmp_path) == 0
    files.assert_same_run(tmp_path, unbroken)


@pytest.mark.oldest
@pytest.mark.parametrize("processes", [1, 2, 3, 4])
@pytest.mark.slow
def test_resuming_is_exact_on_several_processes_and_workers(tmp_path, processes):
    """Wide enough for several of DDP's buckets, whose order decides the sums from three ranks up."""
    in_group(processes, stop_often, tmp_path, model__width=40_000, train__micro_batch_size=4, optim__lr=1e-4)
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_resuming_is_exact_in_mixed_precision(tmp_path, precision):
    in_group(2, stop_often, tmp_path, train__precision=precision, trainer=Loud)
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    if precision == "fp16":
        assert files.load(tmp_path / "broken")["scaler"]["scale"] < 65536  # it did overflow, and that was no failure


class Loud(toy.Toy):
    def compute_loss(self, batch):
        return {name: 50 * term.float() for name, term in super().compute_loss(batch).items()}


class Local(toy.Toy):
    """Its own state differs from rank to rank, and evaluating changes it."""

    def compute_loss(self, batch):
        self.heat += batch["x"].mean().item()
        return super().compute_loss(batch)

    def after_evaluation(self, metrics):
        self.heat += metrics["val/loss"]


def test_each_rank_gets_its_own_state_back(tmp_path):
    in_group(2, stop_often, tmp_path, trainer=Local)
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


def test_a_put_off_evaluation_is_logged_once_even_after_a_further_crash(tmp_path, unbroken):
    class CrashesAfterEvaluating(toy.Toy):
        def after_evaluation(self, metrics):
            toy.crash()

    toy.train(tmp_path, events={6: "SIGTERM"})
    assert toy.resume(tmp_path, CrashesAfterEvaluating) == 1
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"iter": 7, "sam')  # as a kill leaves it
    toy.resume(tmp_path)
    files.assert_same_run(tmp_path, unbroken)


def test_intervals_and_workers_change_nothing(tmp_path, unbroken):
    toy.train(tmp_path, eval__every=1, checkpoint__every="0.001s", train__log_every=5, data__num_workers=2)
    files.assert_same_state(tmp_path, unbroken)
    assert files.curve(tmp_path, "train/loss").items() < files.curve(unbroken, "train/loss").items()
    assert files.curve(tmp_path, "val/loss").items() > files.curve(unbroken, "val/loss").items()


class Summing(toy.Points):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"x": sample["x"] + torch.randn(200_000).sum() / 400}  # large enough for threads to share


def train_on_two_threads(folder):
    torch.set_num_threads(2)
    for workers in (1, 0):
        toy.train(folder / str(workers), data__train__name=Summing, data__num_workers=workers, train__iters=2)


def test_samples_are_the_same_in_a_worker_and_in_a_process_with_threads(tmp_path):
    in_group(1, train_on_two_threads, tmp_path)
    files.assert_same_run(tmp_path / "0", tmp_path / "1")


def test_a_resume_reads_only_the_samples_still_to_come(tmp_path):
    reads = tmp_path / "reads"
    toy.train(tmp_path, data__train__reads=reads, events={7: "SIGTERM"})
    toy.resume(tmp_path, data__train__reads=reads)
    # The stop reads one step, for the resume check.
    assert len(reads.read_text().split()) == (12 + 1) * 24 + 2 * toy.PROBED


def test_a_resume_at_step_one_million_does_no_work_for_the_steps_before(tmp_path):
    epochs, steps = [], []

    class Watched(toy.Toy):
        def epoch_indices(self, epoch, key):
            epochs.append(epoch)

        def build_scheduler(self, optimizer):
            return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: steps.append(step) or 1)

    changes = {"train__iters": 1_000_002, "eval": False}
    toy.train(tmp_path, Watched, events={4: "SIGTERM"}, **changes)
    saved = files.load(tmp_path) | {"num_iterations": 1_000_000, "num_samples": 24_000_000}
    (folder := tmp_path / "epc[400000]_iter[1000000]_sap[24000000]").mkdir()
    torch.save(saved, folder / "ckpt.pth.tar")
    epochs.clear(), steps.clear()
    toy.resume(tmp_path, Watched, **changes)
    assert files.summary(tmp_path)["iter"] == 1_000_002
    assert epochs == [0, 400_000]
    assert len(steps) < 10


def test_a_dataset_of_another_length_is_named(tmp_path):
    toy.train(tmp_path, events={5: "SIGTERM"})
    with pytest.raises(UsageError, match=r"training set had 60 samples .* has 61 now"):
        toy.resume(tmp_path, data__train__size=61)
    assert toy.resume(tmp_path, data__train__size=61, data__allow_length_change=True) == 0
    assert "has 61 now" in files.log(tmp_path)
    assert files.deviations(tmp_path) == [(5, "data_length")]


def test_a_finished_run_is_left_as_it_is_or_extended(tmp_path):
    constant = {"optim__scheduler": None}
    toy.train(tmp_path / "long", **constant, train__iters=16)
    toy.train(tmp_path / "short", **constant)
    before = files.rows(tmp_path / "short")
    toy.resume(tmp_path / "short", **constant)
    assert files.rows(tmp_path / "short") == before
    toy.resume(tmp_path / "short", **constant, train__iters=16)
    files.assert_same_run(tmp_path / "short", tmp_path / "long")
    assert "train.iters: 12 -> 16" in files.log(tmp_path / "short")


def test_a_new_batch_size_keeps_the_number_of_epochs(tmp_path):
    toy.train(tmp_path, train__epochs=4, events={5: "SIGTERM"})
    toy.resume(tmp_path, train__epochs=4, train__batch_size=12)
    assert (files.summary(tmp_path)["iter"], files.summary(tmp_path)["samples"]) == (15, 240)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 4}, "seed has changed from 3 to 4"),
        ({"optim__name": "SGD"}, "optimizer is AdamW .* does not fit SGD"),
        ({"train__iters": 5}, "has done 12 iterations, more than train.iters"),
        ({"model__width": 8}, "another model: shapes differ for body.0.weight"),
    ],
)
def test_a_change_that_cannot_take_effect_is_refused(tmp_path, unbroken, change, message):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    with pytest.raises(UsageError, match=message):
        toy.resume(tmp_path, **change)
    assert files.contents(tmp_path) == files.contents(unbroken)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_folder_resumes(tmp_path, version):
    """The toy run with this test's checkpoint setting, stopped after step 6. The fixtures are never to be rewritten."""
    fixture = files.FIXTURES / f"format_{version}"
    shutil.copytree(fixture / "stopped", tmp_path, dirs_exist_ok=True)
    assert files.load(tmp_path)["format"] == version
    assert toy.resume(tmp_path, checkpoint={"every": None, "keep": 1}) == 0
    assert "Replaying" not in files.log(tmp_path)
    assert ("Resume check passed" in files.log(tmp_path), files.deviations(tmp_path)) == (version > 1, [])
    # Not bit for bit, which is promised on one kind of hardware only. Any other sample or mask would be far off.
    for row, expected in zip(
        files.rows(tmp_path), files.rows(fixture.with_name("format_1"), "unbroken.jsonl"), strict=True
    ):
        assert row == pytest.approx(expected, rel=1e-3)
