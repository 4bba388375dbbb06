"""Next-token prediction."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from framework.data.datasets.chat import NO_TARGET, PACKED
from framework.data.datasets.chat_entries import trained_tokenizer
from framework.data.datasets.origins import parts_of, tokenizer_of
from framework.data.datasets.tokens import TokenWindows
from framework.engine.evaluation.inference_batches import model_for_inference
from framework.errors import UsageError
from framework.huggingface.generating import continuations, most_positions
from framework.huggingface.loading import load_model, tokenizer_of_model
from framework.huggingface.loading import load_tokenizer as load_tokenizer
from framework.registry import Factories, build_entry, subclasses_in
from framework.tasks.predicting import files_of_batch
from framework.trainer import Trainer

# The inputs and their targets. Packed samples add each input's position, and a prediction adds the list of prompts.
Tokens = tuple[Any, ...]


def huggingface(model: str, auto_class: str = "AutoModelForCausalLM", **options: Any) -> nn.Module:
    return load_model(model, auto_class, **options)


class LanguageModelTrainer(Trainer):
    """A sample is a sequence of token ids of any length. Every target counts alike, however samples are batched.

    The model maps ids to logits, or to something with `.logits`, and must be causal: padding comes last, unmasked.
    """

    passes_positions = False  # for a subclass with its own loss to declare, if its samples are packed

    def __init__(self, configs: Mapping[str, Any]) -> None:
        super().__init__(configs)
        if any(getattr(part, "is_packed", False) for part in _datasets(self)):
            _check_packs_stay_apart(self)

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
        sequences, labels = zip(*map(_ids_and_labels, samples), strict=True)
        inputs, targets = _padded(sequences)[:, :-1].clamp(min=0), _padded(labels)[:, 1:]
        if (split := self._run.current.split) and split.predicted is not None:
            return inputs, targets, list(map(_prompt, sequences, labels))
        packs = [sample.get(PACKED) if isinstance(sample, Mapping) else None for sample in samples]
        if all(lengths is None for lengths in packs):
            return inputs, targets
        return inputs, targets, torch.stack([_positions(lengths, inputs.shape[1]) for lengths in packs])

    def compute_loss(self, batch: Tokens) -> Tensor:
        logits, targets = _logits(self.model, batch[0], *batch[2:]).flatten(0, 1), batch[1].flatten()
        total = nn.functional.cross_entropy(logits.float(), targets, ignore_index=NO_TARGET, reduction="sum")
        return total / self.loss_count(batch).clamp(min=1)

    def loss_count(self, batch: Tokens) -> Tensor:
        return (batch[1] != NO_TARGET).sum()  # type: ignore[no-any-return]

    def derive_metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(metrics["loss"], 700))} if "loss" in metrics else {}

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
        answers = continuations(self.model, prompts, self._run.settings.eval.generate, self.tokenizer, window)
        if self.tokenizer is None:
            return values | {"tokens": answers}
        return values | {"text": [self.tokenizer.decode(ids, skip_special_tokens=True) for ids in answers]}


def _datasets(trainer: Trainer) -> list[Any]:
    """Those within others too."""
    split = trainer._run.current.split
    outer = [vars(trainer).get("train_data"), *trainer.eval_data.values(), split and split.predicted]
    return [part for dataset in outer for part in parts_of(dataset)]


def _logits(model: nn.Module, inputs: Tensor, positions: Tensor | None = None) -> Tensor:
    outputs = model(inputs) if positions is None else model(inputs, position_ids=positions)
    return getattr(outputs, "logits", outputs)  # type: ignore[no-any-return]


def _check_packs_stay_apart(trainer: LanguageModelTrainer) -> None:
    """Whether a position of 0 shuts out all before it is up to the model, and to the version of transformers."""
    for method in ("collate", "compute_loss") if not trainer.passes_positions else ():
        if getattr(type(trainer), method) is not getattr(LanguageModelTrainer, method):
            raise UsageError(
                f"{type(trainer).__name__} has its own {method}. A packed batch is the inputs, the targets and the "
                "positions, and the model must get those as position_ids, or conversations would see each other. If it "
                'does, declare passes_positions = True in the class. Or set "pack" to False.'
            )
    rows = torch.tensor([[1, 2, 3, 4, 5], [6, 7, 8, 4, 5]], device=trainer.device)
    positions = torch.tensor([[0, 1, 2, 0, 1]] * 2, device=trainer.device)

    def are_apart() -> bool:
        try:
            one, other = _logits(trainer.model, rows, positions)[:, 3:].float()
        except TypeError:  # it takes no positions
            return False
        return bool((one - other).abs().max() <= 1e-5 * one.abs().max())

    with model_for_inference(trainer._run), trainer._run.parallelism.uneven_calls():
        is_fit = trainer._run.parallelism.call(are_apart)
    if not is_fit:
        raise UsageError(
            "The model lets a conversation see those before it in its pack. It must take position_ids, and begin "
            'anew where they do, as most do from transformers 4.54 on. Upgrade, or set "pack" to False.'
        )


def _ids_and_labels(sample: Any) -> tuple[Tensor, Tensor]:
    """As in transformers, a label lies at the place of its own token. What `attention_mask` hides is taken out."""
    fields = sample if isinstance(sample, Mapping) else {"input_ids": sample}
    ids, given = torch.as_tensor(fields["input_ids"], dtype=torch.int64), fields.get("labels")
    is_by_token = isinstance(given, list | tuple) or getattr(given, "ndim", 0) > 0  # or else a class, for another task
    labels = torch.as_tensor(given, dtype=torch.int64) if is_by_token else ids
    if labels.shape != ids.shape:
        raise UsageError(
            f"A sample has {len(labels)} labels for its {len(ids)} input_ids. Give one for each token, with -100 for "
            "those not to train on."
        )
    if labels is not ids and not _agree(labels, ids) and _agree(labels[:-1], ids[1:]):  # they are shifted already
        labels = torch.cat([ids[:1], labels[:-1]])
    if (mask := fields.get("attention_mask")) is not None:
        kept = torch.as_tensor(mask).bool()
        return ids[kept], labels[kept]
    return ids, labels


def _agree(labels: Tensor, ids: Tensor) -> bool:
    return bool(((labels == ids) | (labels == NO_TARGET)).all())


def _padded(rows: tuple[Tensor, ...]) -> Tensor:
    """With one more row meanwhile, of two places, so that a batch of single tokens still has an input."""
    return pad_sequence([*rows, torch.full((2,), NO_TARGET)], batch_first=True, padding_value=NO_TARGET)[:-1]


def _positions(lengths: Tensor | None, width: int) -> Tensor:
    """They count from 0 in each conversation, and in the padding."""
    return torch.cat([torch.arange(length) for length in [*([] if lengths is None else lengths.tolist()), width]])[
        :width
    ]


def _prompt(ids: Tensor, labels: Tensor) -> Tensor:
    """All before the last answer. If every token is a target, or none is, the whole sample."""
    is_target = labels != NO_TARGET
    starts = (is_target[1:] & ~is_target[:-1]).nonzero().flatten()
    return ids[: int(starts[-1]) + 1] if len(starts) else ids
