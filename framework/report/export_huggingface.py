"""`samerun export --format huggingface`. It builds the run's trainer, to have the model's class and its tokenizer."""

import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.checkpoint.reading import load_weights
from framework.data.datasets.chat_entries import trained_tokenizer
from framework.data.datasets.origins import tokenizer_of
from framework.errors import UsageError, import_extra
from framework.huggingface.loading import hub_options
from framework.huggingface.saving import find_network, save_network, save_preprocessors
from framework.torch_compat import unwrapped

# What makes a folder a model or an adapter, and so must not be left from an earlier export.
_OF_EXPORT = ("config.json", "adapter_config.json", "model*.safetensors*", "adapter_model.*", "model.pt")


def earlier_export(output: Path) -> list[Path]:
    return [file for pattern in _OF_EXPORT for file in output.glob(pattern)]


def write_folder(
    trainer: Any, weights: Mapping[str, Any], source: Path, output: Path, module: str | None, merge: bool
) -> str:
    """Returns what the folder holds, in words. It is left as it was if the export is refused."""
    import_extra("transformers", "transformers", "--format huggingface").logging.disable_progress_bar()
    model = unwrapped(trainer.model).cpu()
    load_weights(model, weights, source)
    network, of_hub = find_network(model, module), hub_options(trainer.configs.get("model"))
    with tempfile.TemporaryDirectory(prefix=".samerun-", dir=output) as scratch:
        is_adapter = save_network(network, Path(scratch), merge, of_hub)
        has_tokenizer = save_preprocessors(_preprocessors(trainer), network, Path(scratch), of_hub)
        for file in Path(scratch).glob("*.safetensors"):  # which that library lets only their owner read
            shutil.copymode(next(Path(scratch).glob("*config.json")), file)
        for file in earlier_export(output):
            file.unlink()
        for entry in Path(scratch).iterdir():
            shutil.rmtree(output / entry.name, ignore_errors=True)  # if it is a folder, as of further templates
            entry.replace(output / entry.name)
    kind = "an adapter for PeftModel.from_pretrained" if is_adapter else "a model for from_pretrained"
    return kind + (", with its tokenizer" if has_tokenizer else ", with no tokenizer, for the trainer has none")


def _preprocessors(trainer: Any) -> list[Any]:
    found = [vars(trainer).get(name) for name in ("processor", "image_processor", "feature_extractor")]
    with suppress(UsageError):  # a task asks for the model's, and that may have none
        datasets = (vars(trainer).get("train_data"), *getattr(trainer, "eval_data", {}).values())
        takes_text = any(getattr(part, "main_input_name", "") == "input_ids" for part in trainer.model.modules())
        own = getattr(trainer, "tokenizer", None) if takes_text else vars(trainer).get("tokenizer")
        found.append(own or trained_tokenizer(trainer.configs) or next(filter(None, map(tokenizer_of, datasets)), None))
    return found
