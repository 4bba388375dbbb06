"""Objects that outlive a trainer, put back as they were before it was built."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from framework.state.objects.holders import is_long
from framework.state.objects.kinds import Kind, kind_of
from framework.state.objects.snapshot import Undo
from framework.state.objects.walker import Node, walk
from framework.torch_compat import PARAMETERS
from framework.tracking.tracker import Tracker


class AsGiven:
    """A config may hold a model, a dataset or a callback that is built already, and every stage then gets that one.

    A new process would have it as the user made it. So must a later stage, before it loads its checkpoint.
    """

    def __init__(self, *objects: Any, shallow: Iterable[dict[str, Any]] = ()) -> None:
        """Of the dicts in `shallow`, such as a module's globals, only the items themselves are put back."""

        def follows(node: Node, member: Node) -> bool:
            is_of_launch = kind_of(member.value) is Kind.TOOL or isinstance(member.value, Tracker)
            return not (is_of_launch or member.name == PARAMETERS or is_long(node.value))

        nodes = list(walk([Node("", value) for value in objects], follows))
        modules = [node.value for node in nodes if isinstance(node.value, nn.Module)]
        self._trains = {p: p.requires_grad for module in modules for p in module.parameters(recurse=False)}
        self._undo = Undo([*nodes, *(Node("", items) for items in shallow)])
        self._dtype = torch.get_default_dtype()

    @property
    def has_weights(self) -> bool:
        return bool(self._trains)

    def restore(self) -> None:
        self._undo.restore()
        torch.set_default_dtype(self._dtype)
        for parameter, trains in self._trains.items():
            parameter.requires_grad_(trains).grad = None
