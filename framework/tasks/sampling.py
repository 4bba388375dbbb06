"""Sampling answers so that each follows from its prompt and its seed, whatever else is in the batch."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from framework.distributed.watchdog import note_background_progress
from framework.huggingface.generating import generate, has_generate, padded_in_front, up_to
from framework.huggingface.kinds import base_of
from framework.torch_compat import uncompiled


class Sampling(NamedTuple):
    max_new_tokens: int
    stop_ids: Sequence[int]
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0


@torch.no_grad()
def sample_answers(
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[int],
    sampling: Sampling,
    device: torch.device,
    may_pad: bool = True,
) -> list[list[int]]:
    """Return an answer for each prompt. It ends with one of `stop_ids`, unless it was cut off.

    Unless the model `may_pad` them in front, each prompt is answered alone.
    """
    if not may_pad:
        alone = zip(prompts, seeds, strict=True)
        return [sample_answers(model, [ids], [seed], sampling, device)[0] for ids, seed in alone]
    rows, choose = [torch.tensor(ids, device=device) for ids in prompts], _Chooser(seeds, sampling)
    with uncompiled(model):  # each length would be compiled anew
        answers = (_with_generate if has_generate(model) else _without_cache)(model, rows, choose, sampling)
    return [up_to(answer, sampling.stop_ids, with_stop=True) for answer in answers.tolist()]


class _Chooser:
    """Draws the next token of each row. A row has a generator of its own, on the host, so all devices draw alike."""

    def __init__(self, seeds: Sequence[int], sampling: Sampling) -> None:
        self._generators, self._sampling = [np.random.Generator(np.random.PCG64(seed)) for seed in seeds], sampling

    def __call__(self, logits: Tensor) -> Tensor:
        """First a block of the vocabulary, and then a token in it. That takes few random numbers.

        Each is the winner of a race of exponential clocks. Unlike a search in the cumulative sum, that is hardly ever
        changed by how the logits were rounded.
        """
        note_background_progress()
        probabilities = self._probabilities(logits)
        rows, side = len(logits), math.isqrt(logits.shape[1] - 1) + 1
        blocks = nn.functional.pad(probabilities, (0, side * side - logits.shape[1])).view(rows, side, side)
        uniform = np.stack([generator.random((2, side)) for generator in self._generators], axis=1)
        of_blocks, of_tokens = torch.from_numpy(-np.log(uniform + 2.0**-60)).float().to(logits.device)
        block = (blocks.sum(2) / of_blocks).argmax(1)
        within = blocks[torch.arange(rows, device=logits.device), block]
        return torch.clamp(block * side + (within / of_tokens).argmax(1), max=logits.shape[1] - 1)

    def _probabilities(self, logits: Tensor) -> Tensor:
        """Up to a factor."""
        sampling, logits = self._sampling, logits.float() / self._sampling.temperature
        if sampling.top_k and sampling.top_k < logits.shape[1]:
            logits = logits.where(logits >= logits.topk(sampling.top_k).values[:, -1:], -math.inf)
        probabilities = logits.softmax(1)
        if sampling.top_p < 1:
            descending = probabilities.sort(descending=True).values
            is_within = descending.cumsum(1) - descending < sampling.top_p
            probabilities = probabilities.where(probabilities >= descending.where(is_within, 1).amin(1, True), 0)
        return probabilities


def _with_generate(model: Any, prompts: list[Tensor], choose: _Chooser, sampling: Sampling) -> Tensor:
    """transformers runs the loop and keeps the cache. Its greedy search finds only the token that we have drawn."""
    from transformers import LogitsProcessorList

    def only_the_drawn(_: Tensor, logits: Tensor) -> Tensor:
        return logits.new_zeros(logits.shape).scatter_(1, choose(logits)[:, None], 1)

    pad = next(iter(sampling.stop_ids), 0)
    inputs = {"input_ids": padded_in_front(prompts, pad)}
    inputs["attention_mask"] = padded_in_front([torch.ones_like(prompt) for prompt in prompts], 0)
    options: dict[str, Any] = {"max_new_tokens": sampling.max_new_tokens, "do_sample": False, "use_cache": True}
    options |= {"eos_token_id": list(sampling.stop_ids) or None, "pad_token_id": pad, "synced_gpus": False}
    with _without_its_own_settings(base_of(model)):
        rows = generate(model, inputs, options | {"logits_processor": LogitsProcessorList([only_the_drawn])})
    return rows[:, inputs["input_ids"].shape[1] :]


@contextmanager
def _without_its_own_settings(network: Any) -> Iterator[None]:
    """A model's files may ask for a penalty on repetition, say. The answers would then not be the model's own."""
    own = network.generation_config
    network.generation_config = type(own)(cache_implementation=own.cache_implementation)
    try:
        yield
    finally:
        network.generation_config = own


def _without_cache(model: nn.Module, prompts: list[Tensor], choose: _Chooser, sampling: Sampling) -> Tensor:
    """For a model of the user's, which takes no mask. So the padding comes last."""
    ids = nn.functional.pad(pad_sequence(prompts, batch_first=True), (0, sampling.max_new_tokens))
    lengths, drawn = torch.tensor(list(map(len, prompts)), device=ids.device), list[Tensor]()
    rows, stops = torch.arange(len(ids), device=ids.device), torch.tensor(sampling.stop_ids, device=ids.device)
    has_ended = torch.zeros_like(rows, dtype=torch.bool)
    while len(drawn) < sampling.max_new_tokens and not has_ended.all():
        outputs = model(ids[:, : int(lengths.max())])
        drawn.append(choose(getattr(outputs, "logits", outputs)[rows, lengths - 1]))
        ids[rows, lengths] = drawn[-1]
        lengths, has_ended = lengths + 1, has_ended | torch.isin(drawn[-1], stops)
    return torch.stack(drawn, dim=1)
