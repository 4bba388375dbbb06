"""The entry of each rank that `samerun fork` and `samerun reproduce` start."""

import json
import logging
import os
import pickle
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from framework.config.overrides import apply_overrides, parse_override, with_values
from framework.config.validation import parse_settings
from framework.errors import UsageError, abridge
from framework.launching.request import LaunchRequest
from framework.launching.worker import run_worker
from framework.source.stored import UnstoredFinder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankSetup:
    """What a launch needs that its run is not to remember."""

    project: str = ""
    cwd: str | None = None
    threads: int | None = None
    must_save: bool = False  # for the next launch, also where the config has no checkpoints
    tracks: bool = True
    mirrors: bool = True
    later_overrides: list[str] = field(default_factory=list)  # which are only checked, so that a typo shows at once
    recorded_config: str | None = None  # a file that the command has written, to hold the stored code's config against
    asked: list[str] = field(default_factory=list)  # the user's --set values, which may depart from the stored run
    command_to_accept: str | None = None  # with one, any other departure stops the launch
    records_departures: bool = False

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

    def check_config(self, trainer: Any) -> None:
        if self.recorded_config is None:
            return
        state = trainer._run.state
        if not (changes := pickle.loads(Path(self.recorded_config).read_bytes()).changes(state.provenance, self.asked)):
            return
        message = f"The stored code no longer gives the run's config: {abridge(changes, 6)}."
        if self.command_to_accept is not None:
            raise UsageError(
                f"{message} It may read an environment variable or a file. Put that back as it was, or give the "
                "earlier value with --set. Or, to go on all the same and have the deviation recorded, run:\n  "
                + self.command_to_accept
            )
        logger.warning("%s", message)
        if self.records_departures:
            state.deviations.note("config", message)

    def guard_imports(self, project: Path, copy: Path) -> None:
        refusal = self.command_to_accept and f"To use it all the same, run:\n  {self.command_to_accept}"
        values = [str(parse_override(text)[1]) for text in self.asked]
        finder = UnstoredFinder(project, copy, values, refusal)
        sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)


def run_rank(argument: str) -> int:
    text, fields = json.loads(argument)
    request, setup = LaunchRequest.from_json(text), RankSetup(**fields)
    assert request.retrace is not None
    if request.stored_code:
        setup.guard_imports(Path(setup.project), request.stored_code)
    if setup.cwd is not None:
        os.chdir(setup.cwd)
    if setup.threads is not None:  # sums round differently on another number. torch is not imported yet.
        os.environ.update(OMP_NUM_THREADS=str(setup.threads), MKL_NUM_THREADS=str(setup.threads))
    return run_worker(replace(request, retrace=replace(request.retrace, check=setup.check_config)), setup.adapt)
