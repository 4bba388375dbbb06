"""Which row of a table each other row is compared with."""

from collections.abc import Sequence

from framework.errors import UsageError, abridge
from framework.report.groups import NAME, Group, label_text


def find_baselines(groups: Sequence[Group], wanted: str) -> list[Group | None]:
    """One for each group. A value that several rows have gives each row the one that is otherwise like it."""
    if len(named := [group for group in groups if group.name == wanted]) == 1:
        return [named[0]] * len(groups)
    matches = [
        (key, group)
        for group in groups
        for key, value in group.labels.items()
        if value is not None and wanted in (label_text(value), f"{key}={label_text(value)}")
    ]
    if not matches:  # a config's name has no column where the keys say enough
        matches = [(NAME, group) for group in groups if any(run.config_name == wanted for run in group.runs)]
    if len(matches) == 1:
        return [matches[0][1]] * len(groups)
    key = matches[0][0] if matches else ""
    by_rest = {_other_labels(group, key): group for _, group in matches}
    if len({key for key, _ in matches}) != 1 or len(matches) == len(groups) or key not in matches[0][1].labels:
        names = abridge((repr(group.name) for group in groups), 12)
        raise UsageError(f"--baseline {wanted!r} names {len(matches) or 'no'} rows. Give one of these: {names}.")
    return [by_rest.get(_other_labels(group, key)) for group in groups]


def _other_labels(group: Group, key: str) -> str:
    return repr({name: value for name, value in group.labels.items() if name != key})
