"""`samerun export`: a run's weights as a bare state dict, to load with no Samerun installed."""

import functools
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from framework.atomic_files import replacing
from framework.checkpoint.frozen import recover_frozen
from framework.checkpoint.mapped import note_mapped, release
from framework.checkpoint.names import named_like
from framework.checkpoint.reading import read_checkpoint, read_file
from framework.config.overrides import with_values
from framework.config.secrets import MASK
from framework.engine.stages import build_trainer
from framework.errors import UsageError, abridge, import_extra
from framework.launching.project import load_project
from framework.launching.request import LaunchRequest
from framework.launching.trust import check_stored_config
from framework.mirror.bucket import is_url
from framework.mirror.manifest import Manifest
from framework.mirror.reading import MirroredRun
from framework.nested import fingerprint
from framework.report.export_huggingface import earlier_export, write_folder
from framework.run_folder.checkpoints import FILE_NAME, CheckpointRef, find_checkpoints, run_of
from framework.run_folder.choosing import choose_checkpoints
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import write_json
from framework.state.migrations import migrate
from framework.torch_compat import unwrapped
from framework.trainer import Trainer

Weights = dict[str, Any]
FILES = {"pt": "model.pt", "safetensors": "model.safetensors"}


@dataclass(frozen=True)
class Format:
    name: str = "pt"
    # For "huggingface":
    merge: bool = False
    module: str | None = None
    config_file: str | None = None  # if it is not where the run says


def export(
    run: str, output: Path, names: Sequence[str], average: int | None, ema: bool | None, form: Format, overwrite: bool
) -> str:
    """Returns what was written, in words. With `ema` None, it takes the weights that the run evaluated."""
    if form.name in FILES and (form.merge or form.module):
        raise UsageError("--merge and --module are for --format huggingface. Add that, or leave them out.")
    taken = [output / name for name in FILES.values() if (output / name).exists()]
    if not overwrite and (taken := taken if form.name in FILES else earlier_export(output)):
        raise UsageError(f"{taken[0]} exists already. Choose another --output, or pass --overwrite.")
    if not is_url(run):
        path = Path(run).expanduser()
        files = choose_checkpoints(path, find_checkpoints(path, "RUN"), names, average)
        return _export(files, list(map(str, files)), output, ema, form)
    with tempfile.TemporaryDirectory(prefix="samerun-") as scratch:
        mirror, files = MirroredRun(run), []

        def choose(manifest: Manifest) -> list[str]:
            present = [Path(scratch, name, FILE_NAME) for name in manifest.checkpoint_names]
            files[:] = choose_checkpoints(Path(scratch), present, names, average, mirror.url)
            return [file.parent.name for file in files]

        mirror.copy(Path(scratch), ["summary.json", "run.json"], choose)
        files = files or find_checkpoints(scratch, "RUN")  # the one that the URL names
        return _export(files, [f"{mirror.url}/{file.parent.name}" for file in files], output, ema, form)


def _export(files: Sequence[Path], origins: list[str], output: Path, ema: bool | None, form: Format) -> str:
    last = read_checkpoint(files[-1], with_optimizer=False)
    config, has_replacements = last.get("config", {}), bool(last.get("evaluation_weights"))
    del last
    as_evaluated, ema = ema is None, _evaluates_ema(config) if ema is None else ema
    trainer = functools.cache(lambda: _rebuild_trainer(files[-1], form.config_file))
    weights, model = _mean(bare_weights(file, ema, as_evaluated, trainer) for file in files), config.get("model") or {}
    try:
        output.mkdir(parents=True, exist_ok=True)
        if form.name in FILES:
            save_weights(weights, output / FILES[form.name])
            for other in FILES.keys() - {form.name}:  # an earlier export's, which the other files no longer describe
                (output / FILES[other]).unlink(missing_ok=True)
            write_json(output / "model_config.json", model if isinstance(model, Mapping) else {"name": model})
            written = str(output / FILES[form.name])
        else:
            written = f"{output}, {write_folder(trainer(), weights, files[-1], output, form.module, form.merge)}"
        write_json(output / "origin.json", {"checkpoints": origins, "ema": ema, "config": config})
    except OSError as error:
        raise UsageError(f"Cannot write to {output}: {error.strerror}. Choose another --output.") from None
    source = abridge((file.parent.name for file in files), 4)
    what = (
        "the evaluated weights" if as_evaluated and has_replacements else "the moving average" if ema else "the weights"
    )
    account = f"Wrote {written}: {f'the mean of {what}' if len(files) > 1 else what} of {source}."
    if MASK in str(model) and form.name in FILES:
        account += f"\nmodel_config.json has {MASK} for what looks like a secret. Fill it in."
    return account


def _evaluates_ema(config: Mapping[str, Any]) -> bool:
    return config.get("ema") is not None and bool(config["ema"].get("evaluate", True))


def evaluated_weights(file: Path) -> Weights:
    return bare_weights(
        file, _evaluates_ema(read_checkpoint(file, with_optimizer=False).get("config", {})), as_evaluated=True
    )


def bare_weights(
    file: Path, ema: bool = False, as_evaluated: bool = False, trainer: Callable[[], Any] | None = None
) -> Weights:
    """`as_evaluated` adds what callbacks gave in place of the model's own."""
    saved = read_checkpoint(file, with_optimizer=False)
    saved = migrate(saved) if "format" in saved else saved
    if ema and "ema" not in saved:
        raise UsageError(f'{file} has no moving average. Leave out --ema, or train with "ema" in the config.')
    weights = saved["ema" if ema else "model"]
    if saved.get("frozen"):
        model = unwrapped((trainer() if trainer else _rebuild_trainer(file, None)).model).cpu()
        weights = {**recover_frozen(model, saved["frozen"], file), **weights}
    elif "format" not in saved:
        weights = named_like(weights, {})
    state = OrderedDict(weights)  # with its modules' versions, without which some refuse to load
    if as_evaluated and "format" in saved:
        state |= {name: value for name, value in saved.get("evaluation_weights", {}).items() if name in state}
    vars(state)["_metadata"] = getattr(saved["model"], "_metadata", None)
    return state


def _rebuild_trainer(checkpoint: Path, config_file: str | None) -> Any:
    """The user's code runs only here: for frozen weights that the checkpoint left out, or for a Hugging Face folder."""
    run = run_of(checkpoint) or checkpoint.parent
    file = Path(config_file) if config_file else run / RunFolder(run).read_record().get("config_file", "")
    if not (config_file or file.is_file()):
        raise UsageError(
            "To export this run, its model must be built again, and its config file is not there. Name that with "
            "--config_file."
        )
    if not config_file:
        check_stored_config(file, run)
    request = LaunchRequest(str(file), "eval", eval_path=str(checkpoint), out_dir=str(run))
    trainer_class, configs, _ = load_project(request)
    if issubclass(trainer_class, Trainer):  # which then needs none of its data
        configs = with_values(configs, [("trainer_mode", "predict"), ("distributed.shard", False)])
    return build_trainer(trainer_class, configs, CheckpointRef(checkpoint))


def _mean(all_weights: Iterable[Weights]) -> Weights:
    """What is no float, such as a count of batches, is the last one's."""
    sums, count = Weights(), 0
    for count, weights in enumerate(all_weights, start=1):  # noqa: B007
        floats = {name: v for name, v in weights.items() if isinstance(v, torch.Tensor) and v.is_floating_point()}
        sums = {name: sums[name].double() + value for name, value in floats.items()} if sums else floats
    weights.update({name: (total / count).to(weights[name].dtype) for name, total in sums.items() if count > 1})
    return weights


def save_weights(weights: Weights, file: Path) -> None:
    with replacing(file) as draft:
        if file.suffix == ".pt":
            torch.save(weights, draft)
        else:
            safetensors = import_extra("safetensors.torch", "safetensors", "--format safetensors")
            if others := [name for name, value in weights.items() if not isinstance(value, torch.Tensor)]:
                raise UsageError(f"safetensors holds tensors only, and {abridge(others, 4)} is none. Use --format pt.")
            safetensors.save_file(_untied(weights), draft)
        _check_reads_back(weights, draft, is_pickle=file.suffix == ".pt")


def _check_reads_back(weights: Weights, file: Path, is_pickle: bool) -> None:
    """One tensor at a time, so that the export needs no second copy of the model."""
    if is_pickle:
        read = read_file(file, with_optimizer=False).get
    else:
        read = import_extra("safetensors", "safetensors", "--format safetensors").safe_open(file, "pt").get_tensor
    for key, value in weights.items():
        if fingerprint(written := read(key)) != fingerprint(value):
            raise UsageError(f"The exported file reads back with other values for {key}. Check the disk.")
        if isinstance(written, torch.Tensor):
            note_mapped({key: written})  # safetensors maps its file too
            release(written)


def _untied(weights: Weights) -> Weights:
    """safetensors knows neither tied weights nor strides. Only those get memory of their own."""
    seen, untied = set(), {}
    for name, tensor in weights.items():
        storage = tensor.untyped_storage()
        is_alone = storage.data_ptr() not in seen and storage.nbytes() == tensor.nbytes and tensor.is_contiguous()
        untied[name] = tensor if is_alone else tensor.clone(memory_format=torch.contiguous_format)
        seen.add(storage.data_ptr())
    return untied
