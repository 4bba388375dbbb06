"""Answers are drawn from the very distribution that the loss scores, and follow from their seeds."""

import pytest
import torch
from scipy import stats
from torch import nn

from framework.tasks import sampling
from framework.tasks.answer_scores import answer_log_probs
from framework.tasks.sampling import Sampling, sample_answers
from framework.tasks.token_batches import TokenSample, inputs_and_targets
from tests.tasks.test_architectures import ARCHITECTURES, save_tiny
from trainers.transformer import Transformer

transformers = pytest.importorskip("transformers")

CPU, PROMPTS = torch.device("cpu"), [[5, 6, 7, 8, 9, 10, 11], [12, 13], [14, 15, 16, 17]]
CAUSAL = [name for name, (kind, _) in ARCHITECTURES.items() if kind == "CausalLM"]


class Fixed(nn.Module):
    def __init__(self, logits):
        super().__init__()
        self.logits = logits

    def forward(self, ids):
        return self.logits.expand(*ids.shape, -1)


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.6}, {"top_k": 5}, {"top_p": 0.7}, {"top_k": 9, "top_p": 0.8}]
)
def test_tokens_come_as_often_as_transformers_would_draw_them(options):
    logits = torch.randn(23, generator=torch.Generator().manual_seed(0))  # which fills no square
    warpers = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP"}
    warped = logits[None]
    for key, value in options.items():
        warped = getattr(transformers, f"{warpers[key]}LogitsWarper")(value)(None, warped)
    answers = sample_answers(Fixed(logits), [[1]] * 500, range(500), Sampling(20, [], **options), CPU)
    counts, expected = torch.tensor(answers).flatten().bincount(minlength=23), warped[0].double().softmax(0) * 10_000
    assert counts[expected == 0].sum() == 0
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.01


def opened(folder, name):
    if name == "our own":
        torch.manual_seed(0)
        return Transformer(300, context=32, width=16, layers=1, heads=2).eval()
    model = transformers.AutoModelForCausalLM.from_pretrained(save_tiny(folder, name), dtype=torch.float32)
    model.generation_config.update(repetition_penalty=5.0, num_beams=2, min_new_tokens=8, no_repeat_ngram_size=1)
    return model


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in ("gpt2", "our own") else pytest.mark.slow) for n in (*CAUSAL, "our own")]
)
def test_an_answer_is_drawn_from_what_the_loss_scores_whatever_is_beside_it(tmp_path, monkeypatch, name):
    model, seen, settings = opened(tmp_path, name), [], Sampling(8, range(1, 50), temperature=0.8)
    probabilities = sampling._Chooser._probabilities
    monkeypatch.setattr(
        sampling._Chooser, "_probabilities", lambda *args: seen.append(probabilities(*args)) or seen[-1]
    )
    prompts, seeds = PROMPTS * 2, range(6)
    answers = sample_answers(model, prompts, seeds, settings, CPU)
    at_sampling = [seen[place][row, token].log() for row, ids in enumerate(answers) for place, token in enumerate(ids)]
    assert len(set(map(len, answers))) > 1 and all(min(ids[:-1], default=99) not in range(1, 50) for ids in answers)

    rows = [(torch.tensor(p + a), torch.tensor([-100] * len(p) + a)) for p, a in zip(prompts, answers, strict=True)]
    inputs, targets = inputs_and_targets([TokenSample(*row, None) for row in rows])
    for chunk_size in (None, 64):
        scored = answer_log_probs(model, inputs, targets, 0.8, chunk_size)
        torch.testing.assert_close(scored[targets != -100], torch.stack(at_sampling), rtol=0, atol=1e-4)
        assert not scored[targets == -100].any()
    assert [sample_answers(model, [p], [s], settings, CPU)[0] for p, s in zip(prompts, seeds, strict=True)] == answers
    assert name == "our own" or model.generation_config.num_beams == 2


def test_the_head_gets_only_the_places_with_a_target(tmp_path):
    model, shapes = opened(tmp_path, "llama"), []
    model.lm_head.register_forward_hook(lambda _, args, __: shapes.append(args[0].shape[:-1].numel()))
    inputs, targets = torch.arange(12).view(2, 6), torch.tensor([[-100] * 4 + [7, 8], [-100, -100, 9] + [-100] * 3])
    answer_log_probs(model, inputs, targets, 1.0, 64).sum().backward()
    gradients = [weight.grad for weight in model.parameters()]
    model.zero_grad()
    (-nn.functional.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten(), reduction="sum")).backward()
    assert shapes == [3, 12]
    torch.testing.assert_close(gradients, [weight.grad for weight in model.parameters()])
