"""Text from a model, by `eval.generate`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from framework.errors import UsageError
from framework.huggingface.loading import base_of

_NEW_TOKENS = 64


def generation_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Greedy unless the config says otherwise, whatever the model's own files suggest."""
    if given.get("num_return_sequences", 1) != 1:
        raise UsageError("eval.generate.num_return_sequences must be 1: a sample has one text. Take it out.")
    return {
        "do_sample": False,
        "use_cache": True,
        **({} if "max_length" in given else {"max_new_tokens": _NEW_TOKENS}),
    } | dict(given)


def generate(model: Any, inputs: Mapping[str, Any], options: Mapping[str, Any]) -> Tensor:
    try:
        return model.generate(**inputs, **options)  # type: ignore[no-any-return]
    except ValueError as error:
        raise UsageError(f"eval.generate: transformers refuses this: {error}") from error


def continuations(model: nn.Module, prompts: Sequence[Tensor], given: Mapping[str, Any], pad: int) -> list[list[int]]:
    """What a causal model adds to each prompt. One that is too long for the model loses its start."""
    options = generation_options(given)
    count = options.get("max_new_tokens", 0)
    if not hasattr(model, "generate") or not hasattr(base_of(model), "generation_config"):
        return [_greedy(model, prompt, count) for prompt in prompts]
    if positions := getattr(base_of(model).config, "max_position_embeddings", None):
        prompts = [prompt[-max(positions - count, 1) :] for prompt in prompts]
    ids = _padded_in_front(prompts, pad)
    mask = _padded_in_front([torch.ones_like(prompt) for prompt in prompts], 0)
    rows = generate(model, {"input_ids": ids, "attention_mask": mask}, {"pad_token_id": pad} | options)
    ends = options.get("eos_token_id", base_of(model).generation_config.eos_token_id)
    return [_up_to(row, ends if isinstance(ends, list) else [ends]) for row in rows[:, ids.shape[1] :].tolist()]


def _padded_in_front(rows: Sequence[Tensor], value: int) -> Tensor:
    return pad_sequence([row.flip(0) for row in rows], batch_first=True, padding_value=value).flip(1)


def _up_to(ids: list[int], ends: Sequence[int | None]) -> list[int]:
    return ids[: next((place for place, token in enumerate(ids) if token in ends), None)]


def _greedy(model: nn.Module, prompt: Tensor, count: int) -> list[int]:
    """For a model of the user's own. It is never given more tokens than training gives it for such a sample."""
    ids, window = prompt, max(len(prompt) - 1, 1)
    for _ in range(count):
        outputs = model(ids[None, -window:])
        ids = torch.cat([ids, getattr(outputs, "logits", outputs)[0, -1].argmax()[None]])
    return ids[len(prompt) :].tolist()
