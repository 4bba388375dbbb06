"""What has changed in the user's objects since they were built, as entries for a checkpoint, and putting those back.

A new process builds the same objects, under the same paths. So an entry names one of those, and says what it holds now.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from framework.seeding import OwnGenerators
from framework.shards import is_sharded, local
from framework.state.objects import scratch
from framework.state.objects.decoding import Decoder, NotThere
from framework.state.objects.digests import digest, digest_of_encoded
from framework.state.objects.encoding import KEEP, CannotSave, Encoder
from framework.state.objects.holders import Holders
from framework.state.objects.kinds import Kind, kind_of
from framework.state.objects.snapshot import Record, changed_keys
from framework.state.objects.walker import (
    ABSENT,
    Node,
    attributes_of,
    is_table_of_module,
    item_path,
    members_of,
    set_attribute,
)
from framework.torch_compat import MODULE_WIRING
from framework.transient import is_transient

Entry = dict[str, Any]
_MOST_KEYS = 200  # of a dict that is saved key by key, so that an edit to its other keys still takes effect
_CACHE = re.compile(r"cache|memo(?!ry)", re.IGNORECASE)


class Place(NamedTuple):
    """An attribute of a built object, or a key of it. With neither, its whole content."""

    record: Record
    attribute: str | None = None
    key: str | None = None

    @property
    def path(self) -> str:
        node = self.record.node
        if self.attribute is not None:
            return f"{node.path}.{self.attribute}"
        return f"{node.path}[:]" if self.key is None else item_path(node, self.key)

    @property
    def owner_and_name(self) -> tuple[Any, str]:
        """The attribute by which code gets at it."""
        node = self.record.node
        if self.attribute is not None:
            return node.value, self.attribute
        return node.owner, self.key if self.key is not None and is_table_of_module(node) else node.name

    def now(self) -> Any:
        holder = self.record.node.value
        if self.attribute is not None:
            return attributes_of(holder).get(self.attribute, ABSENT)
        return holder if self.key is None else dict.get(holder, self.key, ABSENT)

    def as_built(self) -> Any:
        if self.attribute is not None:
            return self.record.attributes.get(self.attribute, ABSENT)
        return self.now() if self.key is None else _as_dict(self.record).get(self.key, ABSENT)

    def put(self, value: Any) -> None:
        holder = self.record.node.value
        if self.attribute is not None:
            set_attribute(holder, self.attribute, value)
        elif value is ABSENT:
            holder.pop(self.key, None)
        elif self.key is not None:
            holder[self.key] = value


class Changes:
    """Keeps a record of the objects as they are now, which counts as built."""

    def __init__(self, holders: Holders, generators: OwnGenerators, compares_content: bool) -> None:
        self._holders, self._generators = holders, generators
        self._records = {node.path: Record.of(node) for node in holders.to_save()}
        self._paths = _paths_of_all(holders, [record.node for record in self._records.values()])
        self.built = dict(self._paths.values())
        self._remade: dict[int, Any] = {}
        self._is_launching = False
        self.left_out: list[str] = []  # what has changed and has no entry
        self._places: dict[str, Place] = {}  # once changed, always saved: `before_training` may set it to another value
        watched = filter(self._has_own_content, self._records.values()) if compares_content else ()
        self._digests = {record.node.path: self._digest(record.node) for record in watched}
        self._built_digests = dict(self._digests)

    def _has_own_content(self, record: Record) -> bool:
        value = record.node.value
        if isinstance(value, np.ndarray):
            return bool(value.flags.writeable)
        if isinstance(value, torch.Tensor):  # a view of a weight comes back with the weight
            return not value.is_meta and _storage_of(value) not in self._storages_of_weights
        return kind_of(value) in (Kind.STATEFUL, Kind.ARRAY)

    @cached_property
    def _storages_of_weights(self) -> set[Any]:
        weights = (p for module in self._holders.modules.values() for p in module.parameters(recurse=False))
        return set(map(_storage_of, weights)) - {None}

    def _digest(self, node: Node) -> Any:
        if kind_of(node.value) is Kind.ARRAY:
            return None if is_sharded(node.value) else digest(node.value)
        with suppress(CannotSave):
            return digest_of_encoded(self._encoder().content(node.value, node.path))
        return None

    # Finding and saving.

    def places(self) -> Mapping[str, Place]:
        """All that have changed so far. Waits for the device."""
        for path, record in self._records.items():
            found = list(self._changed_members(record))
            # All ranks must agree on a sharded tensor, though each sees only its own rows. So that one always counts.
            if path in self._digests and (
                self._digests[path] is None or self._digest(record.node) != self._digests[path]
            ):
                found.append(Place(record))
                del self._digests[path]
            for place in found:
                self._places.setdefault(place.path, place)
        return self._places

    def _changed_members(self, record: Record) -> Iterator[Place]:
        holder = record.node.value
        if kind_of(holder) is Kind.STATEFUL:
            return
        for name in record.changed_attributes():
            yield Place(record, attribute=name)
        if isinstance(holder, itertools.count) and (outer := self._record_of(record.node.owner)):
            yield Place(outer, attribute=record.node.name)
        if not record.items_have_changed():
            return
        then = _as_dict(record) if isinstance(holder, dict) else None
        if then is not None and (is_table_of_module(record.node) or _can_go_by_key(then, holder)):
            keys = (key for key in changed_keys(then, holder) if not self._holders.is_weight(record.node, key))
            yield from (Place(record, key=key) for key in keys)
        else:
            yield Place(record)

    def _record_of(self, value: Any) -> Record | None:
        return self._records.get(self._paths.get(id(value), [""])[0])

    def entries(self, at_launch: bool = False) -> tuple[dict[str, Entry], list[str]]:
        """By their paths, sharing the live tensors. And what has changed that no entry can hold.

        `at_launch`, no step has been taken. What cannot be saved then is made by every launch, and needs no saving.
        """
        self._is_launching = at_launch
        encoder, entries, unsaved = self._encoder(), {}, self._advanced_iterators
        filled_by_hooks = scratch.filled_by_hooks(self._holders.modules.values())
        for path, place in self.places().items():
            if not self._is_state(place, filled_by_hooks):
                continue
            met = dict(encoder.met)
            try:
                value = self._encode(place, encoder)
            except CannotSave as error:
                encoder.met = met
                unsaved = [*unsaved, str(error)] if self._could_matter(place) else unsaved
                continue
            if value is not KEEP:
                where = {"in": place.record.node.path, "attribute": place.attribute, "key": place.key}
                entries[path] = where | {"value": value, "was_built": place.as_built() is not ABSENT}
        self.left_out = [
            path for path, place in self._places.items() if path not in entries and not self._is_ours(place)
        ]
        return entries, unsaved

    def _is_ours(self, place: Place) -> bool:
        return place.attribute in MODULE_WIRING or place.attribute in ("training", "train_data")

    def _encode(self, place: Place, encoder: Encoder) -> Any:
        if place.attribute is None and place.key is None:
            return encoder.content(place.now(), place.record.node.path)
        return encoder.member(place.now(), place.path, place.attribute or place.key)

    def _encoder(self) -> Encoder:
        built = {key: path for key, (path, value) in self._paths.items() if not isinstance(value, itertools.count)}
        return Encoder(built, self._template_for, self._is_left_out, self._is_remade, self._generators)

    def _is_state(self, place: Place, filled_by_hooks: set[str]) -> bool:
        (owner, name), value = place.owner_and_name, place.now()
        if place.attribute is not None and self._holders.is_left_out(owner, name, value):
            return False
        if isinstance(value, bool):
            return not scratch.says_a_tool_is_ready(owner, name)
        if name in filled_by_hooks and not _is_a_number(value):
            return False
        return not self._is_scratch(owner, name, value)

    def _is_left_out(self, owner: Any, name: str, value: Any) -> bool:
        """Within an object that is built anew, which needs even those private attributes that a built one keeps."""
        return (
            is_transient(owner, name)
            or self._is_scratch(owner, name, value)
            or self._holders.is_cache(owner, name, value)
        )

    def _is_scratch(self, owner: Any, name: str, value: Any) -> bool:
        if _is_a_number(value):  # which is small, and which a later evaluation or log line may want
            return isinstance(value, int | float) and scratch.is_a_time(owner, name)
        return scratch.is_overwritten_by_each_batch(owner, name)

    def _could_matter(self, place: Place) -> bool:
        owner, name = place.owner_and_name
        is_cache = _CACHE.search(place.path) or isinstance(getattr(type(owner), name, None), cached_property)
        if is_cache or place.record.node.library_depth or kind_of(owner) is Kind.FOREIGN:
            return False
        usages = self._holders.steering, self._holders.reading
        is_child = is_table_of_module(place.record.node)  # which its parent calls
        return is_child or any(name in usage.read or name in usage.strings for usage in usages)

    @cached_property
    def _advanced_iterators(self) -> list[str]:
        """Nothing shows how far one has come, so one counts if the code of a step can get at it."""
        nodes = (record.node for record in self._records.values() if is_opaque_iterator(record.node.value))
        return [
            f"{node.path} (an iterator)"
            for node in nodes
            if not node.library_depth and self._holders.steering.names(node.name)
        ]

    def _is_remade(self, value: Any) -> bool:
        if self._is_launching and not is_opaque_iterator(value):
            self._remade[id(value)] = value
        return id(value) in self._remade

    def _template_for(self, module: nn.Module) -> str | None:
        alike = (path for path, value in self.built.items() if type(value) is type(module))
        return next((path for path in alike if _shapes(self.built[path]) == _shapes(module)), None)

    def first_values(self, entries: Mapping[str, Entry] | None = None) -> dict[str, str]:
        """What was built in these places, or in all that have changed, as far as it can be told in a few words."""
        places = self._places
        if entries is not None:
            known = {path: entry for path, entry in entries.items() if entry["in"] in self._records}
            places = {path: Place(self._records[e["in"]], e["attribute"], e["key"]) for path, e in known.items()}
        values = {path: self._in_words(place.as_built()) for path, place in places.items()}
        return {path: value for path, value in values.items() if value is not None}

    def _in_words(self, built: Any) -> str | None:
        if kind_of(built) is Kind.VALUE:
            return repr(built)
        path = self._paths.get(id(built), [""])[0]
        items = self._records[path].items if path in self._records else None
        if items is not None and all(kind_of(item) is Kind.VALUE for item in items):
            return str(hash(repr(items)))
        return None if self._built_digests.get(path) is None else str(self._built_digests[path])

    # Restoring.

    def restore(self, entries: Mapping[str, Entry], device: torch.device) -> dict[str, NotThere]:
        """Returns why each of those that are left could not be restored."""
        decoder, pending = Decoder(self.built, device, self._generators), dict(entries)
        while True:  # one may refer to an object that a later one has
            failed = {}
            for path, entry in pending.items():
                try:
                    self._restore(entry, decoder)
                except NotThere as error:
                    failed[path] = error
            if len(failed) in (0, len(pending)):
                return failed
            pending = {path: pending[path] for path in failed}

    def _restore(self, entry: Entry, decoder: Decoder) -> None:
        """What this process has not built is passed over: only rank 0 may have it, or the code may have changed."""
        if (record := self._records.get(entry["in"])) is None:
            return
        place = Place(record, entry["attribute"], entry["key"])
        if place.attribute is None and place.key is None:
            if decoder.content(entry["value"], record.node.path, place.now()) is not place.now():
                self._replace(record.node, decoder.content(entry["value"], record.node.path, ABSENT))
        elif not (is_transient(*place.owner_and_name) or (entry["was_built"] and place.as_built() is ABSENT)):
            place.put(decoder.decode(entry["value"], place.path, place.now()))
        self._places.setdefault(place.path, place)

    def _replace(self, node: Node, value: Any) -> None:
        """For content that no longer fits into the built object, as when a tensor was resized through `.data`."""
        if isinstance(node.value, torch.Tensor) and isinstance(value, torch.Tensor):
            node.value.data = value.data
        elif attributes_of(node.owner).get(node.name) is node.value:
            set_attribute(node.owner, node.name, value)


def is_opaque_iterator(value: Any) -> bool:
    return isinstance(value, Iterator) and kind_of(value) is Kind.FOREIGN and not isinstance(value, itertools.count)


def _paths_of_all(holders: Holders, nodes: list[Node]) -> dict[int, tuple[str, Any]]:
    """Also of what is not watched, such as weights, datasets and open files, which new objects may refer to."""
    paths = {id(node.value): (node.path, node.value) for node in nodes}
    for path, module in holders.modules.items():
        for name, weight in (*module.named_parameters(path, False), *module.named_buffers(path, False)):
            paths.setdefault(id(weight), (name, weight))
    for member in (*holders.datasets, *(member for node in nodes for member in members_of(node))):
        paths.setdefault(id(member.value), (member.path, member.value))
    paths.pop(id(()), None)  # which every empty tuple is
    return paths


def _as_dict(record: Record) -> dict[Any, Any]:
    items = record.items or []
    return dict(zip(items, items[len(items) // 2 :], strict=False))


def _can_go_by_key(then: Mapping[Any, Any], now: Mapping[Any, Any]) -> bool:
    in_order = [key for key in {**then, **now} if key in now]
    return len(now) + len(then) <= _MOST_KEYS and all(type(key) is str for key in {*then, *now}) and in_order == [*now]


def _is_a_number(value: Any) -> bool:
    return kind_of(value) is Kind.VALUE or (isinstance(value, torch.Tensor) and value.numel() == 1)


def _shapes(module: nn.Module) -> tuple[Any, ...]:
    return [(name, p.shape) for name, p in module.named_parameters()], [type(part) for part in module.modules()]


def _storage_of(tensor: torch.Tensor) -> int | None:
    is_plain = type(local(tensor)) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return local(tensor).untyped_storage().data_ptr() or None if is_plain else None
