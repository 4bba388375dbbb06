"""What a search knows of the config that it varies."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from framework.errors import UsageError
from framework.run_folder.json_files import Row
from framework.search.specs.study_file import Goal, Metric

Examples = Mapping[str, list[Any]]
# Of a metric's name: no run can log a foreign one, and a loose one, like val/acc, may be another's spelling.
Doubt = Literal["foreign", "loose"]


@dataclass(frozen=True)
class Baseline:
    """The facts about the unvaried config that every trial's settings build on."""

    params_hash: str
    seed: Any
    metric: Metric | None  # the search's, or else the one that the config monitors
    monitoring: Row  # values that make a run keep its best checkpoint by that metric
    track: Any
    has_mirror: bool = False
    splits: tuple[str, ...] = ()  # that the config evaluates
    doubt: Doubt | None = None  # only where the name may be matched, and then `monitoring` is yet to be found
    implied_goal: Goal | None = None  # by the name of the search's metric
    earlier_params_hash: str | None = None  # as releases up to 0.2.0 computed it
    stage_lengths: tuple[Row, ...] = ()
    folds: int = 0  # how many there are
    cut: str | None = None  # what decides the folds
    names_a_fold: bool = False

    def refuse_folds(self, search: str) -> None:
        """For a search that ranks single runs. With a fold that is named, that is what the user has asked for."""
        if self.folds and not self.names_a_fold:
            raise UsageError(
                f"{search} cannot average over train.folds. Use a study file with samerun study. Or, to search on one "
                "fold alone, name it with --set train.folds.fold=0."
            )

    def has_hash(self, stored: str) -> bool:
        """Whether a search that stored this `params_hash` had the same config."""
        return stored in (self.params_hash, self.earlier_params_hash)
