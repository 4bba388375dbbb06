"""Any Hugging Face model that returns a loss."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from framework.config.validation import parse_section
from framework.data.datasets.chat_entries import trained_tokenizer
from framework.data.datasets.origins import parts_of
from framework.data.datasets.table import Table
from framework.data.datasets.tokenized_rows import NO_TARGET
from framework.errors import UsageError
from framework.huggingface.generating import generate, generation_options
from framework.huggingface.heads import classifier_class, reorder_head, saved_classes
from framework.huggingface.loading import load_model, load_tokenizer, model_name, tokenizer_of_model
from framework.metrics.losses import loss_as_metrics
from framework.registry import build_entry
from framework.tasks.huggingface_batches import (
    NOT_FOR_MODEL,
    REFERENCES,
    WORD_STARTS,
    Batch,
    Collator,
    HuggingFaceSettings,
    Kind,
    joins_words,
)
from framework.tasks.predicting import class_predictions, files_of_batch
from framework.tasks.text_scores import GeneratedTexts, build_scores
from framework.torch_compat import unwrapped
from framework.trainer import Trainer


class HuggingFaceTrainer(Trainer):
    """A sample is a dict: of the model's own arguments, or with the text that `huggingface.inputs` names."""

    def __init__(self, configs: Mapping[str, Any]) -> None:
        self.options = options = parse_section(HuggingFaceSettings, configs, "huggingface")
        super().__init__(configs)
        self._kind = kind = Kind.of(unwrapped(self.model))
        self._collator = Collator(options, kind, lambda: self.tokenizer)
        if options.metrics and not kind.generates:
            raise UsageError("huggingface.metrics scores generated text. For others, override build_evaluators.")
        self._scores = build_scores(options.metrics or ["exact_match"], "huggingface.metrics")
        self._keep_texts([vars(self).get("train_data"), *self.eval_data.values()])

    def _keep_texts(self, datasets: Iterable[Any]) -> None:
        """A text to read or to write may look like a number."""
        names = [
            *self.options.inputs,
            *([self.options.targets] if self._kind.generates and self.options.targets else ()),
        ]
        for part in (part for dataset in datasets for part in parts_of(dataset) if isinstance(part, Table)):
            part.keep_as_text(names)

    def build_predict_data(self) -> Mapping[str, Any]:
        self._keep_texts((splits := super().build_predict_data()).values())
        return splits

    def build_model(self) -> nn.Module:
        entry, classes = self.configs.get("model"), self.options.classes
        if model_name(entry) is None or classes is None:
            return super().build_model()
        head = {"auto_class": entry.get("auto_class") or classifier_class(entry), "ignore_mismatched_sizes": True}  # type: ignore[union-attr,arg-type]
        names = {"id2label": dict(enumerate(map(str, classes))), "label2id": {str(c): n for n, c in enumerate(classes)}}
        model: nn.Module = build_entry(head | names | entry, "model", known={"huggingface": load_model})  # type: ignore[operator]
        reorder_head(model, saved_classes(entry), list(map(str, classes)))  # type: ignore[arg-type]
        return model

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._load_tokenizer()
        if self.options.inputs and self._kind.classifies and self._kind.is_by_token and joins_words(tokenizer):
            # So that the exported tokenizer also gives each word of a list its space.
            spacing, words = self._load_tokenizer(add_prefix_space=True), ["It's", "(a)", "test"]
            if spacing(words, is_split_into_words=True).input_ids == tokenizer(" " + " ".join(words)).input_ids:
                return spacing
        return tokenizer

    def _load_tokenizer(self, **options: Any) -> Any:
        if self.options.tokenizer:
            return load_tokenizer(self.options.tokenizer, **options)
        if found := trained_tokenizer(self.configs) or tokenizer_of_model(self.configs.get("model"), **options):
            return found
        raise UsageError("The model is no huggingface entry, so name its tokenizer in huggingface.tokenizer.")

    def collate(self, samples: list[Any]) -> Batch:
        return self._collator(samples, with_targets=self.predicted_dataset() is None)

    def _call(self, batch: Batch) -> Any:
        return self.model(**{key: value for key, value in batch.items() if key not in NOT_FOR_MODEL})

    def _loss_of(self, outputs: Any) -> Tensor:
        if (loss := getattr(outputs, "loss", None)) is None:
            raise UsageError(
                'The model returned no loss. Give the samples "labels", or name their column in huggingface.targets. '
                "If they have those, give a model.auto_class with a head."
            )
        return loss  # type: ignore[no-any-return]

    def compute_loss(self, batch: Batch) -> Tensor:
        return self._loss_of(self._call(batch))

    def loss_count(self, batch: Batch) -> Tensor | None:
        if not (self._kind.is_by_token and "labels" in batch):
            return None
        return (batch["labels"][:, int(self._kind.is_causal) :] != NO_TARGET).sum()  # type: ignore[no-any-return]

    def build_evaluators(self, split: str) -> dict[str, Any]:
        return {"": GeneratedTexts(self._scores, lambda: self.eval_dir)} if self._kind.generates else {}

    def eval_step(self, batch: Batch) -> dict[str, Any]:
        outputs, labels = self._call(batch), batch.get("labels")
        metrics = loss_as_metrics(self._loss_of(outputs), self.loss_count(batch), self.device)
        if self._kind.generates and "" in self.evaluators:
            references = batch.get(REFERENCES) or self._decode(batch["labels"])
            self.evaluators[""].add(self.sample_numbers(), self._generate(batch), references)
        elif (
            self._kind.classifies
            and labels is not None
            and not labels.is_floating_point()
            and labels.ndim < outputs.logits.ndim
        ):
            metrics["accuracy"] = (outputs.logits.argmax(-1) == labels).sum(), (labels != NO_TARGET).sum()
        return metrics

    def predict_step(self, batch: Batch) -> dict[str, Any]:
        return files_of_batch(self) | (
            {"text": self._generate(batch)} if self._kind.generates else self._read_out(batch)
        )

    def _read_out(self, batch: Batch) -> dict[str, Any]:
        outputs, config = self._call(batch), self._kind.config
        if not self._kind.classifies or config.num_labels == 1 or config.problem_type == "regression":
            tensors = {name: value for name, value in outputs.items() if torch.is_tensor(value) and value.ndim > 0}
            by_token = self._kind.is_by_token or not self._kind.classifies
            mask = batch.get("attention_mask") if by_token else None
            return {name: _without_padding(value, mask) for name, value in tensors.items()}
        classes = self.options.classes or [config.id2label[number] for number in range(config.num_labels)]
        if outputs.logits.ndim == 3:
            rows = _without_padding(outputs.logits.argmax(-1), batch.get("attention_mask"))
            if WORD_STARTS in batch:
                rows = [row[starts] for row, starts in zip(rows, batch[WORD_STARTS], strict=True)]
            return {"classes": [[classes[number] for number in row.tolist()] for row in rows]}
        if config.problem_type == "multi_label_classification":
            return class_predictions(outputs.logits.sigmoid(), classes, multi_label=True)
        return class_predictions(outputs.logits.float().softmax(-1), classes)

    def _generate(self, batch: Batch) -> list[str]:
        inputs = {
            key: value for key, value in batch.items() if key not in (*NOT_FOR_MODEL, "labels", "decoder_input_ids")
        }
        options = generation_options(self.settings.eval.generate, self.tokenizer)
        return self._decode(generate(self.model, inputs, options))

    def _decode(self, ids: Tensor) -> list[str]:
        rows = [[token for token in row if token != NO_TARGET] for row in ids.tolist()]
        return [text.strip() for text in self.tokenizer.batch_decode(rows, skip_special_tokens=True)]


def _without_padding(values: Tensor, mask: Tensor | None) -> Any:
    if mask is None or values.shape[: mask.ndim] != mask.shape:
        return values
    return [row[kept.bool()] for row, kept in zip(values, mask, strict=True)]
