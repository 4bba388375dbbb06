"""Distilling classifiers, and the divergence in chunks, against plain loops."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

from framework import UsageError
from framework.tasks.classification import ClassificationTrainer
from framework.tasks.target_scores import Teacher, score_targets
from samerun.tasks.distillation import ClassifierDistillationTrainer, DistillationTrainer
from tests.support import files
from tests.tasks.test_chunked_loss import CHUNK, IN_CHUNKS, INPUTS, TARGETS, WHOLE, WORDS, Model

FEATURES = torch.randn(21, 5, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(21) % 4


def network(outputs=4, seed=None):
    if seed is not None:
        torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, outputs))


def config(folder, targets=LABELS, outputs=4, teacher=None, **changes):
    if teacher is None:
        torch.save(network(outputs, seed=1).state_dict(), folder / "teacher.pt")
        teacher = {"name": network, "outputs": outputs, "pretrained": folder / "teacher.pt"}
    data = TensorDataset(FEATURES, targets)
    return {
        "out_dir": folder / "run",
        "model": {"name": "Linear", "in_features": 5, "out_features": outputs},
        "distillation": {"temperature": 3.0, "hard_weight": 0.25},
        "data": {"train": data, "evaluate": {"val": data}},
        "optim": {"name": "SGD", "lr": 0.5, "weight_decay": 0.0},
        "train": {
            "batch_size": 21,
            "micro_batch_size": 6,
            "iters": 3,
            "log_every": 1,
            "auxiliary_models": {"teacher": teacher},
        },
    } | changes


def kl(student, teacher, temperature, is_reverse=False, kind=torch.distributions.Categorical):
    pair = kind(logits=teacher / temperature), kind(logits=student / temperature)
    return torch.distributions.kl_divergence(*(reversed(pair) if is_reverse else pair))


WEIGHTS = [1.0, 5.0, 0.5, 2.0]
CLASSIFIERS = {
    "plain": (LABELS, 4, "CrossEntropyLoss", nn.CrossEntropyLoss()),
    "weighted, and most have no label": (
        LABELS.masked_fill(torch.arange(21) > 3, -1),
        4,
        {"name": "CrossEntropyLoss", "weight": WEIGHTS, "ignore_index": -1},
        nn.CrossEntropyLoss(torch.tensor(WEIGHTS), ignore_index=-1),
    ),
    "several labels": ((FEATURES[:, :3] > 0).float(), 3, "BCEWithLogitsLoss", nn.BCEWithLogitsLoss()),
    "one logit": ((FEATURES[:, :1] > 0).float(), 1, "BCEWithLogitsLoss", nn.BCEWithLogitsLoss()),
}


@pytest.mark.parametrize("direction", ["forward", "reverse"])
@pytest.mark.parametrize("case", CLASSIFIERS)
def test_a_classifier_trains_as_in_a_plain_loop(tmp_path, case, direction):
    targets, outputs, entry, criterion = CLASSIFIERS[case]
    configs = config(tmp_path, targets, outputs, criterion=entry)
    configs["distillation"]["divergence"] = direction
    trainer = ClassifierDistillationTrainer(configs)
    model, losses = copy.deepcopy(trainer.model), []
    optimizer, taught = torch.optim.SGD(model.parameters(), lr=0.5), network(outputs, 1).eval()(FEATURES).detach()
    kind = torch.distributions.Categorical if outputs == 4 else torch.distributions.Bernoulli

    def hard_and_soft():
        logits = model(FEATURES)
        return criterion(logits, targets), kl(logits, taught, 3, direction == "reverse", kind).mean()

    for _ in range(3):
        optimizer.zero_grad()
        hard, soft = hard_and_soft()
        (loss := 0.25 * hard + 0.75 * 9 * soft).backward()
        optimizer.step()
        losses.append(loss.item())
    trainer.train()
    assert list(files.curve(tmp_path / "run", "train/loss").values()) == pytest.approx(losses, rel=1e-4)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())
    last = files.summary(tmp_path / "run")["last"]
    assert [last["val/loss"], last["val/divergence"]] == pytest.approx([x.item() for x in hard_and_soft()], rel=1e-3)
    assert "val/accuracy" in last


def test_mixed_precision_changes_only_the_rounding(tmp_path):
    losses = []
    for precision in ("fp32", "bf16"):
        configs = config(tmp_path, out_dir=tmp_path / precision)
        configs["train"]["precision"] = precision
        ClassifierDistillationTrainer(configs).train()
        losses.append(list(files.curve(tmp_path / precision, "train/loss").values()))
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.02)


def test_the_teacher_sees_the_mixed_inputs(tmp_path):
    configs = config(tmp_path, classification={"mixup": 5.0})
    configs["train"] |= {"micro_batch_size": 21, "iters": 1}
    trainer, seen = ClassifierDistillationTrainer(configs), []
    model = copy.deepcopy(trainer.model)
    trainer.model.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]) if module.training else None)
    trainer.train()
    assert not set(seen[0][:, 0].tolist()) & set(FEATURES[:, 0].tolist())
    expected = kl(model(seen[0]), network(4, 1).eval()(seen[0]), 3).mean().item()
    assert files.curve(tmp_path / "run", "train/soft")[1] == pytest.approx(0.75 * 9 * expected, rel=1e-4)


def test_with_the_labels_alone_it_is_classification(tmp_path):
    configs = config(tmp_path, distillation={"hard_weight": 1})
    ClassifierDistillationTrainer(configs).train()
    del configs["distillation"], configs["train"]["auxiliary_models"]
    ClassificationTrainer(configs | {"out_dir": tmp_path / "plain"}).train()
    files.assert_same_state(tmp_path / "run", tmp_path / "plain")
    assert "val/divergence" in files.summary(tmp_path / "run")["last"]


def self_loading(file, new_head=False):
    (model := network()).load_state_dict(torch.load(file))
    if new_head:
        model[3] = nn.Linear(8, 4)
    return model


def test_a_teacher_with_random_weights_is_refused(tmp_path):
    file, body = tmp_path / "whole.pt", tmp_path / "body.pt"
    torch.save(network().state_dict(), file)
    torch.save(network()[:2].state_dict(), body)
    for teacher, names in [
        ({}, "weight, bias"),
        ({"name": network}, "0.weight"),
        ({"name": self_loading, "file": file, "new_head": True}, "3.weight, 3.bias"),
        ({"name": network, "pretrained": {"path": body, "strict": False}}, "3.weight, 3.bias"),
    ]:
        with pytest.raises(UsageError, match=f'random weights: {names}.*"pretrained"'):
            ClassifierDistillationTrainer(config(tmp_path, teacher=teacher))
        ClassifierDistillationTrainer(config(tmp_path, teacher=teacher, distillation={"check_teacher": False}))
    ClassifierDistillationTrainer(config(tmp_path, teacher={"name": self_loading, "file": file}))
    ClassifierDistillationTrainer(config(tmp_path, teacher={}, model={"name": network}, pretrained={"path": file}))


def test_a_subclass_may_load_its_teacher_by_itself(tmp_path):
    class Loading(ClassifierDistillationTrainer):
        def build_auxiliary_models(self):
            models = super().build_auxiliary_models()
            models["teacher"].load_state_dict(network(4, 1).state_dict())
            return models

    Loading(config(tmp_path, teacher={"name": network})).train()


def test_the_classes_are_those_of_the_teachers_run(tmp_path):
    np.save(tmp_path / "x.npy", FEATURES.numpy())
    np.save(tmp_path / "y.npy", np.array(["ant", "bee", "cat"] * 7))

    def on(*classes, **changes):
        data = {"name": "npy", "inputs": tmp_path / "x.npy", "targets": tmp_path / "y.npy", "classes": classes}
        return config(tmp_path, outputs=3, teacher={"pretrained": tmp_path / "big"}, data={"train": data}, **changes)

    first = on("ant", "bee", "cat", out_dir=tmp_path / "big")
    del first["distillation"], first["train"]["auxiliary_models"]
    ClassificationTrainer(first).train()
    ClassifierDistillationTrainer(on("ant", "bee", "cat"))
    with pytest.raises(UsageError, match="Class 1 is 'cat' in the data, and 'bee' to the teacher"):
        ClassifierDistillationTrainer(on("ant", "cat", "bee"))
    with pytest.raises(UsageError, match="4 classes, and the teacher 3"):
        ClassifierDistillationTrainer(on("ant", "bee", "cat", "dog"))
    ClassifierDistillationTrainer(on("ant", "cat", "bee", distillation={"check_teacher": False}))


def test_a_table_is_read_as_in_the_teachers_run(tmp_path):
    pytest.importorskip("pyarrow")
    (tmp_path / "rows.csv").write_text("a,b,c,d,e,y\n" + "1,2,3,4,5,ant\n1,2,3,4,5,bee\n1,2,3,4,5,-1\n" * 7)

    def on(inputs, **changes):
        data = {"name": "table", "path": tmp_path / "rows.csv", "inputs": list(inputs), "targets": "y"}
        return config(tmp_path, outputs=3, teacher={"pretrained": tmp_path / "big"}, data={"train": data}, **changes)

    first = on("abcde", out_dir=tmp_path / "big")
    del first["distillation"], first["train"]["auxiliary_models"]
    ClassificationTrainer(first).train()
    ClassifierDistillationTrainer(on("abcde"))
    with pytest.raises(UsageError, match="the teacher's run has them in another order"):
        ClassifierDistillationTrainer(on("edcba"))
    with pytest.raises(UsageError, match="-1 is one more class"):
        ClassifierDistillationTrainer(on("abcde", criterion={"name": "CrossEntropyLoss", "ignore_index": -1}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher": network(5, 1)}, r"logits have shape \(\d+, 5\), and the student's \(\d+, 4\)"),
        ({"teacher": nn.Sequential(network(4, 1), nn.Softmax(1))}, "like probabilities"),
        ({"train": {"batch_size": 4, "iters": 1}}, "There is no teacher"),
        ({"criterion": "MSELoss"}, "softens logits"),
        ({"criterion": lambda z, y: (z * y).mean(), "targets": FEATURES[:, :4]}, "one class or several"),
        ({"distillation": {"task": "language_model"}}, "is for 'classification'"),
        ({"distillation": {"temprature": 2}}, "temperature"),
    ],
)
def test_mistakes(tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        ClassifierDistillationTrainer(config(tmp_path, **changes)).train()


def test_the_kind_of_student_is_never_guessed(tmp_path):
    with pytest.raises(UsageError, match="what the student is"):
        DistillationTrainer.class_for({})
    with pytest.raises(UsageError, match="use ClassifierDistillationTrainer or"):
        DistillationTrainer(config(tmp_path))


# The divergence of language models.


def other(tail=lambda model, logits: logits, words=WORDS):
    model = Model(tail, words)
    for weight in model.parameters():
        weight.data += torch.randn_like(weight)
    return model.requires_grad_(False)


def ruled_out(model, logits):
    """More than a whole chunk."""
    return logits + torch.zeros(WORDS).index_fill(0, torch.arange(12, 36), -math.inf)


PAIRS = {
    **{name: (make, other) for name, make in (IN_CHUNKS | WHOLE).items() if name != "a list of logits"},
    "a whole teacher": (Model, lambda: other(lambda model, logits: logits.roll(1, -1))),
    "a teacher that is written to": (Model, lambda: other(lambda model, logits: logits.mul_(2))),
    "a wider teacher": (Model, lambda: other(words=WORDS + 20)),
    "a wider student": (lambda: Model(words=WORDS + 20), other),
    "a large offset": (Model, lambda: other(lambda model, logits: logits - 100)),
}


@pytest.mark.parametrize("chunk_size", [CHUNK, None])
@pytest.mark.parametrize("is_reverse", [False, True])
@pytest.mark.parametrize("pair", PAIRS)
def test_divergences_and_their_gradients_are_those_of_whole_logits(pair, is_reverse, chunk_size):
    (model, teacher), weights = (make() for make in PAIRS[pair]), torch.rand(TARGETS.shape)
    plain = PAIRS[pair][0]()
    plain.load_state_dict(model.state_dict())
    logits = plain(INPUTS)
    expected = kl(logits[..., :WORDS], teacher(INPUTS)[..., :WORDS], 1.5, is_reverse) * (TARGETS != -100)
    hard = functional.cross_entropy(logits.transpose(1, 2), TARGETS, reduction="sum")
    ((expected * weights).sum() + hard).backward()
    scores = score_targets(
        model, INPUTS, TARGETS, chunk_size=chunk_size, teacher=Teacher(teacher, 1.5, is_reverse, WORDS)
    )
    ((scores.divergences * weights).sum() + scores.cross_entropy).backward()
    torch.testing.assert_close((scores.divergences, scores.cross_entropy), (expected, hard), rtol=1e-4, atol=3e-5)
    gradients, wanted = ([weight.grad for weight in each.parameters()] for each in (model, plain))
    torch.testing.assert_close(gradients, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("chunk_size", [CHUNK, None])
@pytest.mark.parametrize("is_reverse", [False, True])
def test_tokens_that_both_models_rule_out_add_nothing(is_reverse, chunk_size):
    model, teacher, targets = Model(ruled_out), other(ruled_out), TARGETS.clamp(max=11)
    scores = score_targets(model, INPUTS, targets, chunk_size=chunk_size, teacher=Teacher(teacher, 1.0, is_reverse))
    kept = [*range(12), *range(36, WORDS)]
    expected = kl(model(INPUTS)[..., kept], teacher(INPUTS)[..., kept], 1, is_reverse) * (targets != -100)
    torch.testing.assert_close(scores.divergences, expected)
    gradients = [torch.autograd.grad(values.sum(), model.body.weight) for values in (scores.divergences, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and not result.is_meta:
            self.made.add(tuple(result.shape))
        return result


@pytest.mark.parametrize(("chunk_size", "holds_all"), [(CHUNK, False), (None, True)])
def test_neither_models_logits_are_ever_whole(chunk_size, holds_all):
    model, teacher = Model(), Teacher(other())
    with Shapes() as shapes:
        score_targets(model, INPUTS, TARGETS, chunk_size=chunk_size, teacher=teacher).divergences.sum().backward()
    assert any(math.prod(shape) >= TARGETS.numel() * WORDS for shape in shapes.made) == holds_all
