"""What a run's datasets ask of a causal language model, and whether the model can do that."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from framework.data.datasets.chat import Chat
from framework.data.datasets.origins import parts_of
from framework.data.datasets.preferences import Preferences
from framework.data.datasets.prompts import Prompts
from framework.data.datasets.tokens import TokenWindows
from framework.errors import UsageError
from framework.huggingface.generating import has_generate, most_positions
from framework.huggingface.kinds import has_flash_attention, text_config, vocabulary_size
from framework.state.train_flags import in_eval_mode
from framework.tasks.target_scores import logits_of
from framework.tasks.token_batches import POSITION_KEYS
from framework.torch_compat import uncompiled
from framework.trainer import Trainer


def datasets_of(trainer: Trainer) -> list[Any]:
    """Those within others too."""
    outer = [vars(trainer).get("train_data"), *trainer.eval_data.values(), trainer.predicted_dataset()]
    return [part for dataset in outer for part in parts_of(dataset)]


def longest_input(trainer: Trainer) -> int | None:
    """Among the datasets that tell."""
    lengths = (
        part.longest_input if isinstance(part, Preferences | Prompts) else window_of(part)
        for part in datasets_of(trainer)
    )
    return max(filter(None, lengths), default=None)


def window_of(dataset: Any) -> int | None:
    return dataset.context if isinstance(dataset, TokenWindows) else getattr(dataset, "tokens_per_sample", None)


def may_have_positions(dataset: Any) -> bool:
    """It is not read to find out. That could use up a stream, or open a file before the loader's workers are forked."""
    if isinstance(dataset, list | tuple):
        return any(isinstance(sample, Mapping) and not sample.keys().isdisjoint(POSITION_KEYS) for sample in dataset)
    return not (
        dataset is None
        or isinstance(dataset, Chat | Preferences | Prompts | TokenWindows)
        or len(list(parts_of(dataset))) > 1
    )


def check_tokens_exist(model: nn.Module, largest: int) -> None:
    """On a GPU, the embedding would fail with no word of the cause."""
    if (size := vocabulary_size(model)) and largest >= size:
        raise UsageError(
            f"A sample has the token {largest}, and the model has only {size}. Use the model's own tokenizer. If you "
            "have added tokens to it, call resize_token_embeddings in build_model."
        )


def check_rows_fit(model: nn.Module, length: int) -> None:
    """Only a table of learnt positions sets a hard limit. Some have two rows more than they use."""
    most = most_positions(model) or math.inf
    tables = {part.num_embeddings for part in model.modules() if isinstance(part, nn.Embedding)}
    if length > most and (tables - {vocabulary_size(model)}) & {most, most + 2}:
        raise UsageError(
            f"A row has {length} tokens, and the model has only {most} positions. Shorten the rows, or give a new "
            "model more max_position_embeddings."
        )


def check_is_causal(trainer: Trainer, model: nn.Module) -> None:
    """BERT and its kin have a head for causal models, and attend to both sides unless they are told otherwise."""
    if getattr(text_config(model), "is_decoder", True) or has_flash_attention(model):
        return
    rows = torch.tensor([[2, 3, 4, 5], [2, 3, 6, 7]], device=trainer.device)
    with suppress(IndexError), torch.no_grad(), uncompiled(model), in_eval_mode(model):  # it may not have these ids
        one, other = logits_of(model, rows)[:, :2].float()
        if (one - other).abs().max() > max(1e-5, 2 * torch.finfo(next(model.parameters()).dtype).eps) * one.abs().max():
            raise UsageError('The model sees the tokens that it is to predict. Add "is_decoder": True to its entry.')


def ignores_padding(trainer: Trainer, model: nn.Module) -> bool:
    """In front, under a mask. Some recurrent models, such as RWKV, read it all the same."""
    if not has_generate(model) or has_flash_attention(model):
        return True
    rows = torch.tensor([[2, 3, 4, 5], [6, 7, 4, 5]], device=trainer.device)
    mask = torch.tensor([[0, 0, 1, 1]] * 2, device=trainer.device)
    with torch.no_grad(), uncompiled(model), in_eval_mode(model):
        one, other = model(input_ids=rows, attention_mask=mask).logits[:, -1].float()
    return bool((one - other).abs().max() <= 1e-5 * one.abs().max())


def why_packs_would_mix(trainer: Trainer, model: nn.Module) -> str | None:
    """Whether a position of 0 shuts out all before it is up to the model, and to the version of transformers."""
    rows = torch.tensor([[1, 2, 3, 4, 5], [6, 7, 8, 4, 5]], device=trainer.device)
    positions = torch.tensor([[0, 1, 2, 0, 1]] * 2, device=trainer.device)
    needs_half = has_flash_attention(model)
    dtype = torch.float16 if trainer.settings.train.precision == "fp16" else torch.bfloat16
    precision = torch.autocast(trainer.device.type, dtype, enabled=needs_half)
    with suppress(TypeError, IndexError):  # it takes no positions, or not these ids
        with torch.no_grad(), uncompiled(model), in_eval_mode(model), precision:
            one, other = logits_of(model, rows, positions)[:, 3:].float()
        if (one - other).abs().max() <= (1e-2 if needs_half else 1e-5) * one.abs().max():
            return None
    return (
        "The model lets a document see those before it in its pack. It must take position_ids, and begin anew "
        "where they do, as most do from transformers 4.54 on."
    )


def adds_to_its_loss(model: nn.Module) -> bool:
    """Whether its loss is more than the cross-entropy: a mixture of experts can add a term that balances them."""
    return any(getattr(text_config(model), key, None) for key in ("output_router_logits", "z_loss_coefficient"))
