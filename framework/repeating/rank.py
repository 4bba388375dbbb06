"""The entry of each rank that `samerun fork` and `samerun reproduce` start."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from framework.config.overrides import apply_overrides, with_values
from framework.config.validation import parse_settings
from framework.launching.request import LaunchRequest
from framework.launching.worker import run_worker


@dataclass(frozen=True)
class RankSetup:
    """What a launch needs that its run is not to remember."""

    cwd: str | None = None
    threads: int | None = None
    must_save: bool = False  # for the next launch, also where the config has no checkpoints
    tracks: bool = True
    mirrors: bool = True
    later_overrides: list[str] = field(default_factory=list)  # which are only checked, so that a typo shows at once

    def argument(self, request: LaunchRequest) -> str:
        return json.dumps([request.to_json(), asdict(self)])

    def adapt(self, trainer_class: type, configs: dict[str, Any]) -> dict[str, Any]:
        if self.later_overrides:
            parse_settings(apply_overrides(configs, self.later_overrides))
        section, values = configs.get("checkpoint", True), dict[str, Any]()
        saves = section.get("enabled", True) if isinstance(section, Mapping) else section
        if self.must_save and not saves:
            values |= {"checkpoint.enabled": True, "checkpoint.keep": 1}
        if not self.mirrors and isinstance(section, Mapping) and section.get("mirror"):
            values["checkpoint.mirror"] = None
        if not self.tracks and configs.get("track"):
            values["track"] = []
        return with_values(configs, values.items())


def run_rank(argument: str) -> int:
    request, fields = json.loads(argument)
    setup = RankSetup(**fields)
    if setup.cwd is not None:
        os.chdir(setup.cwd)
    if setup.threads is not None:  # sums round differently on another number. torch is not imported yet.
        os.environ.update(OMP_NUM_THREADS=str(setup.threads), MKL_NUM_THREADS=str(setup.threads))
    return run_worker(LaunchRequest.from_json(request), setup.adapt)
