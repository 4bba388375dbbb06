import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from framework import Trainer, UsageError
from framework.tasks.classification import ClassificationTrainer
from framework.tasks.mixing import ClassificationSettings, mix
from tests.support import files
from tests.support.project import sets

pytestmark = pytest.mark.oldest

COUNT = 12
# Picture n is all ones in channel n, so a mixed picture shows what it is made of.
PICTURES = torch.eye(COUNT)[:, :, None, None].repeat(1, 1, 9, 7)
LABELS = torch.arange(COUNT) % 4
ONE_HOT = functional.one_hot(LABELS).float()
BOTH = {"mixup": 0.8, "cutmix": 1.0}


class Net(nn.Module):
    transient = ("seen",)

    def __init__(self, outputs=4):
        super().__init__()
        self.linear, self.seen = nn.Linear(COUNT, outputs), []

    def forward(self, pictures):
        shares = pictures.float().mean((2, 3))
        if self.training:
            self.seen.append(shares)
        return self.linear(shares) * 5


def trained(folder, mixing=BOTH, targets=LABELS, inputs=PICTURES, trainer=ClassificationTrainer, **changes):
    data = TensorDataset(inputs, targets)
    configs = {
        "out_dir": folder,
        "trainer_mode": "train_resume",
        "model": {"name": Net},
        "classification": mixing,
        "data": {"train": data, "evaluate": {"val": data}},
        "optim": {"name": "SGD", "lr": 0.0},
        "train": {"batch_size": COUNT, "micro_batch_size": 5, "iters": 1},
    }
    built = trainer(configs | changes)
    built.train()
    return built


def step_of(trainer):
    """The shares of the samples in each input of the only step, with the outputs and the logged figures."""
    shares = torch.cat(trainer.model.seen[:3])
    assert [len(part) for part in trainer.model.seen[:3]] == [5, 5, 2] and shares.amax(1).min() < 1
    return shares, trainer.model.linear(shares).detach() * 5, files.summary(trainer.configs["out_dir"])["last"]


@pytest.mark.parametrize("mixing", [{"mixup": 0.8}, {"cutmix": 1.0}], ids=["mixup", "cutmix"])
@pytest.mark.parametrize("targets", [LABELS, ONE_HOT * 0.6 + 0.1], ids=["numbers", "soft"])
def test_the_loss_is_that_of_soft_targets_and_evaluation_is_never_mixed(tmp_path, mixing, targets):
    trainer = trained(tmp_path, mixing, targets, criterion={"name": "CrossEntropyLoss", "label_smoothing": 0.1})
    shares, scores, last = step_of(trainer)
    soft = shares @ (targets if targets.ndim == 2 else ONE_HOT)
    assert last["train/loss"] == pytest.approx(functional.cross_entropy(scores, soft, label_smoothing=0.1).item())
    assert last["train/accuracy"] == pytest.approx((shares @ ONE_HOT)[range(COUNT), scores.argmax(1)].mean().item())
    plain = functional.cross_entropy(trainer.model(PICTURES), targets, label_smoothing=0.1)
    assert last["val/loss"] == pytest.approx(plain.item())


def test_class_weights_and_ignored_targets_give_the_whole_batchs_mean(tmp_path):
    weight = [1.0, 5.0, 0.5, 2.0]
    trainer = trained(tmp_path, criterion={"name": "CrossEntropyLoss", "weight": weight, "ignore_index": 2})
    shares, scores, last = step_of(trainer)
    counted = shares @ ONE_HOT * torch.tensor([1, 1, 0, 1])
    weighed = counted * torch.tensor(weight)
    assert last["train/loss"] == pytest.approx((-(weighed * scores.log_softmax(1)).sum() / weighed.sum()).item())
    assert last["train/accuracy"] == pytest.approx(
        (counted[range(COUNT), scores.argmax(1)].sum() / counted.sum()).item()
    )


@pytest.mark.parametrize(
    ("criterion", "targets"),
    [("BCEWithLogitsLoss", (ONE_HOT + ONE_HOT.roll(1, 1)).long()), ("L1Loss", torch.linspace(-2, 2, COUNT))],
)
def test_labels_and_values_are_blended(tmp_path, criterion, targets):
    model = {"name": Net, "outputs": targets[0].numel()}
    shares, scores, last = step_of(trained(tmp_path, targets=targets, criterion=criterion, model=model))
    expected = getattr(nn, criterion)()(scores, shares @ targets.float().view(COUNT, -1))
    assert last["train/loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_how_often_each_is_drawn_and_that_the_share_is_the_true_one():
    settings = ClassificationSettings(mixup=0.4, cutmix=1.0, mix_probability=0.8, cutmix_share=0.25)
    pictures, blends, cuts = torch.eye(2)[:, :, None, None].repeat(1, 1, 40, 30), [], []
    np.random.seed(0)
    for mixed in filter(None, (mix(pictures, LABELS[:2], settings) for _ in range(2000))):
        own = mixed.inputs[0, 0]
        assert own.mean().item() == pytest.approx(mixed.share, abs=1e-5)
        (blends if own.min() == own.max() else cuts).append(mixed.share)
    assert (len(blends) / 2000, len(cuts) / 2000) == pytest.approx((0.6, 0.2), abs=0.04)
    assert np.var(blends) == pytest.approx(1 / (4 * (2 * 0.4 + 1)), rel=0.1)  # that of Beta(0.4, 0.4)
    assert pictures.sum() == 2 * 40 * 30 and pictures[0, 0].all()


@pytest.mark.parametrize("mixing", [{"mixup": 1.0}, {"cutmix": 1.0}])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8])
def test_mixing_keeps_the_dtype_and_reads_nothing_from_the_device(mixing, dtype):
    clips = torch.empty(3, 3, 2, 8, 8, dtype=dtype, device="meta")
    mixed = mix(clips, LABELS[:3].to("meta"), ClassificationSettings(**mixing))
    assert (mixed.inputs.dtype, mixed.inputs.shape) == (dtype, clips.shape)


class Listed(ClassificationTrainer):
    def collate(self, samples):
        return [picture for picture, _ in samples], torch.stack([label for _, label in samples])


class OwnLoss(ClassificationTrainer):
    def compute_loss(self, batch):
        return self.criterion(self.model(batch[0]), batch[1])


class OwnStep(ClassificationTrainer):
    def take_step(self, step):
        step.update(loss=lambda batch: self.criterion(self.model(batch[0]), batch[1]))


class OtherTask(Trainer):
    def compute_loss(self, batch):
        return self.model(batch[0]).sum()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": {"batch_size": {0: 10, 500: 11}, "micro_batch_size": 5, "iters": 1}}, "11 in micro-batches of 5"),
        ({"train": {"batch_size": 4, "micro_batch_size": 1, "iters": 1}}, "leaves a sample alone"),
        ({"train": {"batch_size": 1, "iters": 1}}, "leaves a sample alone"),
        ({"inputs": PICTURES.long()}, "cannot blend inputs of torch.int64"),
        ({"inputs": torch.eye(COUNT)}, "cutmix needs pictures"),
        ({"inputs": torch.zeros(COUNT, 32, 32, 3)}, "channels first"),
        ({"targets": torch.zeros(COUNT, 9, 7)}, "a target at each pixel"),
        ({"trainer": Listed}, "the batch has a list"),
        ({"trainer": OwnLoss}, "classification.mixup: Your compute_loss"),
        ({"trainer": OwnStep}, "classification.mixup: Your take_step"),
        ({"trainer": OtherTask}, "Only the task classification"),
        ({"mixing": {"mixup": True}}, "classification.mixup"),
        ({"mixing": {"mixup_alpha": 0.2}}, r"Did you mean classification.mixup\?"),
        ({"mixing": {"cutmix": 1, "switch_prob": 0.2}}, "Did you mean classification.cutmix_share"),
        ({"mixing": {"label_smoothing": 0.1}}, "Did you mean criterion.label_smoothing"),
    ],
)
def test_what_cannot_be_mixed_is_refused(tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        trained(tmp_path, eval=False, **changes)


class Penalised(ClassificationTrainer):
    def compute_loss(self, batch):
        return super().compute_loss(batch) + self.model.linear.weight.square().sum()

    def eval_step(self, batch):
        return {"loss": self.compute_loss(batch)}


def test_a_subclass_that_adds_to_the_loss_mixes_in_training_alone(tmp_path):
    trainer = trained(tmp_path, trainer=Penalised)
    step_of(trainer)
    plain = functional.cross_entropy(trainer.model(PICTURES), LABELS) + trainer.model.linear.weight.square().sum()
    assert files.summary(tmp_path)["last"]["val/loss"] == pytest.approx(plain.item())


@pytest.mark.parametrize("section", [True, "multi-label", {"top_k": 5, "source": "web"}, {"mixup": 0}])
def test_a_program_may_keep_its_own_values_under_the_sections_name(tmp_path, section):
    assert torch.cat(trained(tmp_path, section, trainer=OwnLoss).model.seen).amax(1).min() == 1


def test_a_last_stage_may_turn_mixing_off(tmp_path):
    stages = [{"iters": 1}, {"iters": 1, "classification": {"mix_probability": 0}}]
    trainer = trained(tmp_path, train={"batch_size": COUNT, "log_every": 1, "stages": stages})
    losses = files.curve(tmp_path, "train/loss")
    assert losses[1] != losses[2] == pytest.approx(functional.cross_entropy(trainer.model(PICTURES), LABELS).item())


@pytest.mark.parametrize(
    ("trainer", "micro", "message"), [(OwnLoss, 4, "Your compute_loss"), (ClassificationTrainer, 1, "alone")]
)
def test_a_later_stage_that_cannot_mix_is_refused_before_the_first(tmp_path, trainer, micro, message):
    stages = [{"iters": 1}, {"iters": 1, "classification": BOTH}]
    with pytest.raises(UsageError, match=f"(?s)train.stages.1.*{message}"):
        trained(tmp_path, {}, trainer=trainer, train={"batch_size": COUNT, "micro_batch_size": micro, "stages": stages})
    assert not files.checkpoints(tmp_path)


CONFIG = """
    import os, signal, samerun
    from torch.utils.data import TensorDataset
    from tests.tasks.test_mixing import LABELS, PICTURES

    class Kill(samerun.Callback):
        def after_step(self, trainer):
            if str(trainer.num_iterations) == os.environ.get("KILL_AT"):
                os.kill(os.getpid(), signal.SIGKILL)

    trainer_configs = {
        "model": {"name": "tests.tasks.test_mixing.Net"},
        "data": {"train": TensorDataset(PICTURES, LABELS)},
        "optim": {"lr": 0.1},
        "train": {"batch_size": 11, "micro_batch_size": 3, "iters": 12, "bitwise": True, "callbacks": [Kill]},
        "checkpoint": {"every": 3},
    }
"""


@pytest.mark.slow
def test_kills_and_the_number_of_processes_change_no_bit(project):
    project.write_config(CONFIG, task="classification")
    mixing = sets(classification__mixup=0.8, classification__cutmix=1.0, classification__mix_probability=0.8)
    for flags in (["--out_dir=unmixed"], ["--out_dir=unbroken", *mixing]):
        status, _, error = project.call(*flags)
        assert status == 0, error
    for processes, kill_at in ((1, "5"), (3, "8"), (2, "")):
        flags = "--out_dir=broken", "--trainer_mode=train_resume", f"--nproc={processes}", *mixing
        status, _, error = project.call(*flags, env={"KILL_AT": kill_at}, fork_ranks=True)
        assert (status == 0) == (not kill_at), error
    files.assert_same_state(project.root / "broken", project.root / "unbroken")
    unmixed, mixed = (files.load(project.root / run)["model"]["linear.weight"] for run in ("unmixed", "unbroken"))
    assert not torch.allclose(unmixed, mixed, atol=0.01)


@pytest.mark.slow
def test_a_process_with_a_single_sample_stops_the_run(project):
    project.write_config(CONFIG, task="classification")
    changes = sets(classification__mixup=0.8, train__batch_size=3, train__micro_batch_size=None, train__bitwise=False)
    status, _, error = project.call("--nproc=2", *changes, fork_ranks=True)
    assert (status, "one has a single sample" in error) == (2, True)
