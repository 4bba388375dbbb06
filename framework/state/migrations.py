"""Bringing a checkpoint of any format up to date as it is loaded. No other code knows what earlier formats lacked.

Format 0 stands for the checkpoint of a hand-written launcher, which has only weights, an optimizer and counters.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.optim import Optimizer

from framework.checkpoint.names import with_plain_names
from framework.config.overrides import parse_override
from framework.config.plain import flatten, to_plain
from framework.config.secrets import MASK
from framework.nested import plain_name

Content = dict[str, Any]

_OF_FORMAT_0 = ("model", "optimizer", "scheduler", "scaler", "num_iterations", "num_samples", "seed")
_DROPPED_SETTING = "bitwise_arithmetic"  # of `train`


def migrate(content: Mapping[str, Any]) -> Content:
    """With every key of today's format. Under "changes" is how the run will differ from here on: kinds and messages."""
    version = content.get("format", 0)
    saved = dict(content) if version else {key: content[key] for key in _OF_FORMAT_0 if key in content}
    saved["changes"] = []
    for newest, migration in ((1, _from_format_1), (2, _from_format_2), (3, _from_format_3)):
        if 1 <= version <= newest:
            migration(saved)
    _drop_setting(saved)
    return _with_defaults(saved)


def _from_format_1(saved: Content) -> None:
    """Its keys had the wrappers of compiled submodules, and its run left a model inside a PEFT wrapper in eval mode."""
    if any(key != plain_name(key) for key in saved["model"]):
        saved |= {key: with_plain_names(saved[key]) for key in ("model", "ema", "frozen") if key in saved}
        if "ema_state" in saved:
            saved["ema_state"]["names"] = list(map(plain_name, saved["ema_state"]["names"]))
        for schedule in [saved["schedule"]] if "recipe" in saved["schedule"] else saved["schedule"].values():
            schedule["recipe"].pop("members", None)  # a digest of those names
    if any("base_model.model." in key for key in saved["model"]):
        saved["changes"].append(("train_mode", "The PEFT model trained in eval mode. It now trains with its dropout."))
    selection = saved["selection"]
    selection.setdefault("to_beat", selection["best"] and selection["best"]["metrics"][selection["criterion"][0]])


def _from_format_2(saved: Content) -> None:
    """`train.bitwise` had fused optimizers and torch's norm, which round differently on shards."""
    if saved["config"].get("train", {}).get("bitwise"):
        saved.setdefault("arithmetic", {"version": 1, "kernels": {}})


def _from_format_3(saved: Content) -> None:
    """Its release let code pass that is now refused, and left out the state of an optimizer inside another."""
    saved["began_before_checks"] = True
    for account in saved.pop("unsaved", ()):
        saved["changes"].append(
            ("optimizer_state", f"{account}, which starts anew at iteration {saved['num_iterations']}.")
        )


def _drop_setting(saved: Content) -> None:
    if saved.get("arithmetic", {}).get("version") == 1:
        message = "This run began with an earlier arithmetic of train.bitwise. From here on it rounds differently."
        saved["changes"].append(("arithmetic", message))
    saved.get("config", {}).get("train", {}).pop(_DROPPED_SETTING, None)
    if saved.get("overrides"):
        saved["overrides"] = without_dropped_settings(saved["overrides"])


def _with_defaults(saved: Content) -> Content:
    """Each default is what a run had before its key came."""
    was_cut_by_processes = not saved.get("micro_batch_size")
    defaults: Content = {
        **dict.fromkeys(("config", "processor", "overrides", "code", "data", "micro_batch_size"), None),
        **{key: [] for key in ("deviations", "backups", "extra", "changed_buffers", "stages")},
        **{key: {} for key in ("datasets", "callbacks", "inner_optimizers", "auxiliary_models", "scaler")},
        "began_before_checks": False,
        "world_size": 1,
        "batch_size": 0,
        "cut_for": saved.get("world_size") if was_cut_by_processes else None,
        "attributes": {"shared": {}, "by_rank": [], "unsaved": []},
        "flags": {"changed": {}, "by_steps": [], "frozen_by_config": []},
    }
    evaluations: Content = {"evaluation_due": False, "paused_at": None, "requested": [], "last": {}}
    evaluations |= {"evaluated_at": int(saved.get("num_iterations") or 0)}
    selection: Content = {"best": None, "to_beat": None, "without_gain": 0, "criterion": None, "former": [], "since": 0}
    saved = defaults | saved
    saved["books"], saved["selection"] = evaluations | saved.get("books", {}), selection | saved.get("selection", {})
    if saved["data"] and "readers" in saved["data"]:
        saved["data"].setdefault("dealt_by", None)
    return saved


def add_criterion_group(saved: Content, optimizer: Optimizer) -> None:
    """For a run that began without training its criterion. `optimizer` is as built, with that group as its last."""
    saved["optimizer"]["param_groups"].append(optimizer.state_dict()["param_groups"][-1])
    if schedule := saved.get("schedule"):
        schedule["recipe"]["groups"].append({})
        schedule["recipe"].pop("members", None)


def without_dropped_settings(overrides: Iterable[str]) -> list[str]:
    """Of the --set values that a run remembers."""
    return [text for text in overrides if parse_override(text)[0] != f"train.{_DROPPED_SETTING}"]


def overrides_as_of(config: Mapping[str, Any], of_launch: Mapping[str, str]) -> Iterator[str]:
    """For a checkpoint of format 1, which has only its config: the launch's --set values, where that has them too."""
    for key, text in of_launch.items():
        then, value = config, to_plain(parse_override(text)[1])
        try:
            for step in key.split("."):
                then = then[int(step) if isinstance(then, list) else step]
        except (LookupError, TypeError, ValueError):
            continue
        if isinstance(value, dict) and isinstance(then, dict):  # a later value may have gone on top of it
            yield from [text] if flatten(value).keys() <= flatten(then).keys() else []
        elif then == value or MASK in str(then):
            yield text
        elif isinstance(then, int | float | None):
            yield f"{key}={then!r}"
