"""The task contrastive on tensors, against plain loops over the whole batch."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize, triplet_margin_loss

from framework import UsageError
from framework.tasks import info_nce
from framework.tasks.contrastive import ContrastiveTrainer
from framework.tasks.contrastive_batches import collate_columns
from framework.tasks.contrastive_roles import Roles
from tests.support import files, pairs


def plain_info_nce(anchors, *others, temperature=0.05):
    scores = normalize(anchors) @ normalize(torch.cat(others)).T / temperature
    return cross_entropy(scores, torch.arange(len(anchors)))


def assert_trains_as_a_plain_loop(trainer, loss, own=(), tolerance=1e-5):
    """Each step has the whole training set. `own` pairs the loop's other parameters with the trainer's."""
    model, losses = copy.deepcopy(trainer.model), []
    optimizer = torch.optim.SGD([*model.parameters(), *(theirs for theirs, _ in own)], lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        losses.append(loss(model, *(model(torch.stack(column)) for column in zip(*trainer.train_data, strict=True))))
        losses[-1].backward()
        optimizer.step()
    trainer.train()
    logged = list(files.curve(trainer.settings.out_dir, "train/loss").values())
    assert logged == pytest.approx([value.item() for value in losses], rel=tolerance)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict(), rtol=0, atol=tolerance)
    for theirs, ours in own:
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(("columns", "micro_batch_size"), [(2, 1), (2, None), (4, 3)])
def test_negatives_span_the_batch_however_it_is_cut(tmp_path, columns, micro_batch_size):
    configs = pairs.config(tmp_path, data__train__columns=columns, train__micro_batch_size=micro_batch_size)
    assert_trains_as_a_plain_loop(ContrastiveTrainer(configs), lambda _, *columns: plain_info_nce(*columns))


def test_both_ways_in_blocks_with_a_temperature_that_trains(tmp_path, monkeypatch):
    monkeypatch.setattr(info_nce, "MOST_SCORES", 60)
    options = {"symmetric": True, "learn_temperature": True, "temperature": 0.2}
    trainer, log = ContrastiveTrainer(pairs.config(tmp_path, contrastive=options)), nn.Parameter(torch.zeros(()))

    def loss(_, left, right):
        return sum(plain_info_nce(*pair, temperature=0.2 * log.exp()) for pair in ((left, right), (right, left))) / 2

    assert_trains_as_a_plain_loop(trainer, loss, [(log, trainer.criterion.log_factor)])
    first, second = files.curve(tmp_path, "train/temperature").values()
    assert first == pytest.approx(0.2) != second


def test_a_loss_from_the_config(tmp_path):
    changes = {"contrastive__loss": {"name": "TripletMarginLoss", "margin": 2.0}, "data__train__columns": 3}
    trainer = ContrastiveTrainer(pairs.config(tmp_path, data__evaluate__val__columns=3, **changes))
    assert_trains_as_a_plain_loop(trainer, lambda _, *columns: triplet_margin_loss(*columns, margin=2.0))


def test_the_parameters_of_a_loss_train(tmp_path):
    trainer, loss = ContrastiveTrainer(pairs.config(tmp_path, contrastive__loss=pairs.SigmoidLoss)), pairs.SigmoidLoss()
    own = list(zip(loss.parameters(), trainer.criterion.parameters(), strict=True))
    assert_trains_as_a_plain_loop(trainer, lambda _, *columns: loss(*columns), own)


def test_the_models_parameters_that_the_loss_uses_train(tmp_path):
    trainer = pairs.WithModelsBias(pairs.config(tmp_path / "bias"))
    assert_trains_as_a_plain_loop(trainer, lambda model, *both: pairs.sigmoid_loss(*both, model.scale, model.bias))
    assert_trains_as_a_plain_loop(
        pairs.WithModelsLayer(pairs.config(tmp_path / "layer")),  # which the embeddings pass through too
        lambda model, left, right: (model.blocks[1](left.repeat(1, 2)[:, :8]) - right).square().mean(),
    )


def test_named_terms_are_logged_and_added(tmp_path):
    assert_trains_as_a_plain_loop(
        pairs.WithModelsScale(pairs.config(tmp_path)),
        lambda model, left, right: pairs.sigmoid_loss(left, right, model.scale, -1) + left.square().mean(),
    )
    assert {"train/sigmoid", "train/size"} <= set().union(*files.rows(tmp_path))


class WithOwnTerm(ContrastiveTrainer):
    def compute_loss(self, batch):
        return {
            "contrastive": super().compute_loss(batch)["loss"],
            "size": self.model(batch.columns[0]).square().mean(),
        }


def test_a_subclass_adds_a_term_for_each_sample(tmp_path):
    trainer = WithOwnTerm(pairs.config(tmp_path))
    assert_trains_as_a_plain_loop(trainer, lambda _, left, right: plain_info_nce(left, right) + left.square().mean())


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 2e-2), ("fp16", 3e-3)])
def test_mixed_precision(tmp_path, precision, tolerance):
    trainer = ContrastiveTrainer(pairs.config(tmp_path, train__precision=precision, contrastive__temperature=1.0))
    first = copy.deepcopy(trainer.model.state_dict())
    assert_trains_as_a_plain_loop(trainer, lambda _, *both: plain_info_nce(*both, temperature=1), tolerance=tolerance)
    assert (first["blocks.1.weight"] - trainer.model.blocks[1].weight).abs().max() > 0.01


class Watching(ContrastiveTrainer):
    transient = ("calls",)

    def before_training(self):
        self.calls = []

    def encode(self, inputs, column):
        if self.model.training and torch.is_grad_enabled():
            self.calls.append((inputs, torch.get_rng_state()))
        return super().encode(inputs, column)


def test_dropout_repeats_and_batch_norm_moves_once(tmp_path):
    trainer = Watching(pairs.config(tmp_path, model__dropout=0.5, model__norm=True, train__iters=1, eval=False))
    model, statistics, embeddings = copy.deepcopy(trainer.model), [], []
    trainer.train()
    for inputs, generator in trainer.calls[-10:]:
        torch.set_rng_state(generator)
        embeddings.append(model(inputs))
        statistics.append(copy.deepcopy(dict(model.named_buffers())))
    (loss := plain_info_nce(torch.cat(embeddings[::2]), torch.cat(embeddings[1::2]))).backward()
    assert files.curve(tmp_path, "train/loss")[1] == pytest.approx(loss.item())
    torch.testing.assert_close(trainer.model.blocks[0].weight, (w := model.blocks[0].weight) - 0.1 * w.grad)
    torch.testing.assert_close(dict(trainer.model.named_buffers()), statistics[1])  # the first micro-batch's columns


def saved_bytes(function):
    """The most that autograd holds at once."""
    held, most = [0], [0]

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            held[0] += tensor.nbytes
            most[0] = max(most[0], held[0])

        def __del__(self):
            held[0] -= self.tensor.nbytes

    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        function()
    return most[0]


def test_memory_follows_the_micro_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(info_nce, "MOST_SCORES", 2**14)

    def peak(batch_size, micro_batch_size):
        model = nn.Sequential(nn.Linear(6, 2048), nn.Tanh(), nn.Linear(2048, 4))
        sizes = {"batch_size": batch_size, "micro_batch_size": micro_batch_size, "iters": 1}
        changes = {"model": model, "train": sizes, "data__train__size": batch_size, "eval": False}
        return saved_bytes(ContrastiveTrainer(pairs.config(tmp_path / str(sizes), **changes)).train)

    assert peak(1024, 32) < 1.1 * peak(64, 32) < 0.6 * peak(64, 64)


class Towers(ContrastiveTrainer):
    def build_model(self):
        return nn.ModuleList(nn.Embedding(9, 3) for _ in range(2))

    def encode(self, inputs, column):
        return normalize(self.model[min(column, 1)](inputs))


@pytest.mark.parametrize("masks", [True, False])
def test_what_the_batch_shows_to_match_is_no_negative(tmp_path, monkeypatch, masks):
    monkeypatch.setattr(info_nce, "MOST_SCORES", 48)
    rows = [(0, 1, 4), (0, 2, 0), (1, 2, 1), (2, 3, 3), (3, 0, 1), (4, 5, 6)]  # a user, an item, and another item
    sizes = {"batch_size": 6, "micro_batch_size": 3, "iters": 1}  # as many as an embedding has numbers
    options = {"mask_duplicates": masks, "symmetric": True}
    trainer = Towers(pairs.config(tmp_path, data={"train": rows}, train=sizes, contrastive=options, eval={}))
    scores = normalize(trainer.model[0].weight.detach()) @ normalize(trainer.model[1].weight.detach()).T / 0.05
    liked, total = {row[:2] for row in rows} if masks else set(), 0
    for n, (user, item, _) in enumerate(rows):
        others = [*rows[:n], *rows[n + 1 :]]
        items = [i for i in [row[1] for row in others] + [row[2] for row in rows] if (user, i) not in liked]
        users = [row[0] for row in others if (row[0], item) not in liked]
        total -= scores[user, [item, *items]].log_softmax(0)[0] + scores[[user, *users], item].log_softmax(0)[0]
    trainer.train()
    assert files.curve(tmp_path, "train/loss")[1] == pytest.approx(total.item() / 12, rel=1e-5)


@pytest.mark.parametrize("changes", [{}, {"train__batch_size": 4, "contrastive__temperature": 1.0}])
def test_the_loss_of_an_evaluation_is_of_the_model_alone(tmp_path, changes):
    trainer = ContrastiveTrainer(pairs.config(tmp_path, eval__batch_size=1, **changes))
    left, right = (trainer.model(torch.stack(column)) for column in zip(*trainer.eval_data["val"], strict=True))
    scores = normalize(left) @ normalize(right).T
    ranks = (scores >= scores.diag()[:, None]).sum(1)
    loss, found = 1 - ((ranks <= 10) / (ranks + 1).log2()).mean(), ranks == 1
    metrics = trainer.evaluate()
    assert (metrics["val/loss"], metrics["val/recall@1"]) == pytest.approx((loss.item(), found.float().mean().item()))
    nn.init.constant_(trainer.model.blocks[1].bias, math.nan)
    assert math.isnan(trainer.evaluate()["val/recall@10"])


def test_equal_tensors_are_one_candidate_and_a_tie_is_no_hit(tmp_path):
    documents = [row[0] for row in pairs.views(12)]
    rows = [(document + 1e-3 * n, document) for n in range(3) for document in documents]
    trainer = ContrastiveTrainer(pairs.config(tmp_path, data__evaluate__val=rows))
    assert trainer.evaluate()["val/recall@1"] == 1
    for bias in (1.0, 0.0):
        nn.init.zeros_(trainer.model.blocks[1].weight), nn.init.constant_(trainer.model.blocks[1].bias, bias)
        assert trainer.evaluate()["val/recall@10"] == 0


def test_columns_have_the_order_of_their_names_in_the_training_set(tmp_path):
    rows = [{"title": title, "body": body} for title, body in pairs.views(14)]
    turned = [dict(reversed(row.items())) for row in rows]
    data = {"train": rows[:7] + turned[7:], "evaluate": {"val": turned}}
    for mode in ("train", "eval"):
        trainer = ContrastiveTrainer(pairs.config(tmp_path, data=data, trainer_mode=mode))
        anchors, _ = trainer.collate([turned[0], rows[1]])
        assert torch.equal(anchors, torch.stack([rows[0]["title"], rows[1]["title"]]))


def test_a_step_with_one_bad_sample_is_skipped(tmp_path):
    rows = [*pairs.views(27), (torch.full((6,), math.nan), torch.zeros(6))]
    trainer = ContrastiveTrainer(pairs.config(tmp_path, data__train=rows, train__on_nonfinite="skip"))
    first = trainer.model.blocks[0].weight.clone()
    trainer.train()
    assert 0 < (trainer.model.blocks[0].weight - first).abs().max() < math.inf


@pytest.mark.parametrize(
    ("names", "given", "expected"),
    [
        ("sentence1 sentence2", None, "sentence1 sentence2"),
        ("anchor negative positive", None, "anchor positive negative"),
        ("answer question neg_1 hard_negative_2", None, "question answer neg_1 hard_negative_2"),
        ("id text", ["text", "text"], "text text"),
        ("sentence1 sentence2 label", None, None),
        ("query passage url", None, None),
        ("doc_id text", None, None),
    ],
)
def test_columns_are_found_by_their_names_or_refused(names, given, expected):
    sample = {name: float(n) for n, name in enumerate(names.split())}
    if expected is None:
        with pytest.raises(UsageError, match=r"in contrastive\.columns"):
            collate_columns([sample], Roles(given), None, False, "train")
    else:
        columns = collate_columns([sample], Roles(given), None, False, "train")
        assert [column.item() for column in columns] == [sample[name] for name in expected.split()]


MIXED = {"name": "AdamW", "groups": [{"match": "blocks.1.weight", "optimizer": "Muon"}]}


class WithLooseParameter(ContrastiveTrainer):
    scale = nn.Parameter(torch.ones(()))

    def batch_loss(self, embeddings, ids):
        return pairs.sigmoid_loss(*embeddings, self.scale, 0)


class WithInputsChanged(ContrastiveTrainer):
    def encode(self, inputs, column):
        return self.model(inputs.add_(0.1))


@pytest.mark.parametrize(
    ("trainer", "changes", "message"),
    [
        (WithLooseParameter, {}, "would not be trained"),
        (WithInputsChanged, {}, "encoded twice"),
        (ContrastiveTrainer, {"optim": MIXED, "contrastive__learn_temperature": True}, "none of which is theirs"),
        (ContrastiveTrainer, {"optim": {"name": "LBFGS"}}, "Choose another optimizer"),
        (ContrastiveTrainer, {"contrastive": {"loss": "MSELoss", "temperature": 0.1}}, "temperature is for InfoNCE"),
        (ContrastiveTrainer, {"contrastive": {"temprature": 0.1}}, "Did you mean"),
        (ContrastiveTrainer, {"data__train__columns": 1}, "an anchor and a positive"),
        (ContrastiveTrainer, {"data__train": [("a", "b")] * 14}, r"contrastive\.tokenizer"),
        (ContrastiveTrainer, {"data__train": [(torch.ones(6), None)] * 14}, "an empty column"),
        (ContrastiveTrainer, {"data__train": [(torch.ones(6), " ")] * 14}, "an empty column"),
        (ContrastiveTrainer, {"train": {"batch_size": 1, "iters": 1}}, "no negatives"),
        (ContrastiveTrainer, {"data__train": [(torch.ones(6), ["a"])] * 14}, "a column of its own"),
        (ContrastiveTrainer, {"data__train": [(torch.ones(2, 6),) * 2] * 14}, "not one vector for each sample"),
    ],
)
def test_refusals(tmp_path, trainer, changes, message):
    with pytest.raises(UsageError, match=message):
        trainer(pairs.config(tmp_path, **changes)).train()
