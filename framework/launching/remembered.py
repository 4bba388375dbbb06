"""The `--set` values that a resume or an evaluation takes over. They belong to the checkpoint that it starts from."""

import logging
from pathlib import Path
from typing import Any

from framework.checkpoint.reading import peek_at_checkpoint
from framework.config.overrides import parse_override, show_override
from framework.config.secrets import MASK, masked
from framework.distributed.launchers import placement
from framework.errors import UsageError
from framework.launching.request import LaunchRequest
from framework.mirror.bucket import is_url
from framework.run_folder.checkpoints import run_of
from framework.run_folder.folder import RunFolder
from framework.state.migrations import migrate, overrides_as_of, without_dropped_settings

logger = logging.getLogger(__name__)

_MIRROR = "checkpoint.mirror"


def remembered_overrides(request: LaunchRequest, opens_checkpoints: bool) -> list[str]:
    """Where no checkpoint has them, those of the run's latest launch stand in."""
    run, files = _starting_points(request)
    if not request.remembers or not (run or files):
        return []
    record = RunFolder(run).read_record() if run else {}
    saved: dict[str, Any] = next(filter(None, map(peek_at_checkpoint, files if opens_checkpoints else ())), {})
    saved = migrate(saved) if "format" in saved else {}
    names = record.get("config") or [saved.get("config", {}).get(key) for key in request.config.names]
    # Values that were set on another config, in another folder, may mean nothing on this one.
    is_own = run is not None and run.resolve() == request.folder.path.resolve()
    if names != [*request.config.names.values()] and not is_own:
        return []
    of_launch = _by_key(record)
    if is_own and _is_back_at_fork(request, record, saved):
        texts = list(of_launch.values())
    elif saved.get("overrides") is None:
        texts = list(overrides_as_of(saved["config"], of_launch)) if saved else list(of_launch.values())
    else:
        texts = saved["overrides"]
    texts, of_launch = _with_folders_mirror(texts, of_launch, request.folder, run)
    texts = [_unmasked(text, of_launch, request, "mirror" in record) for text in texts]
    given = {parse_override(text)[0] for text in request.overrides}
    later = [show_override(text) for key, text in of_launch.items() if text not in texts and key not in given]
    if later and placement().rank == 0:
        logger.info("Not applied, because the checkpoint was saved without them: --set %s", " --set ".join(later))
    return texts


def _is_back_at_fork(request: LaunchRequest, record: dict[str, Any], saved: dict[str, Any]) -> bool:
    """Whether it resumes a fork that has saved nothing since, so that only the record has the fork's own values."""
    resumes = request.trains and (request.resume_from is None or request.has_gone_past_origin())
    return resumes and "parent" in record and record["parent"]["iter"] == saved.get("num_iterations")


def checkpoint_overrides(request: LaunchRequest) -> list[str]:
    """All that a launch with no --trainer_mode takes over. Without them it could prune, or leave the mirror behind."""
    record = request.folder.read_record()
    of_launch = {key: text for key, text in _by_key(record).items() if key.partition(".")[0] == "checkpoint"}
    return [_unmasked(text, of_launch, request, "mirror" in record) for text in of_launch.values()]


def own_mirror(request: LaunchRequest) -> list[str]:
    """A run that goes back to a URL inside its own mirror keeps that. Once fetched, it would look like another's."""
    if not is_url(request.resume_from):
        return []
    record = request.folder.read_record()
    text, url = _by_key(record).get(_MIRROR), record.get("mirror", {}).get("url")
    if text is None or not f"{masked(request.resume_from)}/".startswith(f"{url}/"):
        return []
    return [_unmasked(text, {_MIRROR: text}, request, is_restored=True)]


def _with_folders_mirror(
    texts: list[str], of_launch: dict[str, str], folder: RunFolder, run: Path | None
) -> tuple[list[str], dict[str, str]]:
    """The mirror belongs to the folder, whichever checkpoint or attempt it goes back to. A branch never inherits it."""
    mirror = None
    if run is not None and folder.path.resolve() in (run.resolve(), _owner_of_attempt(run.resolve())):
        known = {parse_override(text)[0]: text for text in texts} | of_launch | _by_key(folder.read_record())
        mirror = known.get(_MIRROR)
    texts = [text for text in texts if parse_override(text)[0] != _MIRROR]
    of_launch = {key: text for key, text in of_launch.items() if key != _MIRROR}
    return (texts, of_launch) if mirror is None else ([*texts, mirror], of_launch | {_MIRROR: mirror})


def _owner_of_attempt(run: Path) -> Path | None:
    return run.parents[1] if run.parent.name == "attempts" else None


def _by_key(record: dict[str, Any]) -> dict[str, str]:
    return {parse_override(text)[0]: text for text in without_dropped_settings(record.get("overrides", []))}


def _starting_points(request: LaunchRequest) -> tuple[Path | None, list[Path]]:
    """The run, and its checkpoints in the order in which they would be tried."""
    if request.url_to_read:  # until it has been fetched
        return None, []
    if not request.trains:
        files = request.eval_checkpoints()[::-1]
    elif request.resume_from is not None and not request.has_gone_past_origin():
        files = [request.origin()]
    elif request.resume_from is not None or request.trainer_mode == "train_resume":
        return request.folder.path, request.folder.checkpoints()[::-1]
    else:
        return None, []
    return run_of(files[0]), files


def _unmasked(text: str, of_launch: dict[str, str], request: LaunchRequest, is_restored: bool) -> str:
    """A checkpoint gets passed around, so it holds no secret. Nor does a record that has come from a mirror."""
    key = parse_override(text)[0]
    if MASK not in text or key in (parse_override(given)[0] for given in request.overrides):
        return text
    if key not in of_launch or (of_launch[key] == text and is_restored):
        raise UsageError(
            f"The checkpoint was trained with a --set value for {key}, which looks like a secret and so is not stored "
            f"in it. Give --set {key}=... again."
        )
    return of_launch[key]
