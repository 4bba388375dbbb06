"""The tokenizer and the template that a config trains with. Evaluation, prediction and export need the same."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from framework.errors import UsageError
from framework.huggingface.loading import load_tokenizer, model_name, tokenizer_of_model


def chat_defaults(model: Any, train: Any) -> dict[str, Any]:
    """From the entries of the model and of the training set."""
    entry = next(_chat_entries(train), {})
    of_model = {"tokenizer": model} if model_name(model) else {}
    return of_model | {key: entry[key] for key in ("tokenizer", "template") if entry.get(key) is not None}


def trained_tokenizer(configs: Mapping[str, Any]) -> Any:
    """It needs none of the data. None if the training set is no `chat`."""
    data = configs.get("data")
    train = data.get("train") if isinstance(data, Mapping) else None
    return chat_tokenizer(**chat_defaults(configs.get("model"), train)) if any(_chat_entries(train)) else None


def _chat_entries(spec: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(spec, Mapping) and spec.get("name") == "chat":
        yield spec
    elif isinstance(spec, Mapping) and spec.get("name") in ("subset", "weighted", "concat"):
        inner = spec.get("datasets")
        for entry in inner if isinstance(inner, list | tuple) else [spec.get("dataset")]:
            yield from _chat_entries(entry)


def chat_tokenizer(tokenizer: Any = None, template: str | bool | None = None) -> Any:
    """`tokenizer` may be a name, a folder or the model's entry."""
    if tokenizer is None:
        raise UsageError('The chat dataset needs a "tokenizer", since the model is no huggingface entry. Name one.')
    if isinstance(tokenizer, str | Path | Mapping):
        tokenizer = tokenizer_of_model(tokenizer) or load_tokenizer(str(tokenizer))
    if not tokenizer.is_fast:
        raise UsageError(f"{type(tokenizer).__name__} cannot say where its tokens lie. Use a fast tokenizer.")
    if not (template in (None, False) or (isinstance(template, str) and "{" in template)):
        raise UsageError(f'"template" should be the text of a Jinja template, or False for none, not {template!r}.')
    if template is not None:
        tokenizer.chat_template = template or None
    return tokenizer
