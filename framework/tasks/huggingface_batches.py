"""From a dataset's rows to the arguments of a Hugging Face model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from inspect import signature
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from framework.config.plain import to_plain
from framework.config.settings import Count, Patterns, Section
from framework.data.datasets.chat import NO_TARGET, PACKED
from framework.errors import UsageError, abridge, suggest
from framework.huggingface.kinds import CLASSIFIERS, base_of, is_for
from framework.registry import build_entry, build_function, parse_entry
from framework.tasks.token_batches import token_sample

Batch = dict[str, Any]
REFERENCES = "references"  # the targets as text
WORD_STARTS = "word_starts"  # for a text that is given as words, the place of each one's first token
NOT_FOR_MODEL = (REFERENCES, WORD_STARTS)
_OF_TEXT = {"input_ids", "labels", "position_ids", "attention_mask"}


class HuggingFaceSettings(Section):
    inputs: Annotated[Patterns, Field(max_length=2)] = Field(default=[])
    """The column with the text, or with a list of words. For pairs of texts, give two columns. Without this key, the
    model gets those fields of a sample that it accepts, such as `input_ids` or `pixel_values`."""
    targets: str | None = None
    """The column with the class, the number or the text to learn. The default is `labels` or `label`. A token
    classifier takes a list with a class for each word, and learns it at the first token of the word. If a sample has
    several classes or numbers, set `model.problem_type` to `"multi_label_classification"` or `"regression"`."""
    classes: Annotated[list[str | int], Field(min_length=2, strict=False)] | None = None
    """The names of the classes. The model then gets a head that classifies a whole text, image or sound, unless it is a
    token classifier already or you give `model.auto_class`."""
    prefix: str = ""
    """Text to put before each input, like `"summarize: "`."""
    max_length: Count | None = None
    """Inputs with more tokens are cut. The default is the limit of the tokenizer."""
    max_target_length: Count | None = None
    """The same for the texts to learn."""
    tokenizer: str | None = None
    """A name or a folder, if the tokenizer is not the model's own."""
    collator: Any = None
    """An entry for your own collator, like `{"name": "transformers.DataCollatorForLanguageModeling"}`. It is given the
    tokenizer."""
    metrics: Any = None
    """How to score generated text: `exact_match` (the default), `bleu`, `chrf`, `rouge`, `wer`, a torchmetrics class,
    or a function that takes all the texts and all their references."""


@dataclass(frozen=True)
class Kind:
    """What a model is for."""

    config: Any
    arguments: set[str]
    classifies: bool
    generates: bool  # from an encoder's input
    is_causal: bool  # so that it shifts the labels itself
    is_by_token: bool  # its loss is a mean over the labels that count, and not over samples
    reads_last_token: bool  # a decoder that classifies a whole text

    @classmethod
    def of(cls, model: nn.Module) -> "Kind":
        network = base_of(model)
        if not hasattr(network, "save_pretrained"):
            raise UsageError(f'A {type(network).__name__} is no Hugging Face model. Set model.name to "huggingface".')
        if is_for(model, "CTC") and network.config.ctc_loss_reduction != "mean":
            raise UsageError('The model sums its loss, and Samerun weighs means. Set model.ctc_loss_reduction="mean".')
        classifies = is_for(model, *CLASSIFIERS)
        generates = bool(getattr(network.config, "is_encoder_decoder", False) and network.can_generate())
        is_causal = not generates and is_for(model, "CausalLM", "ImageTextToText")
        is_by_token = generates or is_causal or is_for(model, "MaskedLM", "TokenClassification")
        reads_last_token = classifies and not is_by_token and hasattr(network, "score")
        arguments = set(signature(network.forward).parameters)
        return cls(network.config, arguments, classifies, generates, is_causal, is_by_token, reads_last_token)


class Collator:
    def __init__(self, options: HuggingFaceSettings, kind: Kind, tokenizer: Callable[[], Any]) -> None:
        """The tokenizer is asked for only if it is needed: a model of images has none."""
        self._options, self._kind, self._tokenizer = options, kind, tokenizer
        if options.targets and not (kind.generates or kind.classifies):
            raise UsageError(
                "huggingface.targets needs a classifier or a sequence-to-sequence model. Give huggingface.classes, or "
                "a model.auto_class. To train a causal model on answers, use the language_model task."
            )
        if options.inputs and tokenizer().pad_token_id is None:  # as with GPT-2
            tokenizer().pad_token = tokenizer().eos_token
        if options.inputs and getattr(kind.config, "pad_token_id", None) is None:
            kind.config.pad_token_id = tokenizer().pad_token_id
        pad = getattr(kind.config, "pad_token_id", None)
        if (
            options.inputs
            and kind.reads_last_token
            and pad != tokenizer().pad_token_id
            and pad in range(len(tokenizer()))
        ):
            # The model finds the last token by its own pad id, so the exported tokenizer must pad with that.
            tokenizer().pad_token = tokenizer().convert_ids_to_tokens(pad)
        self._join = None if options.collator is None else self._of_user(options.collator, "huggingface.collator")

    def _of_user(self, entry: Any, where: str) -> Any:
        """One that takes a tokenizer, as those of transformers do, is given the model's."""
        factory, options = parse_entry(entry, where, {})
        if isinstance(factory, type) and "tokenizer" in signature(factory).parameters:
            return build_entry({"name": factory, "tokenizer": self._tokenizer(), **options}, where, known={})
        return build_function(entry, where, 1, {})

    def __call__(self, samples: list[Any], with_targets: bool) -> Batch:
        if not all(isinstance(sample, Mapping) and PACKED not in sample for sample in samples):
            raise UsageError('For the huggingface task a sample is a dict. Give its dataset no "inputs" and no "pack".')
        rows = list(map(self._inputs, samples))
        for row, sample in zip(rows, samples, strict=True) if with_targets else ():
            row |= self._targets(sample, row)
        ours = {key: [row.pop(key) for row in rows] for key in NOT_FOR_MODEL if key in rows[0]}
        return {**(self._join(rows) if self._join else self._pad(rows, with_targets)), **ours}

    def _inputs(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """Columns that the model does not take are left out, unless a collator of the user's reads the samples."""
        options, fields = self._options, sample
        if options.inputs:
            fields = self._tokenized([_column(sample, name, "inputs") for name in options.inputs])
        taken = fields.keys() if options.collator and not options.inputs else {*self._kind.arguments, WORD_STARTS}
        if not (row := {key: fields[key] for key in fields if key in taken and key not in ("label", "labels")}):
            found = abridge(sample, 8)
            raise UsageError(
                f"A sample has {found}, of which the model takes none. Name its text in huggingface.inputs."
            )
        return row

    def _tokenized(self, texts: list[Any]) -> Mapping[str, Any]:
        options, cut = self._options, {"truncation": True, "max_length": self._options.max_length}
        if all(isinstance(text, str | int | float) for text in texts):
            return self._tokenizer()(options.prefix + str(texts[0]), *map(str, texts[1:]), **cut)  # type: ignore[no-any-return]
        if options.prefix or not all(isinstance(t, list) and all(isinstance(word, str) for word in t) for t in texts):
            raise UsageError(
                f"huggingface.inputs should name text, or lists of words with no prefix, not {str(texts[0])[:60]}. "
                "If the samples are tokenized already, leave it out."
            )
        spaced = [[f" {word}" if word else word for word in words] for words in texts]
        found = self._tokenizer()(*(spaced if self._joins_words else texts), is_split_into_words=True, **cut)
        if not (self._kind.classifies and self._kind.is_by_token):
            return found  # type: ignore[no-any-return]
        starts = {word: place for place, word in reversed(list(enumerate(found.word_ids()))) if word is not None}
        for word in (texts[0][n] for n in range(max(starts, default=0)) if n not in starts):
            raise UsageError(
                f"The word {word!r} gives no token, so it can get no class. Take it out of {texts[0][:8]}."
            )
        return {**found, WORD_STARTS: sorted(starts.values())}

    @cached_property
    def _joins_words(self) -> bool:
        return joins_words(self._tokenizer())

    def _several_labels(self, target: Any, row: Mapping[str, Any]) -> Any:
        """A classifier's: one for each word or token, or several for the sample."""
        values, config = torch.as_tensor(target).tolist() if hasattr(target, "ndim") else target, self._kind.config
        if self._kind.is_by_token:
            numbers = [value if value == NO_TARGET else self._class_number(value) for value in values]
            by_place = dict(zip(row.get(WORD_STARTS, ()), numbers, strict=False))  # the text may have been cut
            return [by_place.get(n, NO_TARGET) for n in range(len(row["input_ids"]))] if by_place else numbers
        if config.num_labels > 1 and config.problem_type not in ("multi_label_classification", "regression"):
            raise UsageError(
                f"A sample has several targets, {str(values)[:60]}. Say what they are: set model.problem_type to "
                '"multi_label_classification" or "regression".'
            )
        if all(isinstance(value, str) for value in values):
            chosen = set(map(self._class_number, values))
            return [float(number in chosen) for number in range(config.num_labels)]
        if len(values) != config.num_labels:
            raise UsageError(f"A sample has the targets {values}. Give {config.num_labels} numbers, or classes' names.")
        return list(map(float, values))

    def _targets(self, sample: Mapping[str, Any], row: Mapping[str, Any]) -> dict[str, Any]:
        options = self._options
        if (name := options.targets or next((key for key in ("labels", "label") if key in sample), None)) is None:
            return {}
        target = _column(sample, name, "targets")
        if not isinstance(target, str | int | float):
            words = sample[options.inputs[0]] if WORD_STARTS in row else target
            if len(words) != len(target):
                raise UsageError(
                    f"A sample has {len(target)} targets for its {len(words)} words: {words[:8]}. Correct that sample."
                )
            return {"labels": self._several_labels(target, row) if self._kind.classifies else target}
        if self._kind.generates:
            found = self._tokenizer()(text_target=str(target), truncation=True, max_length=options.max_target_length)
            return {"labels": found["input_ids"], REFERENCES: str(target)}
        if self._kind.is_by_token:  # a class, which is for another task
            return {}
        return {"labels": self._class_number(target) if self._kind.classifies else target}

    def _class_number(self, target: Any) -> float:
        """A class is given by its name, or else by its number."""
        config = self._kind.config
        if config.num_labels == 1 and not isinstance(target, str):
            return float(target)
        names = {str(name): int(number) for number, name in config.id2label.items()}
        target = int(target) if isinstance(target, float) and target.is_integer() else target
        if isinstance(target, bool):  # a file's true or TRUE, which as a number would be the second class
            names = {name.title(): number for name, number in names.items()}
        if str(target) in names:
            return names[str(target)]
        if any(name.lstrip("-").isdecimal() for name in names) or target not in range(config.num_labels):
            raise UsageError(
                f"A sample has the target {target!r}, which is no class. {suggest(target, names)} List the classes in "
                "huggingface.classes, or for a regression set model.num_labels to 1."
            )
        return int(target)

    def _pad(self, rows: list[dict[str, Any]], with_targets: bool) -> Batch:
        """On the right, whatever the tokenizer prefers, so that no token's position depends on its batch."""
        if self._kind.is_causal and with_targets and "position_ids" in rows[0] and rows[0].keys() <= _OF_TEXT:
            return _in_one_row(rows)
        if "input_ids" in rows[0] and "attention_mask" not in rows[0] and "attention_mask" in self._kind.arguments:
            rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows]
        fill, batch = {"input_ids": getattr(self._kind.config, "pad_token_id", None) or 0, "labels": NO_TARGET}, {}
        for key in rows[0]:
            values = [torch.as_tensor(row[key]) for row in rows]
            batch[key] = pad_sequence(values, True, fill.get(key, 0)) if values[0].ndim else torch.stack(values)
        if self._kind.is_causal and "labels" not in batch:
            batch["labels"] = batch["input_ids"].where(batch["attention_mask"].bool(), NO_TARGET)
        return batch


def joins_words(tokenizer: Any) -> bool:
    """Whether a list of words comes out with no spaces. A byte-level tokenizer makes a space part of the next word."""
    if not tokenizer.is_fast:
        return False
    tokens = tokenizer.backend_tokenizer.encode(["a", "b"], is_pretokenized=True, add_special_tokens=False).ids
    in_text = tokenizer.backend_tokenizer.encode("a b", add_special_tokens=False).ids
    return bool(tokens != in_text)


def _in_one_row(rows: list[dict[str, Any]]) -> Batch:
    """transformers keeps the documents of a pack apart by their positions, but only if it is given no mask."""
    samples = list(map(token_sample, rows))
    positions = [torch.arange(len(s.ids)) if s.positions is None else s.positions for s in samples]
    labels = [torch.cat([torch.tensor([NO_TARGET]), sample.labels[1:]]) for sample in samples]
    joined = {"input_ids": [sample.ids for sample in samples], "labels": labels, "position_ids": positions}
    return {key: torch.cat(values)[None] for key, values in joined.items()}


def _column(sample: Mapping[str, Any], name: str, key: str) -> Any:
    if name not in sample:
        raise UsageError(f"huggingface.{key}: a sample has no {name!r}. {suggest(name, sample)}")
    if sample[name] is None:
        raise UsageError(f"A sample has nothing in {name!r}: {str(to_plain(sample))[:200]}. Fill it in, or remove it.")
    return to_plain(sample[name]) if getattr(sample[name], "ndim", 1) == 0 else sample[name]
