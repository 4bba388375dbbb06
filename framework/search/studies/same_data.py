"""Noticing that the files of a built-in dataset have changed between two trials."""

from collections.abc import Iterable

from framework.search.algorithms.planning import Trial

# Any other key that a study varies may choose other files.
_CHOOSES_NO_DATA = ("optim.", "model.", "train.", "ema.", "seed.")


def changed_data(trials: Iterable[Trial]) -> str | None:
    """A sentence about the first trial that read other files than an earlier one which should have read the same."""
    first: dict[str, Trial] = {}
    for trial in trials:
        choices = sorted(item for item in trial.values.items() if not f"{item[0]}.".startswith(_CHOOSES_NO_DATA))
        for split, digest in (trial.facts.get("data_digests") or {}).items():
            earlier = first.setdefault(repr((split, choices)), trial)
            if earlier.facts["data_digests"][split] != digest and split == "folds":
                return (
                    f"Trials {earlier.number} and {trial.number} have other samples in their folds. The training set "
                    "must come in the same order for every trial and seed, so shuffle it with a fixed seed, or not at "
                    "all. Then copy the study file to another name for a new study."
                )
            if earlier.facts["data_digests"][split] != digest:
                return (
                    f"The files of the {split!r} data changed between trials {earlier.number} and {trial.number}, so "
                    "their scores cannot be compared. Copy the study file to another name for a new study. To rank "
                    "them together all the same, give --accept_deviation once."
                )
    return None
