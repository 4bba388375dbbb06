"""The user's state that nobody has asked to save: whatever has changed in the attributes of the run's objects."""

import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from framework.checkpoint.store import Checkpoint
from framework.distributed.context import ProcessContext
from framework.errors import abridge
from framework.nested import copy_to_host
from framework.seeding import OwnGenerators
from framework.source.usage import own_methods, usage_of
from framework.state.deviations import Deviations
from framework.state.objects.changes import Changes, Entry, is_opaque_iterator
from framework.state.objects.decoding import ToolNotThere
from framework.state.objects.digests import digest_of_encoded
from framework.state.objects.generators import GeneratorWatch, add_of_datasets, find_generators
from framework.state.objects.holders import Holders
from framework.state.objects.hooks import steering_hooks
from framework.state.objects.kinds import Kind, kind_of
from framework.state.objects.launch_values import Field, plain_fields, take_fields, unchanged_fields
from framework.transient import is_transient

logger = logging.getLogger(__name__)

_SMALL = 2**20  # bytes


class Attributes:
    """`before_training` runs at every launch, so what it makes is told apart from what steps have changed.

    What steps have changed is restored before it, for it to see, and again after it. What it has made is mostly left
    to it. The exception is what may follow from the weights of the first launch, such as a copy of the model.
    """

    def __init__(
        self, find_holders: Callable[[], Holders], trains: bool, deviations: Deviations, context: ProcessContext
    ) -> None:
        self.find_holders, self._trains, self._deviations, self._context = find_holders, trains, deviations, context
        self._generators = OwnGenerators()
        self._loaded: list[dict[str, Entry]] = []  # by the rank that saved them, if they differed
        self._loaded_on, self._loaded_at = context.world_size, 0
        self._of_launch: dict[str, int] = {}  # the digests of what `before_training` has left
        self._made: dict[str, dict[Field, Any]] = {}  # the plain fields of what it has made
        self._generator_watch: GeneratorWatch | None = None
        self._unheld: list[str] = []  # what the loaded checkpoint could not hold
        self._hooks: dict[Any, str] | None = None
        self._has_launched = self._has_listed = False
        self._of_other_rank: dict[str, Entry] = {}
        self.set_anew: list[str] = []  # by a stage that has just begun
        self.unsaved: list[str] = []  # as of the last save, on any rank

    @cached_property
    def _changes(self) -> Changes:
        """As of the first load or the first work, because a subclass's constructor may still add to the trainer."""
        find_generators(self.holders, self._generators)
        return Changes(self.holders, self._generators, compares_content=self._trains)

    @cached_property
    def holders(self) -> Holders:
        return self.find_holders()

    @property
    def generators(self) -> OwnGenerators:
        _ = self._changes
        return self._generators

    def find_new_generators(self) -> None:
        """After the user's code for a step or an evaluation."""
        if self._generator_watch is not None:
            self._generator_watch.look()

    def note_hooks(self) -> None:
        """After a launch's first backward pass. Those up to here are registered by every launch."""
        self._hooks = steering_hooks(self.holders.modules)

    def seed_generators_of(self, datasets: Mapping[str, Any]) -> None:
        """For those that are built later than the trainer, as for a prediction."""
        add_of_datasets(self.holders, datasets.values(), self._generators)

    @property
    def may_change(self) -> bool:
        """Whether any code of the user's writes to an attribute once the run is built."""
        return bool(self.holders.steering.written)

    @property
    def has_iterators(self) -> bool:
        """An extra call of the user's code could advance one for good."""
        return any(is_opaque_iterator(node.value) for node in self.holders.to_seed())

    @property
    def left_out(self) -> list[str]:
        """What had changed at the last save, and was taken for no state."""
        return self._changes.left_out

    # Saving.

    def unsaved_here(self) -> list[str]:
        """What has changed on this rank that no checkpoint could hold."""
        return self._changes.entries()[1]

    def changed_by_steps(self) -> list[str]:
        return [path.removesuffix("[:]") for path in _by_steps(self._entries()[0])]

    def state_dict(self) -> dict[str, Any]:
        mine, unsaved = self._entries()
        digests = (
            {path: digest_of_encoded(entry) for path, entry in mine.items()} if self._context.world_size > 1 else {}
        )
        by_rank = self._context.all_gather_object((digests, unsaved))  # waits for every rank's look
        self.unsaved = list(dict.fromkeys(name for _, names in by_rank for name in names))
        differing = {path for theirs, _ in by_rank for path, _ in theirs.items() ^ by_rank[0][0].items()}
        own = {path: entry for path, entry in mine.items() if path in differing}
        saved = {
            "shared": {path: entry for path, entry in mine.items() if path not in differing},
            "by_rank": self._context.all_gather_object(copy_to_host(own)) if differing else [],
            "unsaved": self.unsaved,
        }
        if mine and not self._has_listed:
            self._has_listed = True
            sizes = sorted(((_size(entry), path.removesuffix("[:]")) for path, entry in mine.items()), reverse=True)
            listed = abridge((f"{path} ({_in_words(size)})" for size, path in sizes), 12)
            logger.info("Checkpoints also hold these attributes, which were set or changed during the run: %s", listed)
        return {"attributes": saved}

    def _entries(self) -> tuple[dict[str, Entry], list[str]]:
        entries, unsaved = self._changes.entries()
        for path in self._of_launch.keys() & entries.keys():
            if digest_of_encoded(entries[path]["value"]) != self._of_launch[path]:
                del self._of_launch[path]
            elif _size(entries[path]) <= _SMALL or self._follows_weights(entries[path]):
                entries[path]["of_launch"] = True
            else:
                del entries[path]
        for path in self._made.keys() & _by_steps(entries).keys():
            entries[path]["as_made"] = unchanged_fields(entries[path]["value"], self._made[path])
        if self._hooks is not None:
            hooked = (
                path for number, path in steering_hooks(self.holders.modules).items() if number not in self._hooks
            )
            unsaved = [*unsaved, *map(_of_hook, hooked)]
        return entries, unsaved

    def _follows_weights(self, entry: Entry) -> bool:
        """Whether it has a tensor with the shape of a weight matrix, or of all weights in a row."""
        weights = {p: p.shape for module in self.holders.modules.values() for p in module.parameters(recurse=False)}
        shapes = {shape for shape in weights.values() if len(shape) > 1} | {(sum(p.numel() for p in weights),)}
        return any(isinstance(leaf, torch.Tensor) and leaf.shape in shapes for leaf in _leaves(entry["value"]))

    # Restoring.

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint["attributes"]
        self._loaded = [saved["shared"] | own for own in saved["by_rank"] or [{}]]
        self._loaded_on, self._loaded_at = checkpoint["world_size"], checkpoint.iteration
        entries = self._mine(self._loaded)
        self._changes.restore(_by_steps(entries) if self._trains else entries, self._context.device)
        self._unheld = saved["unsaved"]

    def _check_nothing_was_lost(self) -> None:
        """After `before_training`, which may now register the hook that a step did."""
        unheld, self._unheld = self._unheld, []
        hooks = {_of_hook(path) for path in steering_hooks(self.holders.modules).values()} if unheld else set()
        if lost := [name for name in unheld if not (name in hooks or self._is_seen_to(name))]:
            message = f"The checkpoint could not hold {abridge(lost, 4)}."
            self._deviations.add("state", message, self._loaded_at, stops=not self._deviations.began_before_checks)

    def _is_seen_to(self, account: str) -> bool:
        """Whether the user has since declared that it is transient."""
        path = account.rpartition(" (")[0]
        owners = ((prefix, value) for prefix, value in self._changes.built.items() if path.startswith(f"{prefix}."))
        names = (
            (owner, path.removeprefix(f"{prefix}.").replace("[", ".").partition(".")[0]) for prefix, owner in owners
        )
        return any(is_transient(owner, name) for owner, name in names)

    def _mine(self, by_rank: list[dict[str, Entry]]) -> dict[str, Entry]:
        """On more processes than before, the new ranks take after the last one, because rank 0 often has more."""
        return by_rank[min(self._context.rank, len(by_rank) - 1)] if by_rank else {}

    def first_values(self) -> dict[str, str]:
        """Of the attributes that the run has changed, as the constructors made them."""
        return self._changes.first_values()

    def drop_those_set_anew(self, checkpoint: Checkpoint, earlier: Mapping[str, str]) -> None:
        """From the checkpoint of the stage before: an attribute to which this stage gives another first value."""
        saved = checkpoint["attributes"]
        for entries in (saved["shared"], *saved["by_rank"]):
            now = self._changes.first_values(entries)
            for path in [path for path in now if earlier.get(path, now[path]) != now[path]]:
                self.set_anew.append(path.removesuffix("[:]"))
                del entries[path]

    def _set_for_stage(self, entries: Mapping[str, Entry], keys: Collection[str]) -> set[str]:
        """The paths that a `before_training` sets which looks at the stage, or at a key that the stage has changed.

        Any other knows nothing of stages, and makes again what it made for the run's start.
        """
        paths = set[str]()
        for node in self.holders.of_user:
            usage = usage_of(own_methods(type(node.value), "before_training"), [type(node.value)])
            knows_stage, knows_key = usage.names("stage") or usage.names("stage_start"), any(map(usage.names, keys))
            for path, entry in entries.items() if knows_stage or knows_key else ():
                is_written = not usage.written.isdisjoint(re.findall(r"\w+", path)[1:])
                if is_written and (knows_stage or not self._follows_weights(entry)):
                    paths.add(path)
        return paths

    @contextmanager
    def restored(self, is_edited: bool, keys_of_stage: Collection[str] | None = None) -> Iterator[None]:
        """Around `before_training`. `is_edited` says that the config or the code has changed since the checkpoint.

        `keys_of_stage` are the names of the keys that a stage has changed, if it begins now.
        """
        changes, device = self._changes, self._context.device
        if self._has_launched and not self._loaded:  # a script calls `train` again
            self._loaded = [copy_to_host(self._entries()[0])]
        entries = self._mine(self._loaded)
        known = {id(node.value): node for node in self.holders.to_seed() if kind_of(node.value) is Kind.GENERATOR}
        yield
        self._check_nothing_was_lost()
        find_generators(self.find_holders(), self._generators, ignored=known)
        made = changes.entries(at_launch=True)[0]
        wanted = {path: entry for path, entry in entries.items() if path not in made or self._wins(entry, is_edited)}
        for path in made.keys() & self._set_for_stage(wanted, keys_of_stage) if keys_of_stage is not None else ():
            if digest_of_encoded(made[path]["value"]) != digest_of_encoded(wanted.pop(path)["value"]):
                self.set_anew.append(path.removesuffix("[:]"))
                entries = {other: entry for other, entry in entries.items() if other != path}
        self._made = {path: fields for path, entry in made.items() if (fields := plain_fields(entry["value"]))}
        for path in wanted.keys() & self._made.keys() if is_edited else ():
            take_fields(wanted[path]["value"], wanted[path].get("as_made", []), self._made[path])
        failed = changes.restore(wanted, device)
        lost = [f"{path} ({error})" for path, error in failed.items() if not isinstance(error, ToolNotThere)]
        if lost:
            self._deviations.add("state", f"These cannot be restored: {abridge(lost, 4)}.", self._loaded_at)
        now = changes.entries(at_launch=True)[0] if wanted else made
        by_steps = _by_steps(entries).keys() - failed.keys()
        self._of_launch = {path: digest_of_encoded(now[path]["value"]) for path in now.keys() - by_steps}
        self._has_launched, self._generator_watch = True, GeneratorWatch(self.holders, self._generators)
        self._of_other_rank = self._differing_entries()
        self._loaded = []

    def _wins(self, entry: Entry, is_edited: bool) -> bool:
        """Over what `before_training` has made in its place. Whole numbers and texts often describe the launch."""
        if not entry.get("of_launch") or self._follows_weights(entry):
            return True
        return not is_edited and any(isinstance(leaf, float | torch.Tensor) for leaf in _leaves(entry["value"]))

    # State that differed by rank, on another number of processes.

    def _differing_entries(self) -> dict[str, Entry]:
        if len(self._loaded) < 2 or self._loaded_on == self._context.world_size:
            return {}
        return _differing(_by_steps(self._loaded[-1]), _by_steps(self._loaded[0]))

    def take_other_ranks(self) -> tuple[list[str], Callable[[], object]]:
        """The paths of that state, and what puts the last rank's in their places."""
        entries, self._of_other_rank = self._of_other_rank, {}
        return self._swap_for(entries)

    def numbers_of_last_rank(self) -> tuple[list[str], Callable[[], object]]:
        """The same for the plain numbers and small tensors in which the first and the last rank differ now.

        A collective. A list is left out, because it may rightly hold something for each of a rank's micro-batches.
        """
        entries = _by_steps(self._entries()[0]).items()
        mine = {p: e for p, e in entries if isinstance(e["value"], int | float | torch.Tensor) and _size(e) <= _SMALL}
        first, *_, last = self._context.all_gather_object(copy_to_host(mine))
        alike = {p: e for p, e in last.items() if p in first and _size(e) == _size(first[p])}
        return self._swap_for(_differing(alike, first))

    def _swap_for(self, entries: dict[str, Entry]) -> tuple[list[str], Callable[[], object]]:
        names = [path.removesuffix("[:]") for path in entries]
        return names, lambda: self._changes.restore(entries, self._context.device)


def _differing(entries: Mapping[str, Entry], others: Mapping[str, Entry]) -> dict[str, Entry]:
    both = (path for path in entries if path in others and entries[path] is not others[path])
    return {path: entries[path] for path in both if digest_of_encoded(entries[path]) != digest_of_encoded(others[path])}


def _of_hook(path: str) -> str:
    return f"{path} (a new hook)"


def _by_steps(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    return {path: entry for path, entry in entries.items() if not entry.get("of_launch")}


def _leaves(encoded: Any) -> Iterator[Any]:
    if not isinstance(encoded, dict | list | tuple):
        yield encoded
        return
    for part in encoded.values() if isinstance(encoded, dict) else encoded:
        yield from _leaves(part)


def _size(entry: Entry) -> int:
    """In bytes, roughly."""
    tensors = (leaf for leaf in _leaves(entry["value"]) if isinstance(leaf, torch.Tensor))
    others = (leaf for leaf in _leaves(entry["value"]) if not isinstance(leaf, torch.Tensor | bool))
    return sum(t.numel() * t.element_size() for t in tensors) + sum(len(v) if isinstance(v, str) else 8 for v in others)


def _in_words(size: int) -> str:
    unit, factor = next(
        pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 1)) if size >= pair[1] or pair[1] == 1
    )
    return f"{size / factor:.3g} {unit}"
