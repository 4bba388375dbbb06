"""The names that a config's runs log, which only its trainer knows. So it begins a run, on the CPU."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from framework.config.overrides import with_values
from framework.config.validation import parse_settings
from framework.errors import UsageError
from framework.launching.project import load_project
from framework.launching.request import LaunchRequest
from framework.run_folder.curves import read_rows
from framework.search.base_config.baseline import Examples
from framework.search.base_config.inspection import with_first_values

_QUICK = {"train.precision": "fp32", "train.compile": False, "train.log_every": 1, "track": []}


class _SeenEnough(Exception):
    """Ends the run once its names are known."""


def logged_names(request: LaunchRequest, examples: Examples, with_training: bool) -> list[str]:
    """A run evaluates one batch of each split before its first step, and this one goes no further than it must."""
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "WANDB_MODE": "disabled"}  # the user's code may call wandb.init
    with tempfile.TemporaryDirectory(prefix="samerun-") as scratch:
        request = replace(request, out_dir=scratch)
        trainer_class, configs, _ = load_project(request)
        configs = with_values(with_first_values(configs, examples), _QUICK.items())
        settings, names = parse_settings(configs), list[str]()
        if settings.distributed.shard:
            raise UsageError("The model is sharded, and may not fit in one process.")
        if settings.checkpoint.mirror:
            configs = with_values(configs, [("checkpoint.mirror", None)])
        with suppress(_SeenEnough):
            _watched(trainer_class, names, with_training)(configs=configs).train()
        if request.folder.metrics.exists():
            names += [name for row in read_rows(request.folder.metrics) for name in row if name.startswith("train/")]
    return sorted(set(names))


def _watched(trainer_class: Any, names: list[str], with_training: bool) -> Any:
    class Watched(trainer_class):  # type: ignore[misc]
        """The user's trainer, which also notes the names that it logs."""

        def derive_metrics(self, metrics: dict[str, float]) -> Mapping[str, float]:
            derived: Mapping[str, float] = super().derive_metrics(metrics)
            split = self.split
            names.extend(f"{split}/{name}" for name in (*metrics, *derived, *self._run.state.current.logged))
            if not with_training and split == list(self.eval_data)[-1]:
                raise _SeenEnough
            return derived

        def after_step(self) -> None:
            if self.num_iterations > 1:  # by now the first step's row is written
                raise _SeenEnough
            super().after_step()

    return Watched
