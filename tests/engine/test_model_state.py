"""What a run changes in its model and optimizer, beside the weights, comes back with a resume."""

import shutil

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from framework import UsageError
from framework.tasks.classification import ClassificationTrainer
from tests.support import files, toy
from tests.support.groups import in_group
from tests.support.research import Centring, Master, Research
from tests.support.scenarios import move_between
from tests.support.tracked import samerun

BITWISE = {"train__bitwise": True, "train__micro_batch_size": 12}
STORED = files.FIXTURES / "format_1_models"


def stop_twice(folder, trainer=Research, **changes):
    toy.train(folder / "unbroken", trainer, **changes)
    for events in ({4: "SIGTERM"}, {7: "SIGTERM"}, {}):
        toy.resume(folder / "broken", trainer, events=events, **changes)
    files.assert_same_run(folder / "broken", folder / "unbroken")


@pytest.mark.oldest
@pytest.mark.parametrize("what", ["thaws", "stills", "makes", "sets", "fills", "grows", "observes", "compiles"])
def test_a_resume_is_exact(tmp_path, what):
    stop_twice(tmp_path, does=[what], ema={}, train__micro_batch_size=12)


@pytest.mark.oldest
def test_optimizer_state_keeps_its_dtypes(tmp_path):
    changes = {"optim": {"name": Master, "lr": 0.1}}
    toy.train(tmp_path / "unbroken", **changes)
    toy.train(tmp_path / "broken", events={5: "SIGTERM"}, **changes)
    toy.resume(tmp_path / "broken", **changes)
    files.assert_same_bits(files.load(tmp_path / "broken")["model"], files.load(tmp_path / "unbroken")["model"])
    assert files.load(tmp_path / "broken")["optimizer"]["state"][0]["master"][0].dtype == torch.float64


def test_optimizer_state_follows_weights_that_change_their_dtype(tmp_path):
    class Doubled(toy.Toy):
        def build_model(self):
            return super().build_model().double()

        def collate(self, samples):
            return super().collate([sample | {"x": sample["x"].double()} for sample in samples])

    toy.train(tmp_path, events={5: "SIGTERM"})
    toy.resume(tmp_path, Doubled, accept_deviation=True)
    assert files.load(tmp_path)["optimizer"]["state"][0]["exp_avg"].dtype == torch.float64


def test_a_checkpoint_has_only_the_flags_that_changed_and_a_new_freeze_wins(tmp_path):
    toy.train(tmp_path, Research, does=["thaws", "stills"], events={5: "SIGTERM"})
    assert {name for name in files.load(tmp_path)["flags"]["changed"] if "weight" in name} == {
        "head.weight",
        "body.0.weight",
    }
    toy.resume(tmp_path, Research, does=["thaws", "stills"], optim__freeze=["head", "rare"])
    before, after = files.load(tmp_path, 5)["model"], files.load(tmp_path)["model"]
    assert [name for name in before if not torch.equal(before[name], after[name])] == ["body.1.weight", "body.1.bias"]


@pytest.mark.parametrize("how", ["makes", "grows"])
def test_changing_buffers_are_the_same_on_any_process_count(tmp_path, how):
    """The third rank has no micro-batch, and so never runs the module."""
    toy.train(tmp_path / "one", Research, does=[how, "observes"], **BITWISE)
    move_between([3, 2, 1], tmp_path / "moved", trainer=Research, does=[how, "observes"], **BITWISE)
    files.assert_same_run(tmp_path / "moved", tmp_path / "one")


class Late(toy.Toy):
    def compute_loss(self, batch):
        if self.num_iterations == 4:
            self.model.register_buffer("late", batch["x"].mean(0))
        return super().compute_loss(batch)


@pytest.mark.parametrize(("log_every", "expected"), [(1, []), (50, [(7, "buffers")])])
def test_a_buffer_that_nothing_foretold_is_agreed_on(tmp_path, log_every, expected):
    in_group(
        2,
        toy.train,
        tmp_path,
        Late,
        train__log_every=log_every,
        eval=False,
        checkpoint__every=None,
        accept_deviation=True,
    )
    assert "late" in files.load(tmp_path)["model"] and files.deviations(tmp_path) == expected


def test_a_buffer_of_another_size_is_still_another_model(tmp_path):
    def with_queue(length):
        (net := toy.Net()).register_buffer("queue", torch.zeros(length))
        return net

    toy.train(tmp_path, model={"name": with_queue, "length": 4}, events={2: "SIGTERM"})
    with pytest.raises(UsageError, match="shapes differ for queue"):
        toy.resume(tmp_path, model={"name": with_queue, "length": 8})


def test_pretrained_weights_bring_their_filled_buffers(tmp_path):
    toy.train(tmp_path, Research, does=["grows", "compiles"])
    trainer = Research(toy.config(does=["grows", "compiles"], pretrained=str(tmp_path)))
    (centring,) = [module for module in trainer.model.body if isinstance(module, Centring)]
    files.assert_same_bits(centring.means, files.load(tmp_path)["model"]["body.4.means"])
    files.assert_same_bits(trainer.model.head.weight, files.load(tmp_path)["model"]["head.weight"])


def test_what_before_update_writes_to_a_buffer_stays(tmp_path):
    class Counting(toy.Toy):
        def before_update(self):
            self.model.body[1].num_batches_tracked += 100

    toy.train(tmp_path, Counting, train__micro_batch_size=8)
    assert files.load(tmp_path)["model"]["body.1.num_batches_tracked"] == 12 * 101


def test_pruning_stops_the_run_at_the_next_save(tmp_path):
    class Pruning(toy.Toy):
        def after_step(self):
            if self.num_iterations == 5:
                prune.l1_unstructured(self.model.head, "weight", 0.5)

    with pytest.raises(UsageError, match=r"parameters have changed since it was built \(head.weight, head.weight_orig"):
        toy.train(tmp_path, Pruning, eval=False)
    assert list(files.checkpoints(tmp_path)) == [4, 8]


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.inner = torch.optim.Adam(self.param_groups)

    def step(self, closure=None):
        self.inner.step()


def test_an_inner_optimizer_that_its_wrapper_leaves_out_is_saved(tmp_path):
    stop_twice(tmp_path, does=[], optim={"name": Wrapper, "lr": 0.01, "scheduler": "cosine"})


class Drifting(toy.Toy):
    def after_step(self):
        self.model.never.bias.data += self.rank


def test_ranks_whose_parameters_part_are_noticed(tmp_path):
    in_group(2, toy.train, tmp_path, Drifting, accept_deviation=True)
    assert files.deviations(tmp_path) == [(3, "ranks")] and "never.bias" in files.log(tmp_path)


def test_no_wrapper_name_is_in_a_checkpoint_or_an_export(tmp_path, capsys):
    changes = {"does": ["compiles"], "ema": {}, "optim__freeze": ["head.bias"], "checkpoint__save_frozen": False}
    toy.train(tmp_path / "run", Research, **changes, events={5: "SIGTERM"})
    assert b"_orig_mod" not in files.checkpoints(tmp_path / "run")[5].read_bytes()
    assert toy.resume(tmp_path / "run", Research, **changes | {"does": [], "checkpoint__save_frozen": True}) == 0
    samerun(capsys, "export", STORED / "compiled", "--output", tmp_path / "export")
    assert torch.load(tmp_path / "export/model.pt").keys() == {*toy.Net().state_dict(), "body.4.means"}


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, scores, targets):
        return nn.functional.cross_entropy(scores * self.scale, targets)


class Classifier(ClassificationTrainer):
    def collate(self, samples):
        return super().collate([(sample["x"], sample["y"]) for sample in samples])

    def after_step(self):
        toy.Toy.happen(self, self.num_iterations)


TEMPERED = {
    "trainer": Classifier,
    "model": {"name": "Linear", "in_features": 6, "out_features": 3},
    "criterion": Tempered,
}


def test_a_criterions_parameters_train_as_in_a_plain_loop_and_are_saved(tmp_path):
    changes = {
        **TEMPERED,
        **BITWISE,
        "optim": {"name": "SGD", "lr": 0.5},
        "data__train__noise": 0,
        "train__batch_size": 60,
    }
    trainer = Classifier(toy.config(**{key: value for key, value in changes.items() if key != "trainer"}))
    optimizer = torch.optim.SGD([*trainer.model.parameters(), trainer.criterion.scale], 0.5)
    for _ in range(12):
        optimizer.zero_grad()
        trainer.criterion(trainer.model(trainer.train_data.x), trainer.train_data.y).backward()
        optimizer.step()
    move_between([2, 1], tmp_path, **changes)
    assert files.load(tmp_path)["model"].keys() == {"weight", "bias"}
    torch.testing.assert_close(files.load(tmp_path)["criterion"]["scale"], trainer.criterion.scale.detach())


def test_parameters_beside_the_model_are_refused(tmp_path):
    class Beside(toy.Toy):
        def before_training(self):
            self.teacher, self.scale = nn.Linear(2, 2), nn.Parameter(torch.ones(()))

        def compute_loss(self, batch):
            return super().compute_loss(batch)["fit"] * self.scale

    with pytest.raises(UsageError, match=r"^self.scale gets gradients"):
        toy.train(tmp_path, Beside)


def go_on_from_format_1(folder, name, **changes):
    """Written by the release of format 1, which also ran the unbroken run. Returns the rows of both."""
    shutil.copytree(STORED / name, folder, dirs_exist_ok=True)
    for events in ({9: "SIGTERM"}, {}):
        toy.resume(folder, checkpoint={"every": None, "keep": 1}, events=events, **changes)
    return list(zip(files.rows(folder), files.rows(STORED, f"{name}.jsonl"), strict=True))


def test_a_format_1_run_with_compiled_parts_goes_on(tmp_path):
    rows = go_on_from_format_1(tmp_path, "compiled", trainer=Research, does=["compiles", "fills"], ema={})
    assert files.deviations(tmp_path) == [] and "Replaying" not in files.log(tmp_path)
    for row, expected in rows:
        assert row == pytest.approx(expected, rel=1e-3)


def test_a_format_1_run_goes_on_and_trains_its_criterion_from_there(tmp_path):
    rows = go_on_from_format_1(tmp_path, "criterion", **TEMPERED)
    assert files.deviations(tmp_path) == [(6, "criterion")] and "They train from here on" in files.log(tmp_path)
    for row, expected in rows:
        if "train/lr" in row:
            assert row["train/lr"] == pytest.approx(expected["train/lr"])
            assert row.get("train/lr/1") == (row["train/lr"] if row["iter"] > 6 else None)
            assert (row["train/loss"] == pytest.approx(expected["train/loss"], rel=1e-4)) == (row["iter"] <= 7)
    steps = [state["step"] for state in files.load(tmp_path)["optimizer"]["state"].values()]
    assert (steps[0], steps[-1]) == (12, 6)
