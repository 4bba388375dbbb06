"""The values that a search's folder gives to later commands. That folder may have come from somebody else."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from framework.cluster import fork_server
from framework.config.overrides import as_overrides, merge_overrides, parse_override, show_override
from framework.config.secrets import MASK
from framework.errors import UsageError
from framework.launching.project import import_project
from framework.launching.request import LaunchRequest
from framework.launching.trust import check_stored_overrides, note_given_overrides
from framework.run_folder.json_files import Row
from framework.search.base_config.baseline import Examples


def to_remember(request: LaunchRequest) -> list[str]:
    """Its `--set` values without their secrets, because the search's record is for everyone who shares the folder."""
    note_given_overrides(request.overrides)
    return list(map(show_override, request.overrides))


def with_remembered(request: LaunchRequest, stored: Sequence[str], folder: Path) -> LaunchRequest:
    """The request, with the `--set` values of the search's earlier commands before its own."""
    given = {parse_override(text)[0] for text in request.overrides}
    taken = [text for text in stored if parse_override(text)[0] not in given]
    if secrets := [parse_override(text)[0] for text in taken if MASK in text]:
        raise UsageError(
            f"The search in {folder} was given --set values that look like secrets, and so it has not stored them. "
            f"Give them again: {' '.join(f'--set {key}=...' for key in secrets)}"
        )
    if taken:
        fork_server.call(functools.partial(_check, request, taken, request.overrides, folder))
    return replace(request, overrides=merge_overrides(taken, request.overrides))


def check_stored_values(request: LaunchRequest, stored: Iterable[Row], examples: Examples, folder: Path) -> None:
    """For the values of trials or members that will be run. Those that the user's study file lists need no check."""
    listed = {text for key, values in examples.items() for value in values for text in as_overrides({key: value})}
    texts = {
        text: None
        for values in stored
        for text in as_overrides({key: value for key, value in values.items() if not isinstance(value, float)})
        if text not in listed
    }
    if texts:
        note_given_overrides(request.overrides)
        # A trial's values are applied after --set, so here no --set takes the place of a stored value.
        fork_server.call(functools.partial(_check, request, [*request.overrides, *texts], [], folder))


def _check(request: LaunchRequest, stored: Sequence[str], given: Sequence[str], folder: Path) -> None:
    check_stored_overrides(stored, given, folder, request.config.project, import_project(request).as_written)
