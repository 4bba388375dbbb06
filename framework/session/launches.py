"""The launches that run.json lists, each with the steps from its `iter` up to the next one's."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.config.files import loaded_project
from framework.config.overrides import show_override
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row
from framework.source.record import code_versions


def places_of(launch: Mapping[str, Any], folder: RunFolder) -> Row:
    """This launch's config file and working directory. Both start from the project, so that it can be moved."""
    if (project := loaded_project()) is None or "config_file" not in launch:
        return {"config": None}
    places = {"config": os.path.relpath(folder.given_path / launch["config_file"], project)}
    with suppress(OSError):  # the working directory has been deleted
        here, root = Path.cwd(), project.resolve()
        places["cwd"] = str(here.relative_to(root) if here.is_relative_to(root) else here)
    return places


def recorded_launches(folder: RunFolder, record: Row) -> list[Row]:
    """With no secret. What an earlier release did not note for each launch is filled in from the rest of the folder."""
    versions, launches, completed = code_versions(folder), record.get("launches", []), []
    for launch in launches:
        begun = [version for version in versions if version["iter"] <= launch["iter"]]
        version = begun[-1] if begun else {"folder": None, "files": {}}
        known: Row = {"config": _latest_config(record, version["files"]), "code": version["folder"]}
        if launch is launches[-1]:
            known["overrides"] = record.get("overrides")
        launch = launch | {key: value for key, value in known.items() if key not in launch}
        if launch.get("overrides"):  # 0.2.0 knew fewer secrets
            launch["overrides"] = list(map(show_override, launch["overrides"]))
        completed.append(launch)
    return completed


def _latest_config(record: Row, files: Iterable[str]) -> str | None:
    """None for a script. The names in the record of a study's best.py are those of the config that it extends."""
    if not (names := record.get("config")):
        return None
    home = f"output/{'/'.join(names)}"
    if Path(record.get("config_file", "")).name == "best.py" and names[-1] != "best":
        return next((file for file in files if file.startswith(f"{home}/studies/") and file.endswith("/best.py")), None)
    return f"{home}/{names[-1]}.py"


def launches_before(folder: RunFolder, record: Row, iteration: int) -> list[Row]:
    return [launch for launch in recorded_launches(folder, record) if launch["iter"] < iteration]


def as_parent(record: Row, path: str, iteration: int) -> Row:
    """For a fork's run.json. It has the parent's own parent too, so a family outlasts the deletion of a member."""
    parent = {"id": record.get("id"), "path": path, "iter": iteration}
    return parent | ({"parent": record["parent"]} if "parent" in record else {})
