"""What the user asked for works as in a plain loop, or stops the run. Its harmless neighbours go on."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from samerun import Callback, UsageError
from samerun.tasks.language_model import LanguageModelTrainer
from tests.support import files
from tests.support.groups import in_group
from tests.support.natural import Plain, train

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")


def having(base=Plain, **members):
    return type("Mine", (base,), members)


def swap_optimizer(self):
    self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)


def swap_model(self):
    self.model = nn.Linear(6, 1)


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"after_step": swap_optimizer}, "self.optimizer was assigned"),
        ({"before_training": swap_optimizer}, "self.optimizer was assigned"),
        ({"after_step": swap_model}, "self.model was assigned"),
        ({"phases": lambda self: ["policy", "policy"]}, "has phases.*Return a dict"),
        ({"on_train_epoch_end": lambda self: None}, r"Nothing calls Mine.on_train_epoch_end.*is_due"),
        ({"validation_step": lambda self, batch: None}, "Nothing calls Mine.validation_step.* into eval_step"),
        ({"after_epoch": lambda self: None}, "Nothing calls Mine.after_epoch"),
        ({"loss_count": lambda self, batch: {"los": 3}}, "loss_count counts 'los'"),
        ({"compute_loss": lambda self, batch: self.model(batch).mean().detach()}, "No parameter has got a gradient"),
    ],
)
def test_it_is_refused(tmp_path, members, words):
    with pytest.raises(UsageError, match=words):
        train(tmp_path, having(**members))


def test_a_hook_that_the_users_own_code_calls_is_fine(tmp_path):
    class Relaying(Callback):
        def after_step(self, trainer):
            trainer.on_train_epoch_end()
            getattr(self, f"on_{trainer.configs['event']}")()

        def on_tick(self):
            pass

    train(tmp_path, having(on_train_epoch_end=lambda self: None), event="tick", train={"callbacks": [Relaying]})
    assert files.summary(tmp_path)["status"] == "finished"


def test_several_turns_of_one_optimizer_log_their_mean(tmp_path):
    class Twice(Plain):
        updates = 0

        def build_optimizer(self):
            return {"policy": torch.optim.SGD(self.model.parameters(), 0.0)}

        def phases(self):
            return ["policy", "policy"]

        def compute_loss(self, batch):
            return self.model(batch).sum() * 0 + 1 + 2 * (self.updates % 2)

        def before_update(self):
            self.updates += 1

    assert train(tmp_path, Twice).updates == 20 and set(files.curve(tmp_path, "train/loss").values()) == {2.0}


TERMS = {
    "the same": (lambda a, b: {"loss": a, "fit": a}, True),
    "a weighted sum": (lambda a, b: {"fit": a, "size": b, "all": a + 0.1 * b}, True),
    "a sum by Python": (lambda a, b: {"fit": a, "size": b, "all": sum([a, b]) / 2}, True),
    "parts for the log": (lambda a, b: {"total_loss": a + b, "fit": a.detach()}, True),
    "a metric": (lambda a, b: {"loss": a, "accuracy": 0.5}, True),
    "two terms": (lambda a, b: {"loss": a, "size": b}, False),
    "a term with no items": (lambda a, b: {"loss": a, "masks": torch.tensor(0.0)}, False),
    "a function of a term": (lambda a, b: {"fit": a, "barrier": (a - 1).square() * b}, False),
}


@pytest.mark.oldest
@pytest.mark.parametrize("name", TERMS)
def test_terms_that_include_their_total(tmp_path, name):
    combine, is_refused = TERMS[name]

    class Mine(Plain):
        def compute_loss(self, batch):
            return combine(super().compute_loss(batch), self.model[0].weight.square().mean())

    if is_refused:
        with pytest.raises(UsageError, match="optimises the sum of all the terms"):
            train(tmp_path, Mine)
    else:
        assert train(tmp_path, Mine).num_iterations == 10


LOSSES = {
    "mse": (lambda out, y: functional.mse_loss(out, y), True),
    "l1": (lambda out, y: functional.l1_loss(out, y), True),
    "huber": (lambda out, y: functional.smooth_l1_loss(out, y), True),
    "by hand": (lambda out, y: ((out - y) ** 2).mean().sqrt(), True),
    "the other way": (lambda out, y: (y - out).abs().mean(), True),
    "matched": (lambda out, y: functional.mse_loss(out, y[:, None]), False),
    "all pairs on purpose": (lambda out, y: (out[:, 0, None] - y).abs().mean(), False),
    "a kernel": (lambda out, y: -(-(out - y).square()).exp().mean(), False),
    "one target for all": (lambda out, y: functional.mse_loss(out, y.mean()), False),
}


@pytest.mark.oldest
@pytest.mark.parametrize("column", [0, slice(1)], ids=["flat", "flattened"])
@pytest.mark.parametrize("name", LOSSES)
def test_targets_that_broadcast(tmp_path, name, column):
    loss, is_refused = LOSSES[name]
    mine = having(
        build_train_data=lambda self: [(x, 3 * x[column]) for x in torch.randn(32, 6)],
        compute_loss=lambda self, batch: loss(self.model(batch[0]), batch[1].flatten()),
    )
    if is_refused:
        with pytest.raises(UsageError, match=r"outputs of shape \(N, 1\) with targets of shape \(N,\)"):
            train(tmp_path, mine)
    else:
        assert train(tmp_path, mine).num_iterations == 10


class BySequence(LanguageModelTrainer):
    def build_model(self):
        return nn.Embedding(2, 2)

    def build_train_data(self):
        return [torch.ones(2).long(), torch.ones(100).long()]

    def compute_loss(self, batch):
        return ((batch[1] >= 0).sum(1) < 10).float().mean() + 0 * self.model.weight.sum()


def test_a_loss_of_ones_own_does_not_inherit_a_tasks_count(tmp_path):
    class Extending(LanguageModelTrainer):
        build_model, build_train_data = BySequence.build_model, BySequence.build_train_data

        def compute_loss(self, batch):
            return 2 * super().compute_loss(batch)

    steps = {"batch_size": 2, "micro_batch_size": 1}
    with pytest.raises(UsageError, match=r"inherits LanguageModelTrainer.loss_count"):
        train(tmp_path / "refused", BySequence, train=steps)
    train(tmp_path / "mended", having(BySequence, loss_count=lambda self, batch: None), train=steps)
    assert files.curve(tmp_path / "mended", "train/loss")[1] == 0.5
    train(tmp_path / "extending", Extending, train=steps)


class Queue(nn.Linear):
    def __init__(self, gather=lambda keys: keys):
        super().__init__(6, 6)
        self.gather = gather
        self.register_buffer("queue", torch.zeros(80))
        self.register_buffer("end", torch.tensor(0))

    def forward(self, x):
        keys = self.gather(x[:, 0])
        self.queue.data[int(self.end) : int(self.end) + len(keys)] = keys
        self.end += len(keys)
        return super().forward(x)


def queue(folder, **steps):
    try:
        train(folder, having(build_model=lambda self: Queue()), train=steps)
    except UsageError as error:
        return str(error)


def gathered_queue(folder):
    mine = having(build_model=lambda self: Queue(self.all_gather), loss_spans_batch=True)
    return int(train(folder, mine).model.queue.count_nonzero())


def test_a_buffer_that_collects_data(tmp_path):
    assert queue(tmp_path / "whole") is None and files.load(tmp_path / "whole")["model"]["queue"].all()
    messages = [queue(tmp_path / "accumulated", micro_batch_size=4), *in_group(2, queue, tmp_path / "ranks")]
    assert all("writes its own values to the buffer queue," in message for message in messages)
    assert in_group(2, gathered_queue, tmp_path / "gathered") == [80, 80]


def test_layers_that_keep_statistics_are_no_such_buffers(tmp_path):
    class FirstBatch(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("shift", torch.zeros(6))

        def forward(self, x):
            if not self.shift.any():
                self.shift.copy_(x.detach().mean(0))
            return x - self.shift

    def build_model(self):
        spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))
        return nn.Sequential(FirstBatch(), spectral, torch.ao.quantization.FakeQuantize(), nn.BatchNorm1d(6))

    assert train(tmp_path, having(build_model=build_model), train={"micro_batch_size": 2}).num_iterations == 10


def test_a_line_search_sees_a_float64_loss(tmp_path):
    seen, computed = [], []

    class Watching(torch.optim.LBFGS):
        def step(self, closure):
            return super().step(lambda: seen.append(closure().item()) or seen[-1])

    class Precise(Plain):
        def build_model(self):
            return nn.Linear(6, 1).double()

        def build_optimizer(self):
            return Watching(self.model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

        def compute_loss(self, batch):
            computed.append(loss := super().compute_loss(batch.double()))
            return loss

    train(tmp_path, Precise, train={"iters": 1})
    assert seen == [loss.item() for loss in computed[1:]]


@pytest.fixture(scope="module")
def load_bert(tmp_path_factory):
    transformers, folder = pytest.importorskip("transformers"), tmp_path_factory.mktemp("bert")
    sizes = {
        "vocab_size": 8,
        "hidden_size": 6,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 6,
    }
    transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(folder)
    return lambda: transformers.BertModel.from_pretrained(folder)


def test_a_pretrained_part_trains_in_train_mode_and_a_frozen_one_does_not(tmp_path, load_bert):
    class Distilling(Plain):
        def build_model(self):
            return nn.ModuleDict({"student": load_bert(), "teacher": load_bert().requires_grad_(False)})

        def compute_loss(self, batch):
            return sum(part(inputs_embeds=batch[:, None]).pooler_output.mean() for part in self.model.values())

    model = train(tmp_path, Distilling).model
    assert all(m.training for m in model.student.modules()) and not any(m.training for m in model.teacher.modules())


@pytest.mark.parametrize("student_trains", [False, True])
def test_where_one_may_be_a_teacher_none_is_switched(tmp_path, load_bert, student_trains):
    class Distilling(Plain):
        def build_model(self):
            return nn.ModuleDict({"teacher": load_bert(), "student": load_bert().train(student_trains)})

        def compute_loss(self, batch):
            with torch.no_grad():
                target = self.model.teacher(inputs_embeds=batch[:, None]).pooler_output
            return (self.model.student(inputs_embeds=batch[:, None]).pooler_output - target).square().mean()

    if student_trains:
        assert not train(tmp_path, Distilling).model.teacher.training
    else:
        with pytest.raises(UsageError, match=r"self.model.student is a pretrained model that trains in eval mode"):
            train(tmp_path, Distilling)
