"""Next-token prediction."""

import inspect
import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from framework.config.settings import Count, Section
from framework.config.validation import parse_section
from framework.data.datasets.chat_entries import trained_tokenizer
from framework.data.datasets.origins import tokenizer_of
from framework.data.datasets.sampling import Mixture
from framework.data.datasets.tokenized_rows import NO_TARGET
from framework.errors import UsageError, blamed_on
from framework.huggingface.generating import continuations, most_positions, texts_of
from framework.huggingface.kinds import base_of, text_config
from framework.huggingface.loading import load_model, tokenizer_of_model
from framework.huggingface.loading import load_tokenizer as load_tokenizer
from framework.registry import Factories, build_entry, subclasses_in
from framework.tasks.causal_checks import (
    adds_to_its_loss,
    check_is_causal,
    check_rows_fit,
    check_tokens_exist,
    datasets_of,
    longest_input,
    may_have_positions,
    why_packs_would_mix,
    window_of,
)
from framework.tasks.lazy_head import LazyHead
from framework.tasks.predicting import files_of_batch
from framework.tasks.target_scores import TargetScores, Teacher, default_chunk_size, score_targets
from framework.tasks.target_scores import target_log_probs as target_log_probs
from framework.tasks.token_batches import TokenSample, inputs_and_targets, padded_positions, token_sample
from framework.torch_compat import unwrapped
from framework.trainer import Trainer

logger = logging.getLogger(__name__)

# The inputs and their targets. A prediction adds the list of prompts, and packed samples add each input's position.
Tokens = tuple[Any, ...]


class LanguageModelSettings(Section):
    chunked_loss: bool = True
    """Computes the loss from a chunk of the vocabulary at a time, wherever that gives the model's own loss."""
    chunk_size: Count | None = None
    """The tokens of the vocabulary in a chunk. By default 4,096, or 1,024 on the CPU."""
    z_loss: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    """The weight of the mean squared logsumexp of the logits in the training loss, such as 1e-4."""

    def chunk_size_on(self, device: torch.device) -> int | None:
        return (self.chunk_size or default_chunk_size(device)) if self.chunked_loss else None


class _Scorer:
    """Scores targets as the config says, and tells the log once how that is done."""

    transient = ("_announced",)

    def __init__(self, settings: LanguageModelSettings) -> None:
        self.settings, self._announced = settings, set[str | None]()

    def score(
        self, model: nn.Module, batch: Tokens, with_own_loss: bool = False, teacher: Teacher | None = None
    ) -> TargetScores:
        settings, size = self.settings, self.settings.chunk_size_on(batch[0].device)
        scores = score_targets(
            model,
            *batch,
            chunk_size=size,
            with_normalizers=settings.z_loss > 0,
            with_own_loss=with_own_loss,
            teacher=teacher,
        )
        if scores.why_whole not in self._announced:
            self._announced.add(scores.why_whole)
            if scores.why_whole is None:
                logger.info("The loss computes the logits in chunks of %s tokens of the vocabulary.", f"{size:,}")
            else:
                logger.info("The loss holds all the logits at once, because %s.", scores.why_whole)
        return scores


def huggingface(model: str | None = None, auto_class: str = "AutoModelForCausalLM", **options: Any) -> nn.Module:
    return load_model(model, auto_class, **options)


class LanguageModelTrainer(Trainer):
    """A sample is a sequence of token ids of any length. Every target counts alike, however samples are batched.

    The model maps ids to logits, or to something with `.logits`, and must be causal: padding comes last, unmasked.
    """

    passes_positions = False  # for a subclass with its own loss to declare, if its samples are packed

    def __init__(self, configs: Mapping[str, Any]) -> None:
        self._samerun_scorer = _Scorer(parse_section(LanguageModelSettings, configs, "language_model"))
        super().__init__(configs)
        chunk_size = self._samerun_scorer.settings.chunk_size_on(self.device)
        if self.settings.train.bitwise and LazyHead(self.model, chunk_size).is_lazy:
            self._run.state.provenance.note_kernel("language_model.chunked_loss or chunk_size", chunk_size)
        datasets = datasets_of(self)
        if _has_built_in_loss(self):
            check_is_causal(self, self.model)
            check_rows_fit(self.model, longest_input(self) or 0)
        self._against_positions = _why_positions_fail(self)
        if packed := [part for part in datasets if getattr(part, "is_packed", False)]:
            if reason := _why_overrides_drop_positions(self) or why_packs_would_mix(self, self.model):
                switches = {'"separate"' if hasattr(part, "tokens_per_sample") else '"pack"' for part in packed}
                raise UsageError(f"{reason} Or set {' and '.join(sorted(switches))} to False.")
            self._against_positions = None
        elif not self._against_positions and text_config(self.model) and any(map(may_have_positions, datasets)):
            self._against_positions = why_packs_would_mix(self, self.model)

    def build_model(self) -> nn.Module:
        spec = self.configs.get("model")
        if isinstance(spec, Mapping) and spec.get("name") == "huggingface":
            known: Factories = {**subclasses_in(nn, nn.Module), "huggingface": huggingface}
            return build_entry(spec, "model", known=known)  # type: ignore[no-any-return]
        return super().build_model()

    @cached_property
    def tokenizer(self) -> Any:
        """That of the training set, or else of another, or else of the `huggingface` model, or None."""
        of_data = trained_tokenizer(self.configs) or next(filter(None, map(tokenizer_of, datasets_of(self))), None)
        return of_data or tokenizer_of_model(self.configs.get("model"))

    def collate(self, samples: list[Any]) -> Tokens:
        tokens = list(map(token_sample, samples))
        inputs, targets = checked_rows(self, tokens)
        batch: Tokens = (inputs, targets)
        if is_predicted := self.predicted_dataset() is not None:
            batch += ([sample.prompt for sample in tokens],)
        has_own_step = is_predicted and type(self).predict_step is not LanguageModelTrainer.predict_step
        if has_own_step or all(sample.positions is None for sample in tokens):
            return batch
        if self._against_positions:
            raise UsageError(f"A sample has position_ids that cannot be honoured. {self._against_positions}")
        return *batch, padded_positions(tokens, inputs.shape[1])

    def compute_loss(self, batch: Any) -> Tensor:
        count, z_weight = self.loss_count(batch), self._samerun_scorer.settings.z_loss
        scores = self._samerun_scorer.score(self.model, batch, adds_to_its_loss(self.model), self.scoring_teacher())
        loss = scores.cross_entropy / count.clamp(min=1)
        if scores.own_loss is not None:
            self.log("auxiliary_loss", (torch.where(count > 0, (scores.own_loss - loss).detach() * count, 0), count))
            loss = scores.own_loss
        if z_weight and scores.log_normalizers is not None:
            z_loss = z_weight * scores.log_normalizers.square().sum()
            self.log("z_loss", (z_loss.detach(), count))
            if self.split is None:
                loss = loss + z_loss / count.clamp(min=1)
        if self.split is None:
            _log_by_source(self, scores.log_probs.detach(), batch[1])
        return self.extend_loss(loss, batch, scores)  # type: ignore[no-any-return]

    def scoring_teacher(self) -> Teacher | None:
        """Return a model for `compute_loss` to compare with. The scores then have its divergence at each target."""
        return None

    def extend_loss(self, loss: Tensor, batch: Tokens, scores: TargetScores) -> Any:
        """Return the loss or its terms, given the next-token loss. It ends `compute_loss`, in evaluations too."""
        return loss

    def loss_count(self, batch: Any) -> Tensor:
        return (batch[1] != NO_TARGET).sum()  # type: ignore[no-any-return]

    def derive_metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        if "loss" not in metrics:
            return {}
        return {"perplexity": math.exp(min(metrics["loss"] - metrics.get("auxiliary_loss", 0), 700))}

    def predict_step(self, batch: Any) -> dict[str, Any]:
        """The model's own answer, or how it goes on. `loss` is that of the sample's targets, if it has any that fit."""
        if len(batch) not in (3, 4):
            raise UsageError(f"{type(self).__name__} has a collate of its own, so it needs a predict_step too.")
        inputs, targets, prompts, *positions = batch
        fit = slice(most_positions(self.model))
        cut = tuple(rows[:, fit] for rows in (inputs, targets, *positions))
        totals = -self._samerun_scorer.score(self.model, cut).log_probs.sum(1)
        counts, fitting = (targets != NO_TARGET).sum(1), (targets[:, fit] != NO_TARGET).sum(1)
        values = files_of_batch(self) | {"loss": (totals / counts).where(fitting == counts, math.nan)}
        return values | predicted_answers(self, prompts)


def _has_built_in_loss(trainer: LanguageModelTrainer) -> bool:
    """A loss of the user's may have tokens of its own, or call the model in another way."""
    return getattr(type(trainer).compute_loss, "__module__", "").startswith("framework.tasks.")


def checked_rows(trainer: LanguageModelTrainer, samples: Sequence[TokenSample]) -> tuple[Tensor, Tensor]:
    """Their inputs and their targets."""
    inputs, targets = inputs_and_targets(samples)
    if _has_built_in_loss(trainer):
        check_tokens_exist(trainer.model, int(max(inputs.max(), targets.max())))
    return inputs, targets


def predicted_answers(trainer: LanguageModelTrainer, prompts: Sequence[Tensor]) -> dict[str, Any]:
    """As `text`, or as `tokens` if there is no tokenizer."""
    window, tokenizer = next(filter(None, map(window_of, datasets_of(trainer))), None), trainer.tokenizer
    answers = continuations(trainer.model, prompts, trainer.settings.eval.generate, tokenizer, window)
    return {"tokens": answers} if tokenizer is None else {"text": texts_of(answers, tokenizer)}


def _log_by_source(trainer: Trainer, log_probs: Tensor, targets: Tensor) -> None:
    mixture, indices = vars(trainer).get("train_data"), trainer.batch_indices
    has_row_for_each = type(trainer).collate is LanguageModelTrainer.collate and len(indices or ()) == len(targets)
    if not (isinstance(mixture, Mixture) and indices and has_row_for_each):
        return
    totals = torch.stack([-log_probs.double().sum(1), (targets != NO_TARGET).sum(1)], dim=1).unbind()
    sources = mixture.sources_at(indices).tolist()
    for source in sorted(set(sources)):  # chosen on the host: a list of rows would have to be sent to the GPU
        total, count = torch.stack([row for row, of in zip(totals, sources, strict=True) if of == source]).sum(0)
        trainer.log(f"loss/{mixture.names[source]}", (total, count))


def check_reads_samples(trainer: LanguageModelTrainer, model: nn.Module, where: str) -> None:
    """For a further model that is given the trainer's batches. `where` is the key of its entry."""
    datasets = datasets_of(trainer)
    is_packed = any(getattr(part, "is_packed", False) for part in datasets)
    may_get_positions = not trainer._against_positions and (is_packed or any(map(may_have_positions, datasets)))
    with blamed_on(where):
        check_is_causal(trainer, model)
        check_rows_fit(model, longest_input(trainer) or 0)
    if may_get_positions and (reason := why_packs_would_mix(trainer, model)):
        trainer._against_positions = f"{where}: {reason}"
        if is_packed:
            raise UsageError(f'{where}: {reason} Or set the dataset\'s "pack" or "separate" to False.')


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
                "positions, and the model must get those as position_ids, or documents would see each other. If it "
                "does, declare passes_positions = True in the class."
            )
    return None
