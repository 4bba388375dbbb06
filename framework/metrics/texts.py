"""Writing what `log_text` was given. Rank 0 does, once it knows whose text of each name counts."""

from collections.abc import Iterable
from pathlib import Path

from framework.atomic_files import replacing
from framework.distributed.context import ProcessContext
from framework.run_folder.folder import TEXT_SUFFIX
from framework.run_folder.json_files import drop_last_rows
from framework.run_folder.texts import Table, text_files, text_line
from framework.state.current import Text
from framework.state.progress import Progress
from framework.state.run_state import RunState
from framework.tracking.texts import on_host


def to_send(texts: dict[str, Text]) -> dict[str, Text]:
    """Empties `texts`."""
    taken = {name: Text(text.batch, on_host(text.table)) for name, text in texts.items()}
    texts.clear()
    return taken


def first_of_each(by_rank: Iterable[dict[str, Text]]) -> dict[str, Table]:
    """For each name, the table of the first batch, or else of the first rank."""
    first: dict[str, Text] = {}
    for texts in by_rank:
        first |= {name: text for name, text in texts.items() if name not in first or text.batch < first[name].batch}
    return {name: text.table for name, text in first.items()}


def append_texts(folder: Path, tables: dict[str, Table], progress: Progress) -> None:
    for name, table in tables.items():
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / f"{name}{TEXT_SUFFIX}").open("ab") as file:
            file.write(text_line(table, progress.iteration, progress.samples))


def drop_later_texts(folder: Path, iteration: int) -> None:
    """A run that goes on from this iteration will log them again."""
    for file in text_files(folder).values():
        drop_last_rows(file, lambda line: line.get("iter", 0) > iteration)
        if not file.stat().st_size:
            file.unlink()


def write_texts_of_split(state: RunState, context: ProcessContext) -> None:
    """Those logged since the last call, unless an earlier batch has written that name. A collective."""
    split, progress = state.current.split, state.progress
    assert split is not None
    by_rank = context.gather_object(to_send(split.texts))  # waits for every rank's batches
    for name, table in first_of_each(by_rank).items():
        if not (file := split.folder() / f"{name}{TEXT_SUFFIX}").exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            with replacing(file) as draft:
                draft.write_bytes(text_line(table, progress.iteration, progress.samples))
