"""The launches that run.json lists, each with the steps from its `iter` up to the next one's."""

from framework.config.overrides import show_override
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row
from framework.source.record import code_versions


def recorded_launches(folder: RunFolder, record: Row) -> list[Row]:
    """What an earlier release did not note for each launch is filled in from the rest of the folder."""
    versions = code_versions(folder)
    completed = []
    for launch in record.get("launches", []):
        begun = [version["folder"] for version in versions if version["iter"] <= launch["iter"]]
        completed.append({"config": record.get("config"), "code": begun[-1] if begun else None} | launch)
    return completed


def launches_before(folder: RunFolder, record: Row, iteration: int) -> list[Row]:
    """As a later launch passes them on: with no secret, also of a kind that an earlier release did not know."""
    launches = [launch for launch in recorded_launches(folder, record) if launch["iter"] < iteration]
    for launch in launches:
        if launch.get("overrides"):
            launch["overrides"] = list(map(show_override, launch["overrides"]))
    return launches


def as_parent(record: Row, path: str, iteration: int) -> Row:
    """For a fork's run.json. It has the parent's own parent too, so a family outlasts the deletion of a member."""
    parent = {"id": record.get("id"), "path": path, "iter": iteration}
    return parent | ({"parent": record["parent"]} if "parent" in record else {})
