"""Text from a model, by `eval.generate`."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from framework.errors import UsageError, abridge
from framework.huggingface.chat_template import ChatTemplate, stop_ids
from framework.huggingface.kinds import base_of, text_config

logger = logging.getLogger(__name__)

_NEW_TOKENS = 64


def generation_options(given: Mapping[str, Any], tokenizer: Any) -> dict[str, Any]:
    """No sampling unless the config asks for it, whatever the model's own files suggest."""
    if given.get("num_return_sequences", 1) != 1:
        raise UsageError("eval.generate.num_return_sequences must be 1: a sample has one text. Take it out.")
    length = {} if "max_length" in given else {"max_new_tokens": _NEW_TOKENS}
    for_stopping = {"tokenizer": tokenizer} if "stop_strings" in given else {}
    return {"do_sample": False, "use_cache": True, **length, **for_stopping, **given}


def generate(model: Any, inputs: Mapping[str, Any], options: Mapping[str, Any]) -> Tensor:
    config = text_config(model)
    if balances := getattr(config, "output_router_logits", False):
        config.output_router_logits = False  # that loss fails on a mask that is longer than the new tokens
    try:
        return model.generate(**inputs, **options)  # type: ignore[no-any-return]
    except ValueError as error:
        raise UsageError(f"eval.generate: transformers refuses this: {error}") from error
    finally:
        if balances:
            config.output_router_logits = balances


def most_positions(model: nn.Module) -> int | None:
    return getattr(getattr(base_of(model), "config", None), "max_position_embeddings", None)


def has_generate(model: nn.Module) -> bool:
    """Whether it has that of transformers."""
    return hasattr(model, "generate") and hasattr(base_of(model), "generation_config")


def continuations(
    model: nn.Module,
    prompts: Sequence[Tensor],
    given: Mapping[str, Any],
    tokenizer: Any,
    window: int | None,
    with_stop: bool = False,
) -> list[list[int]]:
    """What a causal model adds to each prompt, and `with_stop` the token that has ended that.

    A model of the user's own is given at most `window` tokens at a time.
    """
    options = generation_options(given, tokenizer)
    count, positions = options.get("max_new_tokens", 0), most_positions(model)
    if not has_generate(model):
        if others := given.keys() - {"max_new_tokens"}:
            raise UsageError(
                f"eval.generate.{abridge(sorted(others), 1)} is for Hugging Face's models. For your own, give only "
                "max_new_tokens, or override predict_step."
            )
        answers = [_greedy(model, prompt, count, window) for prompt in prompts]
        return [up_to(answer, stop_ids(tokenizer, None), True) for answer in answers] if with_stop else answers
    if ends := stop_ids(tokenizer, base_of(model).generation_config):
        options.setdefault("eos_token_id", ends)
    pad = getattr(tokenizer, "pad_token_id", None)
    options.setdefault("pad_token_id", next(iter(ends), 0) if pad is None else pad)
    if positions is None or max(map(len, prompts)) + count <= positions:
        return _continue(model, prompts, options, with_stop)
    # A prompt that leaves too little room may take half of the positions, and the answer gets the rest.
    _warn_of_too_few(positions, count)
    kept = [prompt[-max(positions - count, positions // 2) :] for prompt in prompts]
    rooms = [{"max_new_tokens": min(count, positions - len(prompt))} if count else {} for prompt in kept]
    return [_continue(model, [prompt], options | room, with_stop)[0] for prompt, room in zip(kept, rooms, strict=True)]


def texts_of(answers: Sequence[list[int]], tokenizer: Any) -> list[str]:
    """Without what only closes the turn."""
    texts = [tokenizer.decode(ids, skip_special_tokens=True) for ids in answers]
    if getattr(tokenizer, "chat_template", None):
        return list(map(ChatTemplate(tokenizer).without_turn_end, texts))
    return texts


@functools.cache
def _warn_of_too_few(positions: int, count: int) -> None:
    logger.warning(
        "The model has %d positions, too few for some prompts and %d new tokens. Such a prompt keeps its last %d "
        "tokens, and its answer ends with the positions. To keep more of it, lower eval.generate.max_new_tokens.",
        positions,
        count,
        max(positions - count, positions // 2),
    )


def _continue(
    model: nn.Module, prompts: Sequence[Tensor], options: Mapping[str, Any], with_stop: bool
) -> list[list[int]]:
    ids = padded_in_front(prompts, pad := options["pad_token_id"])
    mask = padded_in_front([torch.ones_like(prompt) for prompt in prompts], 0)
    rows = generate(model, {"input_ids": ids, "attention_mask": mask}, options)[:, ids.shape[1] :]
    ends = options.get("eos_token_id")
    answers = [up_to(row, ends if isinstance(ends, list) else [ends], with_stop) for row in rows.tolist()]
    for answer in answers:
        while "stop_strings" in options and answer[-1:] == [pad]:  # such a row ends with no token for that
            answer.pop()
    return answers


def padded_in_front(rows: Sequence[Tensor], value: int) -> Tensor:
    return pad_sequence([row.flip(0) for row in rows], batch_first=True, padding_value=value).flip(1)


def up_to(ids: list[int], ends: Sequence[int | None], with_stop: bool) -> list[int]:
    return ids[: next((place + with_stop for place, token in enumerate(ids) if token in ends), None)]


def _greedy(model: nn.Module, prompt: Tensor, count: int, window: int | None) -> list[int]:
    ids = prompt
    for _ in range(count):
        try:
            outputs = model(ids[None, -(window or len(ids)) :])
        except (IndexError, RuntimeError) as error:
            raise UsageError(
                f"The model fails on a text of {len(ids)} tokens ({error}). If that is more than it takes, lower "
                "eval.generate.max_new_tokens, or override predict_step."
            ) from error
        ids = torch.cat([ids, getattr(outputs, "logits", outputs)[0, -1].argmax()[None]])
    return ids[len(prompt) :].tolist()
