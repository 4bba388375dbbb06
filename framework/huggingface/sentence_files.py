"""The files in which a sentence-transformers model says how a text becomes a vector. That library is not needed."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any, Literal, get_args

from framework.errors import UsageError, abridge
from framework.huggingface.loading import hub_options

Pooling = Literal["mean", "cls", "lasttoken", "max", "mean_sqrt_len_tokens", "weightedmean"]

FILES = _MODULES, _OF_ENCODER, _OF_MODEL = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
_EARLY_FAMILIES = ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")  # with a file name each
# In older files, each kind of pooling had a switch. Several are joined in this order.
_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# Settings of a module that change nothing, as long as they have these values.
_AS_WE_DO: dict[str, Any] = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
    "unpad_inputs": True,
}
_AS_WE_NORMALIZE: dict[str, Any] = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
}


@dataclass(frozen=True)
class Recipe:
    """All that decides an embedding, beside the encoder and its tokenizer."""

    pooling: tuple[str, ...]
    max_length: int | None = None
    lowercases: bool = False
    normalizes: bool = False
    dimensions: int | None = None  # that are kept
    prompts: Mapping[str, str] = field(default_factory=lambda: {"query": "", "document": ""})
    pools_prompt: bool = True


class NotInCache(UsageError):
    """The Hub cannot be reached, and the cache does not know whether the model has a file."""


def read_recipe(entry: Mapping[str, Any]) -> Recipe | None:
    """None if the pretrained model of this `huggingface` entry has no such files."""
    if not (modules := _read(entry, _MODULES, must_know=True)):
        return None
    kinds = [_kind(module) for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]) or modules[0]["path"]:
        raise _refusal(entry, f"the modules {abridge(kinds, 8)}")
    names = (_OF_ENCODER, *(f"sentence_{family}_config.json" for family in _EARLY_FAMILIES))
    encoder: dict[str, Any] = next(filter(None, (_read(entry, name) for name in names)), {})
    pooling, *normalize = (_read(entry, f"{module['path']}/config.json") for module in modules[1:])
    model = _read(entry, _OF_MODEL) or {}
    if pooling is None:
        raise UsageError(f"{entry['model']} lacks {modules[1]['path']}/config.json. Copy or download all its files.")
    max_length, lowercases = encoder.pop("max_seq_length", None), encoder.pop("do_lower_case", False)
    for settings, usual in ((encoder, _AS_WE_DO), *((own or {}, _AS_WE_NORMALIZE) for own in normalize)):
        for key in (key for key, value in settings.items() if value and value != usual.get(key)):
            raise _refusal(entry, f"the setting {key} = {settings[key]}")
    modes = pooling.get("pooling_mode") or [mode for mode, key in _SWITCHES.items() if pooling.get(key)] or "mean"
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    for mode in (mode for mode in modes if mode not in get_args(Pooling)):
        raise _refusal(entry, f"the pooling {mode}")
    return Recipe(
        modes,
        max_length,
        lowercases,
        bool(normalize),
        model.get("truncate_dim"),
        _prompts(model),
        pooling.get("include_prompt", True),
    )


def _kind(module: Mapping[str, str]) -> str:
    """The library has moved its classes between packages."""
    path = module["type"]
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def _prompts(model: Mapping[str, Any]) -> dict[str, str]:
    prompts = {name: text or "" for name, text in (model.get("prompts") or {}).items()}
    default = prompts.get(model.get("default_prompt_name"), "")
    document = next((prompts[name] for name in ("document", "passage", "corpus") if name in prompts), default)
    return {"query": default, "document": document} | prompts


def _refusal(entry: Mapping[str, Any], what: str) -> UsageError:
    return UsageError(
        f"The sentence-transformers model {entry['model']} has {what}, and Samerun would embed otherwise. It applies "
        "a plain Transformer at the top of the folder, Pooling and Normalize. Choose another model, or override "
        "build_model, collate and encode."
    )


def _read(entry: Mapping[str, Any], name: str, must_know: bool = False) -> Any:
    """None if there is no such file."""
    name = str(PurePosixPath(entry.get("subfolder") or "", name))
    is_folder = Path(entry["model"]).is_dir()
    file = Path(entry["model"], name) if is_folder else _download(entry, name, must_know)
    if file is None or not file.exists():
        return None
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise UsageError(f"{file} is no valid JSON ({error}). Correct it, or download it again.") from None


def _download(entry: Mapping[str, Any], name: str, must_know: bool) -> Path | None:
    import huggingface_hub as hub
    from huggingface_hub.utils import EntryNotFoundError, LocalEntryNotFoundError

    options = {key: value for key, value in hub_options(entry).items() if key not in ("subfolder", "trust_remote_code")}
    try:
        return Path(hub.hf_hub_download(str(entry["model"]), name, **options))
    except LocalEntryNotFoundError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status == HTTPStatus.NOT_FOUND:  # from a mirror, which lacks the Hub's own header for that
            return None
        where = {key: options.get(key) for key in ("cache_dir", "revision")}
        if (must_know or status) and hub.try_to_load_from_cache(str(entry["model"]), name, **where) is None:
            raise NotInCache(
                f"The Hub cannot be reached, and its cache does not tell whether {entry['model']} has a {name} that "
                "says how to embed. Run once with a connection, or name a folder. If it has none, give "
                "contrastive.pooling."
            ) from None
    except EntryNotFoundError:
        pass
    return None


def write_recipe(recipe: Recipe, width: int, similarity: str, folder: Path) -> None:
    """In the older form where that can say it, because every version of the library reads that."""
    kinds = ["Transformer", "Pooling", "Normalize"][: 3 if recipe.normalizes else 2]
    modules = [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    pooling: dict[str, Any] = {key: mode in recipe.pooling for mode, key in _SWITCHES.items()}
    if tuple(mode for mode in _SWITCHES if mode in recipe.pooling) != recipe.pooling:
        pooling = {"pooling_mode": recipe.pooling}
    has_one_prompt = recipe.prompts["query"] and recipe.prompts["query"] == recipe.prompts["document"]
    model = {
        "prompts": recipe.prompts,
        "default_prompt_name": "query" if has_one_prompt else None,
        "similarity_fn_name": similarity,
    }
    files = {
        _MODULES: modules,
        "1_Pooling/config.json": {"word_embedding_dimension": width, **pooling},
        _OF_ENCODER: {"max_seq_length": recipe.max_length, "do_lower_case": recipe.lowercases},
        _OF_MODEL: model | ({"truncate_dim": recipe.dimensions} if recipe.dimensions else {}),
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
