"""Whether the weights that a fold starts from, or learns from, have been trained on the samples that it holds out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.checkpoint.reading import peek_at_checkpoint
from framework.config.settings import Settings
from framework.errors import UsageError
from framework.run_folder.checkpoints import find_checkpoints


def check_fold_is_unseen(settings: Settings, cut: Mapping[str, Any]) -> None:
    """That can be told of the run of another fold of the same data. `cut` is the record of this run's folds."""
    sources: dict[str, Any] = {"pretrained": settings.pretrained and settings.pretrained.path}
    for name, entry in settings.train.auxiliary_entries.items():
        given = entry.get("pretrained") if isinstance(entry, Mapping) else None
        sources[f"train.auxiliary_models.{name}"] = given.get("path") if isinstance(given, Mapping) else given
    for where, path in sources.items():
        if not (isinstance(path, str | Path) and Path(path).expanduser().exists()):
            continue
        theirs = peek_at_checkpoint(find_checkpoints(path, where)[-1]).get("folds")
        if isinstance(theirs, Mapping) and theirs.get("digest") == cut["digest"] and theirs["fold"] != cut["fold"]:
            raise UsageError(
                f"{where} is from the run of fold {theirs['fold']}, which has trained on the samples that fold "
                f"{cut['fold']} holds out. Give each fold the weights of the same fold."
            )
