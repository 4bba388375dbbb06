"""Whether a command's trials may be ranked together with those that the study has already."""

from dataclasses import dataclass

from framework.errors import UsageError
from framework.launching.request import LaunchRequest
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row
from framework.search.algorithms.planning import Trial
from framework.search.base_config.baseline import Baseline
from framework.search.base_config.same_code import first_difference
from framework.search.storage.folder import StudyFolder
from framework.search.storage.trial_store import TrialStore
from framework.search.studies.same_data import changed_data
from framework.search.studies.trial_request import trial_request


@dataclass(frozen=True)
class Comparable:
    """The trials that ran the same code and config as this command does."""

    first: int  # the number of the first trial since the user last accepted a change
    digests: Row  # that they have recorded for their code, which may differ from today's in comments and layout


def comparable_trials(folder: StudyFolder, store: TrialStore, base: LaunchRequest, baseline: Baseline) -> Comparable:
    """Refuses a change of the code, the config, `--set` or the data, unless the request accepts it."""
    record, trials = folder.read(), store.trials()
    first = record.get("comparable_from", 0)
    counting = [trial for trial in trials[first:] if _counts(trial, folder, store)]
    # One trial stands for all that set the same keys and ran the same code.
    examples = {
        repr((sorted(trial.values), trial.facts.get("code"))): trial
        for trial in counting
        if RunFolder(folder.trial(trial.number)).read_record()
    }
    found = first_difference(
        [trial_request(base, baseline, t.values, folder.trial(t.number)) for t in examples.values()]
    )
    if counting and not examples and not baseline.has_hash(record["params_hash"]):  # their folders are gone
        found = folder.trial(counting[-1].number), "with another config or other --set values"
    other_data = changed_data(trials[first:])
    if found is None and other_data is None:
        versions = [version for trial in counting for version in trial.facts.get("code", ())[-1:]]
        return Comparable(first, {name: digest for version in versions for name, digest in version.items()})
    if base.accept_deviation:
        return Comparable(len(trials), {})
    if found is None:
        raise UsageError(other_data)
    raise UsageError(
        f"{found[0]} ran {found[1]}, so new trials could not be compared with it. Undo the change, or copy the study "
        "file to another name for a new study. To rank them together all the same, give --accept_deviation once."
    )


def _counts(trial: Trial, folder: StudyFolder, store: TrialStore) -> bool:
    """Whether it has a score that is ranked, or work from which one will come."""
    if trial.state != "running":
        return trial.state != "failed"
    return bool(RunFolder(folder.trial(trial.number)).checkpoints()) or not store.claims.is_free(trial.number)
