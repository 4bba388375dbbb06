"""What a search knows of the config that it varies."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from framework.run_folder.json_files import Row
from framework.search.specs.study_file import Metric

Examples = Mapping[str, list[Any]]


@dataclass(frozen=True)
class Baseline:
    params_hash: str
    seed: Any
    metric: Metric | None  # the search's, or else the one that the config monitors
    monitoring: Row  # values that make a run keep its best checkpoint by that metric
    track: Any
    has_mirror: bool = False
