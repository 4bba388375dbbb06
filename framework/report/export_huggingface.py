"""`samerun export --format huggingface`. It builds the run's trainer, to have the model's class and its tokenizer."""

import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.checkpoint.reading import load_weights, peek_at_checkpoint
from framework.checks.datasets import OTHER_VOCABULARY
from framework.config.plain import describe_changes, for_the_record, masked_alike
from framework.data.datasets.chat import Chat
from framework.data.datasets.chat_entries import WITH_TURNS, trained_tokenizer, trains_on, vocabulary_digest
from framework.data.datasets.origins import parts_of, tokenizer_of
from framework.errors import UsageError, abridge, import_extra
from framework.huggingface.adapters import keep_first_adapter
from framework.huggingface.chat_template import ChatTemplate, stop_ids
from framework.huggingface.kinds import base_of
from framework.huggingface.loading import hub_options, tokenizer_of_model
from framework.huggingface.saving import (
    auto_tokenizer_differs,
    find_network,
    save_adapter,
    save_model,
    save_preprocessors,
)
from framework.huggingface.sentence_files import FILES as SENTENCE_FILES
from framework.huggingface.text_embedding import EXPORTED_KEYS, is_text_encoder
from framework.tasks.contrastive import ContrastiveSettings, ContrastiveTrainer
from framework.torch_compat import unwrapped

# What makes a folder a model or an adapter, and so must not be left from an earlier export.
_OF_EXPORT = ("config.json", "adapter_config.json", "model*.safetensors*", "adapter_model.*", "model.pt")
_WHERE_FROM = {"model", "architecture", "tokenizer", "cache_dir", "local_files_only", "token", "trust_remote_code"}


def earlier_export(output: Path) -> list[Path]:
    return [file for pattern in (*_OF_EXPORT, *SENTENCE_FILES) for file in output.glob(pattern)]


def write_folder(
    trainer: Any, weights: Mapping[str, Any], source: Path, output: Path, module: str | None, merge: bool
) -> str:
    """Returns what the folder holds, in words. It is left as it was if the export is refused."""
    import_extra("transformers", "transformers", "--format huggingface").logging.disable_progress_bar()
    _check_is_as_trained(trainer.configs, source)
    model = unwrapped(trainer.model).cpu()
    network, entry = find_network(model, module), trainer.configs.get("model")
    is_adapter = base_of(network) is not network and not merge
    with (
        tempfile.TemporaryDirectory(prefix=".samerun-", dir=output) as scratch,
        tempfile.TemporaryDirectory(prefix="samerun-") as aside,
    ):
        first_adapter = keep_first_adapter(network, Path(aside)) if is_adapter else None
        load_weights(model, weights, source)
        _set_stop_tokens(trainer, network, is_adapter)
        of_embeddings = _save_embedding(trainer, network is model, source, Path(scratch))
        preprocessors = _preprocessors(trainer)
        has_tokenizer = save_preprocessors(preprocessors, network, Path(scratch), hub_options(entry))
        if is_adapter:
            save_adapter(network, Path(scratch), entry, first_adapter)
        else:
            save_model(network, Path(scratch), merge, entry)
        is_replaced = auto_tokenizer_differs(preprocessors, Path(scratch))
        for file in Path(scratch).glob("*.safetensors"):  # which that library lets only their owner read
            shutil.copymode(next(Path(scratch).glob("*config.json")), file)
        for file in earlier_export(output):
            file.unlink()
        for file in Path(scratch).iterdir():
            shutil.rmtree(output / file.name, ignore_errors=True)  # if it is a folder, as of further templates
            file.replace(output / file.name)
    kind = "an adapter for PeftModel.from_pretrained" if is_adapter else "a model for from_pretrained"
    if is_adapter and getattr(base_of(network), "is_quantized", False):
        kind += " on a model that is loaded with the run's quantization_config"
    if is_replaced:
        return f"{kind}, with its tokenizer for PreTrainedTokenizerFast (AutoTokenizer would split texts otherwise)"
    kind += ", with its tokenizer" if has_tokenizer else ", with no tokenizer, for the trainer has none"
    return kind + of_embeddings


def _save_embedding(trainer: Any, is_whole: bool, checkpoint: Path, folder: Path) -> str:
    """The files for sentence-transformers, if they can say how the run embeds a text. Returns words on that."""
    if not (isinstance(trainer, ContrastiveTrainer) and is_text_encoder(trainer.model)):
        return ""
    own = [name for name in ("encode", "collate") if getattr(type(trainer), name) != getattr(ContrastiveTrainer, name)]
    if own or not is_whole:
        cause = f"the trainer has its own {own[0]}" if own else "the model is more than this module"
        return f" (SentenceTransformer may embed otherwise, because {cause})"
    trained = (peek_at_checkpoint(checkpoint).get("config") or {}).get("contrastive") or {}
    for key in EXPORTED_KEYS:
        then, now = trained.get(key, ContrastiveSettings.model_fields[key].default), getattr(trainer.options, key)
        if then != now:
            raise UsageError(f"contrastive.{key} is {now!r}, and the model was trained with {then!r}. Change it back.")
    trainer.texts.save(folder)
    return " and the files for SentenceTransformer"


def _check_is_as_trained(configs: Mapping[str, Any], checkpoint: Path) -> None:
    """The folder gets today's tokenizer and config beside the run's weights."""
    saved = peek_at_checkpoint(checkpoint)
    if (trained := saved.get("vocabulary")) and vocabulary_digest(configs) not in (None, trained):
        raise UsageError(OTHER_VOCABULARY)
    entries: list[Any] = [config.get("model") for config in (saved.get("config") or {}, for_the_record(configs))]
    if all(isinstance(entry, Mapping) and entry.get("name") == "huggingface" for entry in entries):
        then, now = ({"model": {key: entry[key] for key in entry.keys() - _WHERE_FROM}} for entry in entries)
        if changes := describe_changes(masked_alike(then, now), now):
            raise UsageError(
                f"The config's model is not the one that was trained: {abridge(changes, 4)}. Change it back."
            )


def _set_stop_tokens(trainer: Any, network: Any, is_adapter: bool) -> None:
    """A model that was tuned on conversations must stop where it has learnt to end its turn."""
    settings = getattr(base_of(network), "generation_config", None)
    chats = (part.tokenizer for part in parts_of(vars(trainer).get("train_data")) if isinstance(part, Chat))
    if settings is None or (tokenizer := trained_tokenizer(trainer.configs) or next(chats, None)) is None:
        return
    own, ends = stop_ids(None, settings), stop_ids(tokenizer, settings)
    has_turns = trains_on(trainer.configs, *WITH_TURNS) or not trains_on(trainer.configs, "documents")
    learnt = ChatTemplate(tokenizer).stop_ids if tokenizer.chat_template and has_turns else []
    learnt = learnt or [tokenizer.eos_token_id]
    given = section.get("generate", {}) if isinstance(section := trainer.configs.get("eval"), Mapping) else {}
    if is_adapter and "eos_token_id" not in given and None not in learnt and not set(learnt) & set(own):
        raise UsageError(
            f"The model has learnt to end its turn with {tokenizer.convert_ids_to_tokens(learnt[0])}, but the model "
            "beneath the adapter does not stop there, and an adapter cannot change that. Use --merge. Or, if you "
            f"will pass eos_token_id={ends} to generate yourself, say so by adding it to eval.generate in the config."
        )
    if ends != own:
        settings.eos_token_id = ends


def _preprocessors(trainer: Any) -> list[Any]:
    found = [vars(trainer).get(name) for name in ("processor", "image_processor", "feature_extractor")]
    with suppress(UsageError):  # a task asks for the model's, and that may have none
        datasets = (vars(trainer).get("train_data"), *getattr(trainer, "eval_data", {}).values())
        takes_text = any(getattr(part, "main_input_name", "") == "input_ids" for part in trainer.model.modules())
        own = getattr(trainer, "tokenizer", None) if takes_text else vars(trainer).get("tokenizer")
        found.append(own or trained_tokenizer(trainer.configs) or next(filter(None, map(tokenizer_of, datasets)), None))
    entry = trainer.configs.get("model")
    if isinstance(entry, Mapping) and entry.get("tokenizer") and not any(hasattr(x, "save_pretrained") for x in found):
        found.append(tokenizer_of_model(entry))
    return found
