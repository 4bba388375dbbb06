"""The tokenizer and the template that a config trains with. Evaluation, prediction and export need the same."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.errors import UsageError
from framework.huggingface.loading import load_tokenizer, tokenizer_of_model

WITH_TURNS = ("chat", "preferences", "prompts")  # the datasets that apply a chat template


def chat_defaults(model: Any, train: Any) -> dict[str, Any]:
    """From the entries of the model and of the training set."""
    entry = next(_entries(train, *WITH_TURNS), None) or next(_entries(train, "documents"), {})
    of_model = {"tokenizer": model} if isinstance(model, Mapping) and model.get("name") == "huggingface" else {}
    return of_model | {key: entry[key] for key in ("tokenizer", "template") if entry.get(key) is not None}


def trained_tokenizer(configs: Mapping[str, Any]) -> Any:
    """It needs none of the data. None if the training set is no built-in one of text."""
    defaults = chat_defaults(configs.get("model"), _training_entry(configs))
    if trains_on(configs, *WITH_TURNS):
        return chat_tokenizer(**defaults)
    return fast_tokenizer(defaults.get("tokenizer"), "documents") if trains_on(configs, "documents") else None


def vocabulary_digest(configs: Mapping[str, Any]) -> str | None:
    """Of what each id stands for in the `trained_tokenizer`. None if there is none, or if it is not at hand."""
    with suppress(UsageError):
        if (tokenizer := trained_tokenizer(configs)) is not None:
            return hashlib.sha256(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()
    return None


def trains_on(configs: Mapping[str, Any], *names: str) -> bool:
    return any(_entries(_training_entry(configs), *names))


def _training_entry(configs: Mapping[str, Any]) -> Any:
    return data.get("train") if isinstance(data := configs.get("data"), Mapping) else None


def _entries(spec: Any, *names: str) -> Iterator[Mapping[str, Any]]:
    if isinstance(spec, Mapping) and spec.get("name") in names:
        yield spec
    elif isinstance(spec, Mapping) and spec.get("name") in ("subset", "weighted", "concat"):
        inner = spec.get("datasets")
        for entry in inner if isinstance(inner, list | tuple) else [spec.get("dataset")]:
            yield from _entries(entry, *names)


def fast_tokenizer(given: Any, dataset: str) -> Any:
    """`given` may be a tokenizer, a name, a folder or the model's entry."""
    tokenizer = given
    if isinstance(given, str | Path | Mapping):
        tokenizer = tokenizer_of_model(given) if isinstance(given, Mapping) else load_tokenizer(str(given))
    if tokenizer is None:
        cause = "the model's entry names none" if given else "the model is no huggingface entry"
        raise UsageError(f'The {dataset} dataset needs a "tokenizer", since {cause}. Name one.')
    if not getattr(tokenizer, "is_fast", False):
        raise UsageError(
            f"The {dataset} dataset needs a fast tokenizer of transformers, not {type(tokenizer).__name__}."
        )
    return tokenizer


def chat_tokenizer(tokenizer: Any = None, template: str | bool | None = None, dataset: str = "chat") -> Any:
    tokenizer = fast_tokenizer(tokenizer, dataset)
    if not (template in (None, False) or (isinstance(template, str) and "{" in template)):
        raise UsageError(f'"template" should be the text of a Jinja template, or False for none, not {template!r}.')
    if template is not None:
        tokenizer.chat_template = template or None
    return tokenizer


def check_length_options(dataset: str, max_length: Any, too_long: Any, may_cut: bool = True) -> None:
    choices = ("error", "cut", "drop") if may_cut else ("error", "drop")
    if not (type(max_length) is int and max_length > 1 and too_long in choices):
        raise UsageError(
            f'The {dataset} dataset\'s "max_length" should be a number of tokens and "too_long" one of {choices}, not '
            f"{max_length!r} and {too_long!r}."
        )


def too_long_error(account: str, file: Path, line: int, lengths: Any, choices: str) -> UsageError:
    """`lengths` are those of the rows that are too long, and the first of these is at `line`."""
    return UsageError(
        f"{account} The first is line {line} of {file}, with {lengths[0]}, and the longest has {max(lengths)}. Raise "
        f'it, or set "too_long" to {choices}.'
    )
