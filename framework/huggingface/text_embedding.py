"""A Hugging Face encoder as a model of embeddings: from texts to tokens, and from the tokens' states to one vector."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from framework.errors import UsageError
from framework.huggingface.loading import load_model, load_tokenizer, model_name, saved_config, tokenizer_of_model
from framework.huggingface.sentence_files import NotInCache, Recipe, read_recipe, write_recipe
from framework.registry import build_entry

# The keys of the section `contrastive` that decide an embedding, and so go into an export.
EXPORTED_KEYS = ("pooling", "max_length", "query_prompt", "document_prompt", "similarity")
_NO_LIMIT = 10**9  # a tokenizer that has none gives a number above this


def build_encoder(entry: Any) -> nn.Module | None:
    """A `huggingface` entry's model without its head or its decoder. None for another entry."""
    if model_name(entry) is None:
        return None
    if not entry.get("auto_class"):
        saved = saved_config(entry)
        is_half = saved.is_encoder_decoder or "".join(saved.architectures or ()).endswith("EncoderModel")  # as of T5
        entry = {**entry, "auto_class": "AutoModelForTextEncoding" if is_half else "AutoModel"}
    return build_entry(entry, "model", known={"huggingface": load_model})  # type: ignore[no-any-return]


def _text_encoder_in(model: nn.Module) -> Any:
    return next((part for part in model.modules() if getattr(type(part), "main_input_name", "") == "input_ids"), None)


def is_text_encoder(model: nn.Module) -> bool:
    """Or whether it holds one."""
    return _text_encoder_in(model) is not None


def tokenizer_for(entry: Any, name: str | None) -> Any:
    """It pads on the right, so that no token's position depends on its batch."""
    tokenizer = load_tokenizer(name) if name else tokenizer_of_model(entry)
    if tokenizer is None:
        raise UsageError("The samples have texts, and the model has no tokenizer. Name one in contrastive.tokenizer.")
    if tokenizer.pad_token is None:  # as with GPT-2
        tokenizer.pad_token = tokenizer.eos_token
    tokenizer.padding_side = "right"
    return tokenizer


class TextEmbedding:
    """Follows the section `contrastive`, and then a sentence-transformers model's files, and then its defaults."""

    def __init__(self, model: nn.Module, entry: Any, tokenizer: Any, options: Any) -> None:
        self._tokenizer, self._similarity = tokenizer, options.similarity
        self._config = config = getattr(_text_encoder_in(model), "config", None)
        is_causal = "".join(getattr(config, "architectures", None) or ()).endswith("ForCausalLM")
        recipe = _recipe_of(entry, options) or Recipe(
            ("lasttoken" if is_causal and getattr(config, "is_causal", True) else "mean",)
        )
        prompts = {"query": options.query_prompt, "document": options.document_prompt}
        self._recipe = recipe = replace(
            recipe,
            pooling=(options.pooling,) if options.pooling else recipe.pooling,
            max_length=self._max_length(options.max_length, recipe.max_length),
            prompts={**recipe.prompts, **{name: text for name, text in prompts.items() if text is not None}},
        )
        if not recipe.pools_prompt and any(recipe.prompts[name] for name in prompts):
            raise UsageError(
                f"{model_name(entry)} leaves a prompt's tokens out of the pooling, which Samerun cannot. Set "
                'contrastive.query_prompt and document_prompt to "", or choose another model.'
            )

    def _max_length(self, given: int | None, of_files: int | None) -> int | None:
        positions = getattr(self._config, "max_position_embeddings", None)
        positions = positions if isinstance(positions, int) and positions > 0 else _NO_LIMIT
        if given and given > positions:
            raise UsageError(f"contrastive.max_length is {given}, and the model has {positions} positions. Lower it.")
        length = given or of_files or min(self._tokenizer.model_max_length, positions)
        return length if length < _NO_LIMIT else None

    @property
    def prompts_differ(self) -> bool:
        return self._recipe.prompts["query"] != self._recipe.prompts["document"]

    @cached_property
    def _why_texts_are_alike(self) -> str | None:
        """It matters only to those who tokenize here, and not in a `collate` of their own."""
        tokenizer, length = self._tokenizer, self._recipe.max_length
        if len(tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)) < 2:  # transformers makes one up
            return (
                f"The tokenizer of {tokenizer.name_or_path} has no vocabulary, as when a model is saved without it. "
                "Save it in that folder, or name one in contrastive.tokenizer."
            )
        for prompt in (self._recipe.prompts[name] for name in ("query", "document")):
            if length and (taken := len(tokenizer(prompt.rstrip())["input_ids"])) >= length:
                return (
                    f"The prompt {prompt!r} and the special tokens take {taken} tokens, and texts are cut at {length}, "
                    "so nothing of a text is left. Raise contrastive.max_length, or shorten the prompt."
                )
        return None

    def tokenize(self, texts: list[str], column: int) -> dict[str, Tensor]:
        """Column 0 has the queries."""
        if self._why_texts_are_alike:
            raise UsageError(self._why_texts_are_alike)
        prompt, length = self._recipe.prompts["document" if column else "query"], self._recipe.max_length
        texts = [(prompt + text).lower() if self._recipe.lowercases else prompt + text for text in texts]
        cut = {"truncation": length is not None, "max_length": length}
        return dict(self._tokenizer(texts, padding=True, return_attention_mask=True, return_tensors="pt", **cut))

    def pool(self, outputs: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        """From what the encoder gave for these inputs."""
        if (states := getattr(outputs, "last_hidden_state", None)) is None:
            raise UsageError(
                f"The model gave a {type(outputs).__name__} with no last_hidden_state to pool. Leave out "
                "model.auto_class, or override encode(self, inputs, column)."
            )
        states = states.to(torch.promote_types(states.dtype, torch.float32))
        mask = inputs["attention_mask"] if "attention_mask" in inputs else torch.ones_like(inputs["input_ids"])
        pooled = torch.cat([_pool(states, mask[..., None].long(), mode) for mode in self._recipe.pooling], 1)
        return (normalize(pooled, dim=1) if self._recipe.normalizes else pooled)[:, : self._recipe.dimensions]

    def save(self, folder: Path) -> None:
        """Beside the encoder and its tokenizer, this makes a folder that `SentenceTransformer` opens."""
        write_recipe(self._recipe, self._config.hidden_size, self._similarity, folder)  # type: ignore[union-attr]


def _recipe_of(entry: Any, options: Any) -> Recipe | None:
    if model_name(entry) is None or not entry.get("model"):
        return None
    try:
        return read_recipe(entry)
    except NotInCache:
        if options.pooling is None:
            raise
        return None


def _pool(states: Tensor, mask: Tensor, mode: str) -> Tensor:
    if mode == "max":
        return states.masked_fill(mask == 0, -torch.inf).amax(1)
    places = mask.cumsum(1) * mask  # from 1, and 0 for padding
    is_last = places == places.amax(1, keepdim=True)
    weights = {"cls": places == 1, "lasttoken": is_last * mask, "weightedmean": places}.get(mode, mask)
    count = weights.sum(1).clamp(min=1)
    return (states * weights).sum(1) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)
