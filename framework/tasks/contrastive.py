"""Embeddings, with negatives from the whole batch however it is cut: GradCache (Gao et al., 2021)."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from framework.config.settings import Count, Positive, Section
from framework.config.validation import parse_section
from framework.engine.step import Step
from framework.errors import UsageError
from framework.huggingface.loading import model_name
from framework.huggingface.sentence_files import Pooling
from framework.huggingface.text_embedding import TextEmbedding, build_encoder, is_text_encoder, tokenizer_for
from framework.metrics.losses import named_terms
from framework.registry import build_function, subclasses_in
from framework.seeding import generators_kept
from framework.tasks import gradient_cache
from framework.tasks.contrastive_batches import (
    Columns,
    Encoded,
    collate_columns,
    keep_texts,
    model_inputs,
    named_embeddings,
    refuse_targets,
)
from framework.tasks.contrastive_roles import Roles, first_sample
from framework.tasks.gradient_cache import Cached
from framework.tasks.info_nce import InfoNCE
from framework.tasks.retrieval import Retrieval
from framework.tasks.table_entries import table_entries
from framework.torch_compat import LossModule
from framework.trainer import Trainer


class ContrastiveSettings(Section):
    temperature: Positive = 0.05
    """InfoNCE divides the similarities by this. It is 1 / `scale` of sentence-transformers."""
    learn_temperature: bool = False
    """Train the temperature too, from that value."""
    symmetric: bool = False
    """Each positive must also find its anchor, as in CLIP. The loss is the mean of the two ways."""
    mask_duplicates: bool = True
    """A text or an id that the batch itself shows to match an anchor is no negative for it."""
    similarity: Literal["cosine", "dot"] = "cosine"
    """How InfoNCE and the evaluation compare two embeddings."""
    loss: Any = None
    """An entry for a loss in place of InfoNCE, like `"TripletMarginLoss"`. It is called with each column's embeddings
    of the whole batch. If it is a module, its parameters train."""
    columns: Annotated[list[str], Field(min_length=2, strict=False)] | None = None
    """In a sample that is a dict, the names of the anchor, the positive and any hard negatives."""
    pooling: Pooling | None = None
    """How the tokens of a text become one vector. By default it is as a sentence-transformers model's files say. For
    other models it is `"mean"`, or `"lasttoken"` if their class ends in `ForCausalLM`."""
    max_length: Count | None = None
    """Texts with more tokens are cut. The default is the model's own limit."""
    query_prompt: str | None = None
    """Text to put before each anchor, like `"query: "`. The default is in a sentence-transformers model's files."""
    document_prompt: str | None = None
    """The same for the other columns."""
    tokenizer: str | None = None
    """A name or a folder, if the tokenizer is not the model's own."""


class ContrastiveTrainer(Trainer):
    """A sample has an anchor, its positive, and any number of hard negatives. A batch is a list of those columns."""

    transient = ("options", "texts", "tokenizer", "_roles")

    def __init__(self, configs: Mapping[str, Any]) -> None:
        if model_name(configs.get("model")) and type(self).encode is ContrastiveTrainer.encode:
            refuse_targets(configs.get("data"))
        super().__init__(configs)
        gradient_cache.check_optimizer(self.optimizer)
        self.criterion = self.build_criterion()
        if isinstance(self.criterion, nn.Module) and list(self.criterion.to(self.device).parameters()):
            self.train_criterion(self.criterion)
        if hasattr(self.model, "get_text_features") and type(self).encode is ContrastiveTrainer.encode:
            raise UsageError("The model has several towers. Override encode(self, inputs, column) to choose one.")
        self._has_texts = is_text_encoder(self.model)
        if self._has_texts:
            keep_texts([vars(self).get("train_data"), *self.eval_data.values()])
        if self._has_texts and type(self).collate is ContrastiveTrainer.collate:
            _ = self.texts  # now, and not in each loader worker
        self._roles = Roles(self.options.columns)
        self._learn_roles(self.eval_data.values())

    # The method.

    def encode(self, inputs: Any, column: int) -> Tensor:
        """Return a row for each sample of one column of a batch. The anchors are column 0."""
        outputs = self.model(**inputs) if isinstance(inputs, Mapping) else self.model(inputs)
        return self.texts.pool(outputs, inputs) if self._has_texts and not torch.is_tensor(outputs) else outputs

    def batch_loss(self, embeddings: list[Tensor], ids: list[Tensor]) -> Any:
        """Return the whole batch's loss, or a dict of terms. Both lists go by column. Equal inputs have equal `ids`."""
        if not isinstance(self.criterion, InfoNCE):
            return self.criterion(*embeddings)
        if self.options.learn_temperature:
            self.log("temperature", self.criterion.temperature.detach())
        return self.criterion(embeddings, ids if self.options.mask_duplicates else None)

    def take_step(self, step: Step) -> None:
        # 1. Encode every micro-batch, and keep no activations.
        with gradient_cache.buffers_kept(self.model):
            parts = dict(step.gather(zip(step.numbers, step.map(self._encoded), strict=True)))
        # 2. The loss of the whole batch, and its gradients as far back as the embeddings.
        whole = Encoded.join(list(parts.values()))
        self._check_has_negatives(whole)
        with torch.enable_grad(), gradient_cache.sharded_layers_refused(self.model):
            embeddings = [column.requires_grad_() for column in whole.embeddings]
            terms = named_terms(self.batch_loss(embeddings, whole.ids), self.device)
            cache = gradient_cache.differentiate(terms, embeddings, self.optimizer, self.model)
        # 3. Encode each micro-batch again, with the same dropout, and carry its rows of the gradients to the weights.
        cached = cache.split(parts, step.numbers, step.batches)
        step.update(cached)
        gradient_cache.check_repeated(cached, self.settings.train.precision)

    def compute_loss(self, batch: Cached) -> dict[str, Tensor]:
        """It has the value of the whole batch's loss, and this micro-batch's part of the gradient."""
        return batch.loss(self._encode_all(batch.columns))

    def loss_count(self, batch: Cached) -> int:
        return batch.size

    def _encode_all(self, batch: Columns) -> list[Tensor]:
        return [self.encode(model_inputs(inputs), column) for column, inputs in enumerate(batch)]

    def _encoded(self, batch: Columns) -> Encoded:
        return Encoded.of(batch, self._encode_all(batch), compares_floats=self.split is not None)

    def _check_has_negatives(self, whole: Encoded) -> None:
        is_info_nce = isinstance(self.criterion, InfoNCE) and type(self).batch_loss is ContrastiveTrainer.batch_loss
        if is_info_nce and sum(map(len, whole.ids)) == 2 and 1 in self.settings.train.batch_sizes:
            raise UsageError(
                "A batch of one pair has no negatives, so its loss is always 0. Raise train.batch_size. To save "
                "memory, lower train.micro_batch_size."
            )

    # Building.

    @cached_property
    def options(self) -> ContrastiveSettings:
        return parse_section(ContrastiveSettings, self.configs, "contrastive")

    def build_model(self) -> nn.Module:
        return build_encoder(self.configs.get("model")) or super().build_model()

    def build_criterion(self) -> Callable[..., Any]:
        options, of_info_nce = self.options, ("temperature", "learn_temperature", "symmetric", "mask_duplicates")
        if options.loss is None:
            return InfoNCE(options.temperature, options.learn_temperature, options.symmetric, options.similarity)
        for key in sorted(options.model_fields_set.intersection(of_info_nce)):
            raise UsageError(f"contrastive.{key} is for InfoNCE, which contrastive.loss replaces. Leave one out.")
        return build_function(options.loss, "contrastive.loss", 2, known=subclasses_in(nn, LossModule))

    @cached_property
    def tokenizer(self) -> Any:
        return tokenizer_for(self.configs.get("model"), self.options.tokenizer)

    @cached_property
    def texts(self) -> TextEmbedding:
        """How texts become tokens, and the tokens' states one vector. Other kinds of samples never ask for it."""
        return TextEmbedding(self.model, self.configs.get("model"), self.tokenizer, self.options)

    def collate(self, samples: list[Any]) -> Columns:
        if self.predicted_dataset() is None:
            purpose: Literal["train", "evaluate"] = "train" if self.split is None else "evaluate"
            return collate_columns(samples, self._roles, lambda: self.texts, self._has_texts, purpose)
        tables = table_entries(self.settings.data.predicted_splits.get(self.split or ""))
        if len(names := {str(table.get("inputs")) for table in tables}) == 1:  # it has taken the text's name away
            samples = [dict.fromkeys(names, sample) if isinstance(sample, str) else sample for sample in samples]
        return collate_columns(samples, self._roles, lambda: self.texts, self._has_texts, "predict")

    def _learn_roles(self, others: Iterable[Any]) -> None:
        """Columns have the order that their names have in the training set. It is opened only if names need that."""
        if self.options.columns or type(self).collate is not ContrastiveTrainer.collate:
            return
        with generators_kept(self.device):
            trained = vars(self).get("train_data")
            if trained is None and any(isinstance(first_sample(other), Mapping | str) for other in others):
                with suppress(UsageError, OSError):  # an evaluation or a prediction may do without
                    trained = self.build_train_data()
            if not isinstance(trained, IterableDataset):  # whose order is not known, and must not follow another's
                self._roles = Roles().knowing(map(first_sample, (trained, *self.eval_data.values())))

    # Evaluation and prediction.

    def build_evaluators(self, split: str) -> dict[str, Any]:
        return {"": Retrieval(self.options.similarity, self.device)}

    def eval_step(self, batch: Columns) -> dict[str, Any]:
        self.evaluators[""].add(self.sample_numbers()[0], self._encoded(batch))
        return {}

    def build_predict_data(self) -> Mapping[str, Any]:
        splits = super().build_predict_data()
        if self._has_texts:
            keep_texts(splits.values())
        if not self._roles.pairs:
            self._learn_roles(splits.values())
        return splits

    def predict_step(self, batch: Columns) -> dict[str, Any]:
        """A sample to predict may lack some columns."""
        return named_embeddings({n: self.encode(inputs, n) for n, inputs in enumerate(batch) if inputs is not None})
