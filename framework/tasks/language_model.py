"""Next-token prediction."""

import inspect
import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from framework.data.datasets.chat import NO_TARGET, Chat
from framework.data.datasets.chat_entries import trained_tokenizer
from framework.data.datasets.origins import parts_of, tokenizer_of
from framework.data.datasets.tokens import TokenWindows
from framework.errors import UsageError
from framework.huggingface.chat_template import ChatTemplate
from framework.huggingface.generating import continuations, most_positions
from framework.huggingface.kinds import base_of, text_config, vocabulary_size
from framework.huggingface.loading import load_model, tokenizer_of_model
from framework.huggingface.loading import load_tokenizer as load_tokenizer
from framework.registry import Factories, build_entry, subclasses_in
from framework.state.train_flags import in_eval_mode
from framework.tasks.predicting import files_of_batch
from framework.tasks.token_batches import POSITION_KEYS, inputs_and_targets, padded_positions, token_sample, with_labels
from framework.torch_compat import uncompiled, unwrapped
from framework.trainer import Trainer

# The inputs and their targets. Packed samples add each input's position, and a prediction adds the list of prompts.
Tokens = tuple[Any, ...]


def huggingface(model: str | None = None, auto_class: str = "AutoModelForCausalLM", **options: Any) -> nn.Module:
    return load_model(model, auto_class, **options)


class LanguageModelTrainer(Trainer):
    """A sample is a sequence of token ids of any length. Every target counts alike, however samples are batched.

    The model maps ids to logits, or to something with `.logits`, and must be causal: padding comes last, unmasked.
    """

    passes_positions = False  # for a subclass with its own loss to declare, if its samples are packed

    def __init__(self, configs: Mapping[str, Any]) -> None:
        super().__init__(configs)
        datasets = _datasets(self)
        self._against_positions = _why_positions_fail(self)
        if any(getattr(part, "is_packed", False) for part in datasets):
            if reason := _why_overrides_drop_positions(self) or _why_packs_would_mix(self):
                raise UsageError(f'{reason} Or set "pack" to False.')
            self._against_positions = None
        elif not self._against_positions and text_config(self.model) and any(map(_may_have_positions, datasets)):
            self._against_positions = _why_packs_would_mix(self)

    def build_model(self) -> nn.Module:
        spec = self.configs.get("model")
        if isinstance(spec, Mapping) and spec.get("name") == "huggingface":
            known: Factories = {**subclasses_in(nn, nn.Module), "huggingface": huggingface}
            return build_entry(spec, "model", known=known)  # type: ignore[no-any-return]
        return super().build_model()

    @cached_property
    def tokenizer(self) -> Any:
        """That of the training set, or else of another, or else of the `huggingface` model, or None."""
        of_data = trained_tokenizer(self.configs) or next(filter(None, map(tokenizer_of, _datasets(self))), None)
        return of_data or tokenizer_of_model(self.configs.get("model"))

    def collate(self, samples: list[Any]) -> Tokens:
        tokens = list(map(token_sample, samples))
        inputs, targets = inputs_and_targets(tokens)
        if type(self).compute_loss is LanguageModelTrainer.compute_loss:  # another may have tokens of its own
            _check_tokens_exist(self.model, int(max(inputs.max(), targets.max())))
        if self.predicted_dataset() is not None:
            return inputs, targets, [sample.prompt for sample in tokens]
        if all(sample.positions is None for sample in tokens):
            return inputs, targets
        if self._against_positions:
            raise UsageError(f"A sample has position_ids that cannot be honoured. {self._against_positions}")
        return inputs, targets, padded_positions(tokens, inputs.shape[1])

    def compute_loss(self, batch: Tokens) -> Tensor:
        count = self.loss_count(batch)
        if not _adds_to_its_loss(self.model):
            return _mean_cross_entropy(_logits(self.model, batch[0], *batch[2:]), batch[1], count)
        arguments = with_labels(*batch)
        outputs = self.model(**arguments)
        entropy = _mean_cross_entropy(outputs.logits.detach()[:, :-1], arguments["labels"][:, 1:], count)
        self.log("auxiliary_loss", (torch.where(count > 0, (outputs.loss.detach() - entropy) * count, 0), count))
        return outputs.loss  # type: ignore[no-any-return]

    def loss_count(self, batch: Tokens) -> Tensor:
        return (batch[1] != NO_TARGET).sum()  # type: ignore[no-any-return]

    def derive_metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        if "loss" not in metrics:
            return {}
        return {"perplexity": math.exp(min(metrics["loss"] - metrics.get("auxiliary_loss", 0), 700))}

    def predict_step(self, batch: Tokens) -> dict[str, Any]:
        """The model's own answer, or how it goes on. `loss` is that of the sample's targets, if it has any that fit."""
        if len(batch) != 3:
            raise UsageError(f"{type(self).__name__} has a collate of its own, so it needs a predict_step too.")
        inputs, targets, prompts = batch
        fit = slice(most_positions(self.model))
        logits = _logits(self.model, inputs[:, fit]).float().transpose(1, 2)
        totals = nn.functional.cross_entropy(logits, targets[:, fit], reduction="none").sum(1)
        counts, fitting = (targets != NO_TARGET).sum(1), (targets[:, fit] != NO_TARGET).sum(1)
        values = files_of_batch(self) | {"loss": (totals / counts).where(fitting == counts, math.nan)}
        window = next((part.context for part in _datasets(self) if isinstance(part, TokenWindows)), None)
        answers = continuations(self.model, prompts, self.settings.eval.generate, self.tokenizer, window)
        if self.tokenizer is None:
            return values | {"tokens": answers}
        texts = [self.tokenizer.decode(ids, skip_special_tokens=True) for ids in answers]
        if getattr(self.tokenizer, "chat_template", None):
            texts = list(map(ChatTemplate(self.tokenizer).without_turn_end, texts))
        return values | {"text": texts}


def _datasets(trainer: Trainer) -> list[Any]:
    """Those within others too."""
    outer = [vars(trainer).get("train_data"), *trainer.eval_data.values(), trainer.predicted_dataset()]
    return [part for dataset in outer for part in parts_of(dataset)]


def _logits(model: nn.Module, inputs: Tensor, positions: Tensor | None = None) -> Tensor:
    if positions is None:
        outputs = model(inputs)
    elif _has_flash_attention(model):  # which finds the documents of a pack only in a batch of one row
        outputs = model(inputs.reshape(1, -1), position_ids=positions.reshape(1, -1))
        return outputs.logits.reshape(*inputs.shape, -1)  # type: ignore[no-any-return]
    else:
        outputs = model(inputs, position_ids=positions)
    return getattr(outputs, "logits", outputs)  # type: ignore[no-any-return]


def _check_tokens_exist(model: nn.Module, largest: int) -> None:
    """On a GPU, the embedding would fail with no word of the cause."""
    if (size := vocabulary_size(model)) and largest >= size:
        raise UsageError(
            f"A sample has the token {largest}, and the model has only {size}. Use the model's own tokenizer. If you "
            "have added tokens to it, call resize_token_embeddings in build_model."
        )


def _mean_cross_entropy(logits: Tensor, targets: Tensor, count: Tensor) -> Tensor:
    logits, targets = logits.flatten(0, 1).float(), targets.flatten()
    return nn.functional.cross_entropy(logits, targets, ignore_index=NO_TARGET, reduction="sum") / count.clamp(min=1)


def _has_flash_attention(model: nn.Module) -> bool:
    return "flash" in str(getattr(text_config(model), "_attn_implementation", ""))


def _adds_to_its_loss(model: nn.Module) -> bool:
    """Whether its loss is more than the cross-entropy: a mixture of experts can add a term that balances them."""
    return any(getattr(text_config(model), key, None) for key in ("output_router_logits", "z_loss_coefficient"))


def _may_have_positions(dataset: Any) -> bool:
    """It is not read to find out. That could use up a stream, or open a file before the loader's workers are forked."""
    if isinstance(dataset, list | tuple):
        return any(isinstance(sample, Mapping) and not sample.keys().isdisjoint(POSITION_KEYS) for sample in dataset)
    return not (dataset is None or isinstance(dataset, Chat | TokenWindows) or len(list(parts_of(dataset))) > 1)


def _why_positions_fail(trainer: LanguageModelTrainer) -> str | None:
    takes_positions = False
    with suppress(ValueError):  # a scripted model has no signature
        takes_positions = "position_ids" in inspect.signature(base_of(unwrapped(trainer.model)).forward).parameters
    if trainer.passes_positions or takes_positions:
        return _why_overrides_drop_positions(trainer)
    return "The model takes none. Choose one that does, or give each document a sample of its own."


def _why_overrides_drop_positions(trainer: LanguageModelTrainer) -> str | None:
    for method in ("collate", "compute_loss") if not trainer.passes_positions else ():
        if getattr(type(trainer), method) is not getattr(LanguageModelTrainer, method):
            return (
                f"{type(trainer).__name__} has its own {method}. A packed batch is the inputs, the targets and the "
                "positions, and the model must get those as position_ids, or conversations would see each other. If it "
                "does, declare passes_positions = True in the class."
            )
    return None


def _why_packs_would_mix(trainer: LanguageModelTrainer) -> str | None:
    """Whether a position of 0 shuts out all before it is up to the model, and to the version of transformers."""
    rows = torch.tensor([[1, 2, 3, 4, 5], [6, 7, 8, 4, 5]], device=trainer.device)
    positions = torch.tensor([[0, 1, 2, 0, 1]] * 2, device=trainer.device)
    model, needs_half = trainer.model, _has_flash_attention(trainer.model)
    dtype = torch.float16 if trainer.settings.train.precision == "fp16" else torch.bfloat16
    precision = torch.autocast(trainer.device.type, dtype, enabled=needs_half)
    with suppress(TypeError, IndexError):  # it takes no positions, or not these ids
        with torch.no_grad(), uncompiled(model), in_eval_mode(model), precision:
            one, other = _logits(model, rows, positions)[:, 3:].float()
        if (one - other).abs().max() <= (1e-2 if needs_half else 1e-5) * one.abs().max():
            return None
    return (
        "The model lets a conversation see those before it in its pack. It must take position_ids, and begin anew "
        "where they do, as most do from transformers 4.54 on."
    )
