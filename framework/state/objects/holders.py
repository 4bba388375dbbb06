"""The objects of a run that can hold state of the user's, and which of their members count."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from framework.nested import plain_name
from framework.source.imported import is_users
from framework.source.usage import Usage, methods_of, own_methods, usage_of
from framework.state.objects.kinds import CONTAINERS, Kind, kind_of
from framework.state.objects.walker import Node, is_table_of_module, walk
from framework.torch_compat import BUFFERS, MODULE_WIRING, PARAMETERS, non_persistent_names
from framework.transient import is_transient

LONGEST_SEARCHED = 1000  # members. A longer container is data.
_READS_SAMPLES = (
    *("__getitem__", "__getitems__", "__iter__", "__next__", "__len__", "fetch_batch", "epoch_indices"),
    *("__call__", "forward"),  # of transforms
)
OF_SAMERUN = ("model", "optimizer", "train_data", "eval_data", "device", "rank")  # attributes of the trainer


class Holders:
    """The trainer, its callbacks, the model's modules and the datasets, as they are when this is made."""

    def __init__(
        self,
        trainer: Any,
        models: Mapping[str, nn.Module],
        callbacks: Mapping[str, Any],
        datasets: Mapping[str, Any],
        is_saved_elsewhere: Callable[[Any], bool],
    ) -> None:
        """All are given by their paths. `models` are those whose weights the checkpoint has anyway."""
        self.trainer, self._is_saved_elsewhere = trainer, is_saved_elsewhere
        self.modules = {
            plain_name(path): module
            for prefix, model in models.items()
            for path, module in model.named_modules(prefix=prefix)
        }
        self._module_ids = {id(module) for model in models.values() for module in model.modules()}
        self._drivers = [Node("self", trainer), *(Node(key, callback) for key, callback in callbacks.items())]
        self._roots = [*self._drivers, *(Node(path, module) for path, module in self.modules.items())]
        self.datasets = [Node(path, dataset) for path, dataset in datasets.items()]

    # Three walks, for three purposes.

    def to_undo(self) -> Iterator[Node]:
        """Neither the datasets nor any parameters, which are large. Hooks go with the flag that says they are there."""

        def follows(node: Node, member: Node) -> bool:
            is_data = isinstance(member.value, Dataset) or any(member.value is data.value for data in self.datasets)
            return not (is_data or member.name == PARAMETERS or is_long(node.value)) and self._counts(node, member)

        return walk(self._roots, follows)

    def to_seed(self) -> Iterator[Node]:
        """Everything outside the datasets in which a generator may lie."""
        return walk(
            self._roots, lambda node, member: id(member.value) not in self._in_data and self._searches(node, member)
        )

    def to_save(self) -> Iterator[Node]:
        of_data = filter(_is_part_of_dataset, self._in_data.values())
        lists = [node for node in self.datasets if self._is_changed_list(node)]
        return walk([*self._roots, *of_data, *lists], self._is_watched)

    @cached_property
    def of_user(self) -> list[Node]:
        """The trainer, the callbacks, and the modules of the user's own classes."""
        return [root for root in self._roots if _is_of_user(root.value)]

    def within(self, roots: Iterable[Node]) -> Iterator[Node]:
        """What a dataset or a global holds. It may refer to the trainer or the model, which are no part of it."""
        outside = {id(root.value) for root in self._roots}
        return walk(roots, lambda node, member: id(member.value) not in outside and self._searches(node, member))

    def _counts(self, node: Node, member: Node) -> bool:
        if kind_of(member.value) is Kind.TOOL or self._is_saved_elsewhere(member.value):
            return False
        if node.value is self.trainer and member.name in OF_SAMERUN:
            return False
        return not (is_transient(member.owner, member.name) or self.is_weight(node, member.name))

    def _searches(self, node: Node, member: Node) -> bool:
        if isinstance(node.value, nn.Module) and member.name in MODULE_WIRING:
            return False
        return not is_long(node.value) and self._counts(node, member)

    def _is_watched(self, node: Node, member: Node) -> bool:
        if kind_of(node.value) is Kind.STATEFUL or not self._counts(node, member):
            return False
        if member.owner is node.value and self.is_left_out(member.owner, member.name, member.value):
            return False
        # Data is large, so it is only looked at if the user's code can get at it between two reads.
        is_data = id(member.value) in self._in_data and not isinstance(member.owner, nn.Module)
        return not is_data or self.steering.names(member.name)

    # Which members count.

    def is_weight(self, node: Node, name: str) -> bool:
        """Whether this member of a node is in the model's own state dict."""
        if id(node.value) in self._module_ids:
            return name in (PARAMETERS, "training")
        is_buffer = node.name == BUFFERS and id(node.owner) in self._module_ids and is_table_of_module(node)
        return is_buffer and name not in non_persistent_names(node.owner)

    def is_left_out(self, owner: Any, name: str, value: Any) -> bool:
        """Whether an attribute is no matter for the checkpoint, whatever becomes of it."""
        if is_transient(owner, name) or self._is_saved_elsewhere(value):
            return True
        if isinstance(owner, nn.Module):
            if name in MODULE_WIRING or (id(owner) in self._module_ids and name in (PARAMETERS, "training")):
                return True
            is_internal = name[:1] == "_" and name not in vars(_BLANK_MODULE) and not _is_of_user(owner)
            if is_internal and kind_of(value) is not Kind.VALUE:  # such as the flat weights of an RNN
                return True
        if any(owner is driver.value for driver in self._drivers):
            return (owner is self.trainer and name in OF_SAMERUN) or is_restored_by_hand(owner, name, value)
        return self.is_cache(owner, name, value)

    def is_cache(self, owner: Any, name: str, value: Any) -> bool:
        """Of a dataset. What reading writes differs between loader workers, and is made again by reading."""
        if id(owner) not in self._in_data and not isinstance(owner, Dataset):
            return False
        if isinstance(getattr(type(owner), name, None), cached_property):
            return True
        if name not in self.reading.written_on_self:
            return False
        return isinstance(value, CONTAINERS) or name not in self.steering.written

    def _is_changed_list(self, dataset: Node) -> bool:
        return dataset.path == "self.train_data" and "train_data" in self.steering.written

    # What the user's code names.

    @cached_property
    def _in_data(self) -> dict[int, Node]:
        """By identity. The evaluation's sets come first, so that a launch without a training set has the same paths."""
        found: dict[int, Node] = {}
        for dataset in self.datasets:
            found |= {id(node.value): node for node in self.within([dataset]) if id(node.value) not in found}
        return found

    @cached_property
    def reading(self) -> Usage:
        """Of the code that makes samples."""
        nodes = list(self._in_data.values())
        classes = _classes(nodes)
        return usage_of([*_functions(nodes), *(m for c in classes for m in methods_of(c, _READS_SAMPLES))], classes)

    @cached_property
    def steering(self) -> Usage:
        """Of the user's code that runs in the main process during training: the trainer's, callbacks' and layers'."""
        nodes = list(self.to_seed())
        drivers = [method for driver in self._drivers for method in own_methods(type(driver.value))]
        entries = [m for m in drivers if not m.__name__.startswith(("__init__", "build_", "_"))]
        entries += [method for kind in _classes(nodes) for method in own_methods(kind, "forward", "__call__")]
        classes = [*filter(is_users, _classes(nodes)), *_classes(self._in_data.values())]
        return usage_of([*entries, *_functions(node for node in nodes if not _is_in_config(node))], classes)

    @cached_property
    def of_each_batch(self) -> Usage:
        """Of the user's code that runs for each micro-batch."""
        classes = list(filter(is_users, _classes(self.to_seed())))
        names = ("compute_loss", "loss_count", "forward")
        return usage_of([method for kind in classes for method in own_methods(kind, *names)], classes)

    @cached_property
    def all_own_code(self) -> Usage:
        """Of every method of the user's classes in the run, those that build it too."""
        nodes = [*self.to_seed(), *self._in_data.values()]
        return usage_of([*_functions(nodes), *(method for kind in _classes(nodes) for method in own_methods(kind))])


_BLANK_MODULE = nn.Module()


def is_restored_by_hand(owner: Any, name: str, value: Any) -> bool:
    """Whether the owner's own `load_state_dict` sees to this attribute."""
    usage = _usage_of_loading(type(owner))  # type: ignore[arg-type]
    is_dynamic = not usage.global_names.isdisjoint(("setattr", "vars", "__dict__"))
    is_named = name in usage.written or (name in usage.attributes and kind_of(value) is not Kind.VALUE)
    return is_named or (is_dynamic and name in usage_of(methods_of(type(owner), ["state_dict"])).strings)


@functools.lru_cache(maxsize=1024)
def _usage_of_loading(kind: type) -> Usage:
    return usage_of(own_methods(kind, "load_state_dict"), [kind])


def _is_part_of_dataset(node: Node) -> bool:
    """A library's private object with a `state_dict` is a stream's position, which the loader records."""
    if kind_of(node.value) is Kind.STATEFUL:
        return _is_of_user(node.value) or _is_of_user(node.owner)
    return kind_of(node.value) in (Kind.OBJECT, Kind.FUNCTION)


def is_long(value: Any) -> bool:
    if not isinstance(value, CONTAINERS) or len(value) <= LONGEST_SEARCHED:
        return False
    return not (type(value) is list and isinstance(value[0], Dataset))  # the parts of a ConcatDataset


def _is_in_config(node: Node) -> bool:
    """The functions there build things, and those that are called later are held by what they built."""
    return node.path.startswith("self.configs[")


def _is_of_user(owner: Any) -> bool:
    return any(map(is_users, type(owner).__mro__))


def _classes(nodes: Iterable[Node]) -> set[type]:
    plain = (Kind.ARRAY, Kind.GENERATOR, Kind.FUNCTION, Kind.FOREIGN)
    return {type(node.value) for node in nodes if kind_of(node.value) not in plain} - {*CONTAINERS}


def _functions(nodes: Iterable[Node]) -> list[Any]:
    return [node.value for node in nodes if kind_of(node.value) is Kind.FUNCTION]
