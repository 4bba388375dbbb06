"""What `dpo` and `grpo` share: a language model that scores answers, and the reference that it started as."""

import copy
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from framework.config.validation import parse_section
from framework.data.datasets.conversations import RowReader
from framework.data.datasets.origins import parts_of
from framework.data.datasets.prompts import PROMPT_IDS, prompt_of
from framework.data.datasets.table import Table
from framework.errors import UsageError
from framework.huggingface.kinds import vocabulary_size
from framework.tasks.answer_scores import answer_log_probs
from framework.tasks.causal_checks import adds_to_its_loss, datasets_of
from framework.tasks.language_model import LanguageModelSettings, LanguageModelTrainer
from framework.tasks.reference import adapter_off, has_lora, why_adapter_off_differs
from framework.tasks.token_batches import token_sample

logger = logging.getLogger(__name__)


class PolicyTrainer(LanguageModelTrainer):
    """The model is built, prompted and exported as for `language_model`."""

    transient = ("row_reader",)

    def __init__(self, configs: Mapping[str, Any]) -> None:
        self._language_model = parse_section(LanguageModelSettings, configs, "language_model")
        super().__init__(configs)
        _keep_rows_as_stored(datasets_of(self))
        if self._language_model.z_loss or adds_to_its_loss(self.model):
            raise UsageError(
                "This task adds neither a z-loss nor the experts' balancing loss. Take out language_model.z_loss, and "
                'give a mixture of experts "output_router_logits": False in its entry.'
            )
        if any(vars(part).get("gradient_checkpointing") is True for part in self.model.modules()):
            raise UsageError(
                "This task clears the model's `training` flags, without which transformers' gradient checkpointing "
                "does nothing. Use train.activation_checkpointing instead."
            )

    def build_predict_data(self) -> Mapping[str, Any]:
        splits = super().build_predict_data()
        _keep_rows_as_stored(part for dataset in splits.values() for part in parts_of(dataset))
        return splits

    def needs_reference(self) -> bool:
        return True

    def build_auxiliary_models(self) -> Mapping[str, nn.Module]:
        """Adds a copy of the model as "reference", unless the config has one or the LoRA adapter can be turned off."""
        models = dict(super().build_auxiliary_models())
        is_built_in = type(self).__module__.startswith("framework.")
        for name in sorted(models.keys() - {"reference"}) if is_built_in else ():
            raise UsageError(
                f'Nothing uses train.auxiliary_models.{name}. If it is the reference, name it "reference".'
            )
        if "reference" in models:
            _check_reference(self.model, models["reference"], self.needs_reference())
        elif self.needs_reference():
            if has_lora(self.model):
                is_of_entry = type(self).build_model is PolicyTrainer.build_model
                entry, has_pretrained = self.settings.model if is_of_entry else None, bool(self.settings.pretrained)
                if (reason := why_adapter_off_differs(self.model, entry, has_pretrained)) is None:
                    logger.info("The reference is the model with its adapter off.")
                    return models
                logger.info("The reference is a copy of the model, because %s.", reason)
            models["reference"] = copy.deepcopy(self.model)
        return models

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        """Around a step. Dropout would add its noise to every ratio of two probabilities.

        Only the flags change. In `eval()`, transformers would also swap in kernels that have no backward pass.
        """
        training = [module for module in self.model.modules() if module.training]
        for module in training:
            module.training = False
        try:
            yield
        finally:
            for module in training:
                module.training = True

    def log_probs(self, inputs: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """Return the model's log-probability of each target, and 0 where the target is -100."""
        return self._log_probs(self.model, inputs, targets, temperature)

    @torch.no_grad()
    def reference_log_probs(self, inputs: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """As `log_probs`, by the reference."""
        if "reference" in self.auxiliary_models or not has_lora(self.model):
            return self._log_probs(self.auxiliary_models["reference"], inputs, targets, temperature)
        with adapter_off(self.model):
            return self._log_probs(self.model, inputs, targets, temperature)

    def _log_probs(self, model: nn.Module, inputs: Tensor, targets: Tensor, temperature: float) -> Tensor:
        return answer_log_probs(model, inputs, targets, temperature, self._language_model.chunk_size_on(self.device))

    def prompt_ids(self, sample: Any) -> list[int]:
        """Return the tokens of a sample's prompt. The sample may also be a row that no dataset has tokenized."""
        if isinstance(sample, Mapping) and sample.get(PROMPT_IDS) is not None:
            return list(map(int, sample[PROMPT_IDS]))
        if isinstance(sample, Mapping) and "input_ids" in sample:
            return token_sample(sample).prompt.tolist()
        with self.reading(sample):
            return prompt_of(self.row_reader, sample)[0].ids

    @cached_property
    def row_reader(self) -> RowReader:
        if not getattr(self.tokenizer, "is_fast", False):
            raise UsageError('The samples are texts, and the model has no fast tokenizer. Name one in "tokenizer".')
        return RowReader(self.tokenizer)

    @staticmethod
    @contextmanager
    def reading(row: Any) -> Iterator[None]:
        """Says which row it is, if that cannot be tokenized."""
        try:
            if not isinstance(row, Mapping):
                raise ValueError(f"it is a {type(row).__name__}. Make it a dict of columns")
            yield
        except ValueError as error:
            raise UsageError(f"The sample {str(row)[:200]}: {error}.") from None


def _keep_rows_as_stored(datasets: Iterable[Any]) -> None:
    for table in (part for part in datasets if isinstance(part, Table)):
        table.keep_plain()
        table.keep_as_text(("prompt", "system", "chosen", "rejected"))  # an answer may look like a number


def _check_reference(model: nn.Module, reference: nn.Module, is_needed: bool) -> None:
    if not is_needed:
        raise UsageError("Nothing uses train.auxiliary_models.reference while beta is 0. Raise beta, or take it out.")
    if None not in (sizes := (vocabulary_size(model), vocabulary_size(reference))) and sizes[0] != sizes[1]:
        raise UsageError(
            "The model has {:,} tokens, and the reference {:,}. Give both the same tokenizer.".format(*sizes)
        )
