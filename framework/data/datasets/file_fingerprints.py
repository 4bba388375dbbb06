"""Knowing a built-in dataset's files again by their content, and naming those that have changed."""

import functools
import hashlib
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from framework.data.datasets.digests import Progress, digests_in, piece_digest, pieces_of
from framework.data.datasets.image_files import by_numbers
from framework.data.datasets.shared_reading import read_shared
from framework.data.datasets.sketch import Sketch
from framework.data.datasets.source_files import SourceFiles, is_all_files, source_files
from framework.device import CPU
from framework.distributed.context import ProcessContext
from framework.errors import UsageError

_GROUPS = 256  # a folder's small files are dealt into these, by name, so that a new file moves no other
_CONTENT, _LONGEST_NAME = 8, 72  # bytes of an item in the sketch. Of a longer name, the end is kept.


def fingerprint_files(dataset: Any, context: ProcessContext) -> list[dict[str, Any]]:
    """A collective. Plain data of under 50 KB, the same on every rank. Empty if no part of the dataset is built in.

    Its one item covers all parts: `files` is their number, and `digest` follows from their contents, order and labels.
    """
    parts = source_files(dataset)
    jobs = [job for number, files in enumerate(parts) for job in _jobs(number, files)]
    count = sum(len(files.names) for files in parts)
    if len(set(context.all_gather_object((count, len(jobs))))) > 1:  # waits for every rank's list of files
        if not is_all_files(dataset):
            return []  # the user's code gives each rank files of its own
        raise UsageError("The processes find different files for one dataset. Give every machine the same copy of it.")
    if not parts:
        return []
    mine, total = _Summary(), _Summary()
    for summary in read_shared(jobs, context):
        mine.merge(summary)
    for summary in context.all_gather_object(mine):  # all have finished reading
        total.merge(summary)
    folders = context.on_main(lambda: _folder_names(parts))  # each machine may have its copy elsewhere
    return [{"files": count, "digest": f"{total.digest:032x}", "folders": folders, "sketch": str(total.sketch)}]


def content_digest(files: SourceFiles) -> str:
    """Of their contents and order, by this process alone. A later `fingerprint_files` finds their hashes kept."""
    total = _Summary()
    for summary in read_shared(list(_jobs(0, files)), ProcessContext(CPU)):
        total.merge(summary)
    return f"{total.digest:032x}"


def changed_files(then: Sequence[dict[str, Any]], now: Sequence[dict[str, Any]]) -> list[str]:
    """The files that were edited, added, removed, or given another place among the samples.

    Of more than about 20, some are named, and the last item says that there are others.
    """
    if [item["digest"] for item in then] == [item["digest"] for item in now]:
        return []
    difference, folders = Sketch(), dict[int, str]()
    for item in (*then, *now):
        difference.toggle_all(Sketch(item["sketch"]))
        folders |= enumerate(item["folders"])
    contents = defaultdict[str, list[bytes]](list)
    for entry in difference.drain():
        part, _, name = entry[_CONTENT:].decode(errors="replace").partition(":")
        contents[folders.get(int(part), "") + name].append(entry[:_CONTENT])
    names = sorted(contents.keys() - _renamed(contents) or contents, key=by_numbers)
    if difference.is_empty():
        return names or ["the order of the files"]
    return [*names, "other files" if names else "many files"]


def _renamed(contents: dict[str, list[bytes]]) -> set[str]:
    """The old and new names of files that kept their content and their folder. Other changes are likelier to matter."""
    places = {name: (name.rpartition("/")[0], found[0]) for name, found in contents.items() if len(found) == 1}
    counts = Counter(places.values())
    return {name for name, place in places.items() if counts[place] == 2}


def _folder_names(parts: Sequence[SourceFiles]) -> list[str]:
    """What to put before the names of each part's files, where those alone could be in several folders."""
    if len({files.folder.absolute() for files in parts}) == 1:
        return []
    return [f"{files.folder.absolute().name}/" for files in parts[:200]]


@dataclass
class _Summary:
    """Of some files. Summaries merge in any order, so the result does not depend on who read what."""

    digest: int = 0
    sketch: Sketch = field(default_factory=Sketch)

    def add(self, part: int, files: SourceFiles, place: int, piece: int, content: str | None) -> None:
        """The digest leaves the name out, since only the place that a name gives its file decides the samples."""
        label = None if files.labels is None else files.labels[place]
        self.digest ^= int.from_bytes(_hash(f"{part} {place} {label} {piece} {content}")[:16], "little")
        name = os.fsencode(files.names[place])
        name = name if len(name) <= _LONGEST_NAME else b"..." + name[3 - _LONGEST_NAME :]
        self.sketch.toggle(_hash(f"{piece} {content}")[:_CONTENT] + b"%d:%s" % (part, name))

    def merge(self, other: "_Summary") -> None:
        self.digest ^= other.digest
        self.sketch.toggle_all(other.sketch)


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def _jobs(part: int, files: SourceFiles) -> Iterator[Callable[[Progress], _Summary]]:
    if files.are_large:
        for place, name in enumerate(files.names):
            file = files.folder / name
            for piece in pieces_of(file) if file.exists() else [0]:
                yield functools.partial(_read_piece, part, files, place, piece)
        return
    groups = defaultdict[int, list[int]](list)
    for place, name in enumerate(files.names):
        groups[zlib.crc32(os.fsencode(name)) % _GROUPS].append(place)
    for group, places in sorted(groups.items()):
        yield functools.partial(_read_group, part, files, group, places)


def _read_piece(part: int, files: SourceFiles, place: int, piece: int, progress: Progress) -> _Summary:
    file, summary = files.folder / files.names[place], _Summary()
    try:
        content = piece_digest(file, piece, progress)
    except FileNotFoundError:  # a temporary file, which its dataset has read or still holds open
        content = None
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}. Check the file and its disk.") from None
    summary.add(part, files, place, piece, content)
    return summary


def _read_group(part: int, files: SourceFiles, group: int, places: list[int], progress: Progress) -> _Summary:
    contents, summary = digests_in(files.folder, [files.names[place] for place in places], group, progress), _Summary()
    for place, content in zip(places, contents, strict=True):
        summary.add(part, files, place, 0, content)
    return summary
