"""The launch that a trial of a config is."""

from dataclasses import replace
from pathlib import Path

from framework.config.overrides import as_overrides
from framework.launching.request import LaunchRequest
from framework.run_folder.json_files import Row
from framework.search.base_config.baseline import Baseline


def trial_request(base: LaunchRequest, baseline: Baseline, values: Row, folder: Path) -> LaunchRequest:
    overrides = [*base.overrides, *as_overrides(baseline.monitoring | values)]
    return replace(base, trainer_mode="train_resume", overrides=overrides, out_dir=str(folder))
