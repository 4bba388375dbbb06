"""The loss that never holds all the logits, against the one that a plain loop computes from them."""

import logging
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from framework import UsageError
from framework.replay.watching import StepWatch
from framework.tasks.language_model import LanguageModelTrainer, target_log_probs
from framework.tasks.target_scores import score_targets
from tests.support import files
from trainers.transformer import Transformer

pytestmark = pytest.mark.oldest

WORDS, CHUNK = 50, 16  # the last chunk is short
IDS = torch.randint(WORDS, (3, 7), generator=torch.Generator().manual_seed(0))
INPUTS, TARGETS = IDS[:, :-1], IDS[:, 1:].where(torch.arange(18).view(3, 6) % 5 > 0, -100)


class Model(nn.Module):
    def __init__(self, tail=lambda model, logits: logits, words=WORDS, is_tied=True):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.body, self.head = nn.Embedding(words, 8), nn.Linear(8, 8), nn.Linear(8, words)
        self.scale, self.bias = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.randn(words))
        self.tail = tail
        if is_tied:
            self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.tail(self, self.head(self.body(self.embedding(ids)).tanh()))


class Product(Model):
    def __init__(self):
        super().__init__()
        del self.head

    def forward(self, ids):
        return self.body(self.embedding(ids)) @ self.embedding.weight.T


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def written_through_a_view(model, logits):
    scaled = logits * 2
    scaled.view(-1, WORDS)[:, 3] = 0
    return scaled + logits


def written_later(model, logits):
    column = logits[..., 3]
    flat = logits.flatten(0, 1)
    column.zero_()
    return flat.view(3, 6, WORDS) * 2


def written_unseen(model, logits):
    logits.data.mul_(2)
    return logits


def with_gradient_hook(model, logits):
    logits.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
    return logits


def without_gradient(model, logits):
    with torch.no_grad():
        constant = logits * 3
    return logits + constant


def hooked(hook):
    model = Model()
    model.head.register_forward_pre_hook(lambda head, inputs: inputs[0] * 3)
    model.head.register_forward_hook(hook)
    return model


def with_backward_hook():
    model = Model()
    model.head.register_full_backward_hook(lambda head, of_inputs, of_outputs: (of_inputs[0] * 2,))
    return model


def frozen(*names):
    model = Model(is_tied=False)
    for name in names:
        model.get_submodule(name).requires_grad_(False)
    return model


IN_CHUNKS = {
    "tied, with a bias": Model,
    "soft-capped": lambda: Model(lambda model, logits: 2 * torch.tanh(logits.float() / 2)),
    "learnt scale and bias": lambda: Model(lambda model, logits: (1 - logits * model.scale + model.bias).contiguous()),
    "frozen head": lambda: frozen("head"),
    "frozen body": lambda: frozen("embedding", "body"),
    "hooks that scale": lambda: hooked(lambda head, inputs, logits: logits / 4),
    "functional.linear": lambda: Transformer(WORDS, 6, 1, 2, 8),
    "a product": Product,
}
WHOLE = {
    "a hook that mixes tokens": lambda: hooked(lambda head, inputs, logits: logits / logits.norm(dim=-1, keepdim=True)),
    "a backward hook": with_backward_hook,
    "a gradient hook": lambda: Model(with_gradient_hook),
    "a Function": lambda: Model(lambda model, logits: Doubled.apply(logits)),
    "a write": lambda: Model(written_through_a_view),
    "a later write": lambda: Model(written_later),
    "a write through data": lambda: Model(written_unseen),
    "no_grad": lambda: Model(without_gradient),
    "a list of logits": lambda: Model(lambda model, logits: torch.cat([logits, logits], dim=-1)),
    "another order": lambda: Model(lambda model, logits: logits[..., torch.arange(WORDS).flip(0)]),
}


def plain_scores(model):
    logits = model(INPUTS).float()
    log_probs = -functional.cross_entropy(logits.transpose(1, 2), TARGETS, reduction="none")
    return log_probs, logits.logsumexp(-1) * (TARGETS >= 0)


def with_gradients(model, log_probs, normalizers):
    """Each target has a weight of its own, as in a policy gradient."""
    loss = (log_probs * torch.linspace(-1, 2, 18).view(3, 6)).sum() + normalizers.square().sum() / 10
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return log_probs, normalizers, torch.autograd.grad(loss, trained, allow_unused=True)


@pytest.mark.parametrize("name", IN_CHUNKS | WHOLE)
def test_scores_and_gradients_are_the_plain_ones(name):
    model = (IN_CHUNKS | WHOLE)[name]()
    scores = score_targets(model, INPUTS, TARGETS, chunk_size=CHUNK, with_normalizers=True)
    assert (scores.why_whole is None) == (name in IN_CHUNKS), scores.why_whole
    torch.testing.assert_close(with_gradients(model, *scores[:2]), with_gradients(model, *plain_scores(model)))
    assert not any("forward" in vars(module) for module in model.modules())


def test_in_mixed_precision_the_logits_are_rounded_as_the_models_own():
    model = IN_CHUNKS["soft-capped"]()
    with torch.autocast("cpu", torch.bfloat16):
        scores, plain = score_targets(model, INPUTS, TARGETS, chunk_size=CHUNK), plain_scores(model)
    assert scores.why_whole is None
    torch.testing.assert_close(scores.log_probs, plain[0])
    assert not torch.allclose(scores.log_probs, plain_scores(model)[0], rtol=1e-4)
    torch.testing.assert_close(with_gradients(model, *scores[:2]), with_gradients(model, *plain), rtol=0.02, atol=0.05)


def test_a_gradient_of_the_gradient():
    def of_penalty(log_probs):
        (gradient,) = torch.autograd.grad(log_probs.sum(), model.body.weight, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), list(model.parameters()))

    model = IN_CHUNKS["learnt scale and bias"]()
    chunked = score_targets(model, INPUTS, TARGETS, chunk_size=CHUNK).log_probs
    torch.testing.assert_close(of_penalty(chunked), of_penalty(plain_scores(model)[0]), rtol=1e-4, atol=1e-3)


def test_logits_that_a_hook_keeps_are_those_of_the_call():
    kept = []
    model = hooked(lambda head, inputs, logits: kept.append(logits))
    model(INPUTS)
    assert score_targets(model, INPUTS, TARGETS, chunk_size=CHUNK).why_whole is None
    nn.init.zeros_(model.head.weight)
    torch.testing.assert_close(kept[1].detach(), kept[0].detach())


def test_a_hook_that_only_watches_changes_no_bit():
    model, seen = IN_CHUNKS["soft-capped"](), []
    unwatched = with_gradients(model, *score_targets(model, INPUTS, TARGETS, chunk_size=CHUNK)[:2])
    model.head.register_forward_hook(lambda head, inputs, logits: seen.append(logits.detach().abs().max()))
    with StepWatch(model).watching():  # as in a replay
        scores = score_targets(model, INPUTS, TARGETS, chunk_size=CHUNK)
    torch.testing.assert_close(with_gradients(model, *scores[:2]), unwatched, rtol=0, atol=0)
    with torch.inference_mode():
        torch.testing.assert_close(target_log_probs(model, INPUTS, TARGETS, chunk_size=CHUNK), unwatched[0])
    model(INPUTS)
    assert "one of its hooks" in scores.why_whole and seen[0] == seen[2]


def test_the_one_use_that_would_give_a_wrong_gradient_is_refused():
    def tail(model, logits):
        logits[..., 0] = 0
        return Doubled.apply(logits)

    with pytest.raises(UsageError, match=r"Set language_model\.chunked_loss to False"):
        target_log_probs(Model(tail), INPUTS, TARGETS, chunk_size=CHUNK).sum().backward()


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made in here had at one time. Reading a value would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.bytes, self.operations, self._sizes = 0, set(), weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.operations.add(operation.overloadpacket.__name__)
        if type(result) is torch.Tensor and not result.is_meta:
            self._sizes[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.bytes = max(self.bytes, sum(self._sizes.values()))
        return result


def test_a_large_vocabulary_needs_a_fraction_of_its_logits_and_reads_no_value():
    model = Model(lambda model, logits: 30 * torch.tanh(logits / 30), words=65_536)
    ids = torch.randint(65_536, (2, 129))
    with Peak() as chunked:
        target_log_probs(model, ids[:, :-1], ids[:, 1:]).sum().backward()
    with Peak() as plain:
        functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
    assert chunked.bytes < 0.3 * (256 * 65_536 * 4) and plain.bytes > 3 * (256 * 65_536 * 4)
    assert chunked.operations.isdisjoint({"_local_scalar_dense", "nonzero", "index", "masked_select", "equal"})


def config(folder, model=None, **section):
    samples = IDS.tolist()
    return {
        "out_dir": str(folder),
        "model": model or Model(),
        "data": {"train": samples, "evaluate": {"val": samples}},
        "optim": {"name": "SGD", "lr": 0.1},
        "train": {"batch_size": 3, "micro_batch_size": 2, "iters": 3, "log_every": 1},
        "language_model": {"chunk_size": CHUNK} | section,
    }


@pytest.mark.parametrize(
    ("model", "section", "said"),
    [
        (Model, {}, "in chunks of 16 tokens"),
        (Model, {"chunked_loss": False}, "because language_model.chunked_loss is off"),
        (Model, {"chunk_size": None}, "because the vocabulary of 50 fits into one chunk"),
        (WHOLE["a hook that mixes tokens"], {}, "because the model or one of its hooks calls norm on them"),
    ],
)
def test_the_z_loss_trains_and_stays_out_of_the_evaluation(tmp_path, caplog, model, section, said):
    with caplog.at_level(logging.INFO):
        LanguageModelTrainer(config(tmp_path, model(), z_loss=0.1, **section)).train()
    assert [said in line for line in caplog.messages if line.startswith("The loss ")] == [True]
    plain, rows = model(), []
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for _ in range(4):
        logits = plain(INPUTS).flatten(0, 1)
        entropy, z = functional.cross_entropy(logits, IDS[:, 1:].flatten()), 0.1 * logits.logsumexp(1).square().mean()
        rows.append([entropy.item(), z.item()])
        optimizer.zero_grad()
        (entropy + z).backward()
        optimizer.step()
    assert list(files.curve(tmp_path, "train/loss").values()) == pytest.approx(list(map(sum, rows[:3])), rel=1e-5)
    assert list(files.curve(tmp_path, "train/z_loss").values()) == pytest.approx([z for _, z in rows[:3]], rel=1e-5)
    last = files.summary(tmp_path)["last"]
    assert [last["val/loss"], last["val/z_loss"]] == pytest.approx(rows[3], rel=1e-5)
    assert last["val/perplexity"] == pytest.approx(torch.tensor(rows[3][0]).exp().item(), rel=1e-4)
    assert not files.load(tmp_path)["attributes"]["shared"]


@pytest.mark.parametrize(
    ("options", "is_chunked"), [({}, True), ({"modules": ["body", "head"]}, True), ({"fullgraph": True}, False)]
)
def test_a_compiled_model_is_compiled_once(tmp_path, caplog, options, is_chunked):
    graphs, counts = [], []

    class Counting(LanguageModelTrainer):
        def after_step(self):
            counts.append(len(graphs))

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    configs = config(tmp_path / "compiled", IN_CHUNKS["soft-capped"]())
    configs["train"]["compile"] = {"backend": backend, **options}
    with caplog.at_level(logging.INFO):
        Counting(configs).train()
    assert ("all the logits" not in caplog.text) == is_chunked
    assert counts[0] == counts[-1] and any("linear" in graph.code or "body" in graph.code for graph in graphs)
    assert not is_chunked or len(graphs) == 2  # the layers for each size of micro-batch, and none for the logits
    LanguageModelTrainer(config(tmp_path / "plain", IN_CHUNKS["soft-capped"](), chunked_loss=False)).train()
    torch.testing.assert_close(*(files.load(tmp_path / name)["model"] for name in ("compiled", "plain")))
