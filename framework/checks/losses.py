"""Losses that would train without an error, and not as their author meant. Seen on the first batches of a launch."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from framework.autograd_graph import inputs_of, nodes_behind
from framework.checks.layer_order import check_layer_order
from framework.errors import abridge, nearest
from framework.nested import leaves
from framework.source.imported import is_users
from framework.source.usage import own_methods, usage_of
from framework.state.optimizers import Optimizers
from framework.trainer_protocol import TrainerProtocol

# Autograd's nodes by name: those that add up, those that scale, and those between an error and its loss.
_ADDS = re.compile(r"(Add|Stack|Sum|Mean|ToCopy|Clone|Squeeze)Backward")
_SCALES = re.compile(r"(Mul|Div)Backward")
_MAKES_A_LOSS = re.compile(r"(Mul|Div|Pow|Abs|Sqrt|Neg|Where|MseLoss|SmoothL1Loss|HuberLoss|Sub|Rsub)Backward")
_TOTAL = re.compile(r"loss|total|total_?loss|loss_?total", re.IGNORECASE)
_MOST_NODES = 200


class LossChecks:
    """Looks once at each set of terms that a loss gives."""

    def __init__(self, trainer: TrainerProtocol, optimizers: Optimizers, refuse: Callable[[str], None]) -> None:
        self._trainer, self._optimizers, self._refuse = trainer, optimizers, refuse
        self._seen: set[tuple[Any, ...]] = set()
        self._broadcast: str | None = None

    def before_backward(self, loss: Callable[[Any], Any], count: Callable[[Any], Any], counted: Iterable[str]) -> None:
        """`counted` are the terms that `count` has named, with "*" for all."""
        self._loss, self._count, self._counted = loss, count, counted

    def after_forward(self, terms: Mapping[str, torch.Tensor], phase: str, size: int, batch: Any) -> None:
        if (kind := (phase, getattr(self._loss, "__code__", None), size > 1, *terms)) in self._seen:
            return
        self._seen.add(kind)
        for message in (*_total_among(terms), *self._wrong_counts(terms, set(self._counted))):
            self._refuse(message)
        check_layer_order(self._trainer.model, self._optimizers.by_name.values(), terms.values())
        if size > 1:
            self._watch_shapes(terms, size, batch)

    def after_backward(self) -> None:
        message, self._broadcast = self._broadcast, None
        if message:
            self._refuse(message)

    def _wrong_counts(self, terms: Mapping[str, torch.Tensor], counted: set[str]) -> Iterator[str]:
        trainer = self._trainer
        if (
            counted
            and self._count == trainer.loss_count
            and (task := _task_whose_count_is_inherited(trainer, self._loss))
        ):
            yield (
                f"{type(trainer).__name__} has its own loss, and inherits {task.__name__}.loss_count, "
                "which says what the mean of the task's own loss is taken over. Define loss_count too: return None if "
                "your loss is a mean over the samples, or super().loss_count(batch) if it is over the same items."
            )
        none_fits = len(self._optimizers.by_phase) <= 1 and counted.isdisjoint(terms)
        for name in sorted(counted - terms.keys() - {"*"}):  # a term may also be one that only some steps have
            if none_fits or nearest(name, terms.keys() - counted, cutoff=0.8):
                yield f"loss_count counts {name!r}, and compute_loss gave {abridge(terms, 6)}. Use the same names."

    def _watch_shapes(self, terms: Mapping[str, torch.Tensor], size: int, batch: Any) -> None:
        """Outputs of shape (N, 1) less targets of shape (N,) give N by N errors. The backward pass shows the shapes."""
        targets = {tuple(leaf.shape) for leaf in leaves(batch) if isinstance(leaf, torch.Tensor)}

        def look(of_inputs: tuple[Any, ...], of_outputs: tuple[Any, ...]) -> None:
            gradients = [gradient for gradient in of_inputs if gradient is not None]
            if len(gradients) != 1 or of_outputs[0] is None:
                return
            output, errors = tuple(gradients[0].shape), tuple(of_outputs[0].shape)
            pair = {(size, 1, *errors[2:]), (size, *errors[2:])}
            if errors[:2] == (size, size) and output in pair and targets & pair:
                shapes = (str(("N", *shape[1:])).replace("'", "") for shape in (output, *(pair - {output})))
                self._broadcast = (
                    "The loss compares outputs of shape {} with targets of shape {}. These broadcast, so each output "
                    "is compared with every target of the batch. Give both one shape, as with "
                    "targets.view_as(outputs).".format(*shapes)
                )

        roots = (term.grad_fn for term in terms.values())
        for node in nodes_behind(roots, lambda node: _is(_ADDS, node) or _is(_MAKES_A_LOSS, node), _MOST_NODES):
            is_meant = any("Unsqueeze" in inner.name() for inner in inputs_of(node))
            if node.name().startswith("Expand") or (node.name().startswith(("Sub", "Rsub")) and not is_meant):
                node.register_hook(look)


def _total_among(terms: Mapping[str, torch.Tensor]) -> Iterator[str]:
    for name, term in terms.items() if len(terms) > 1 else ():
        others = {other: value for other, value in terms.items() if other != name}
        if parts := _parts_of(term, others):
            problem = f"{name!r} already includes {abridge(parts, 4)}"
        elif _TOTAL.fullmatch(name) and (parts := _only_for_the_log(term, others)):
            problem = f"{abridge(parts, 4)} would be added to {name!r}"
        else:
            continue
        yield (
            f"Samerun optimises the sum of all the terms that compute_loss returns, and {problem}. Return either the "
            "total alone or its parts alone, and record other values with self.log."
        )
        return


def _parts_of(total: torch.Tensor, others: Mapping[str, torch.Tensor]) -> list[str]:
    def only_adds(node: Any) -> bool:
        return _is(_ADDS, node) or (_is(_SCALES, node) and len(inputs_of(node)) == 1)

    nodes = nodes_behind([total.grad_fn], only_adds, _MOST_NODES)
    added = {edge for node in nodes if only_adds(node) for edge in node.next_functions}
    added.add((total.grad_fn, total.output_nr))
    return [repr(name) for name, term in others.items() if term.grad_fn and (term.grad_fn, term.output_nr) in added]


def _only_for_the_log(total: torch.Tensor, others: Mapping[str, torch.Tensor]) -> list[str]:
    """Those with no gradient, or all if they add up to the total. A constant 0 stands for a term with no items."""
    values = {name: term.item() for name, term in others.items()}
    if len(others) > 1 and total.item() and math.isclose(sum(values.values()), total.item(), rel_tol=1e-6):
        return list(map(repr, others))
    return [
        repr(name) for name, term in others.items() if total.requires_grad and not term.requires_grad and values[name]
    ]


def _is(kind: re.Pattern[str], node: Any) -> bool:
    return kind.match(node.name()) is not None


def _task_whose_count_is_inherited(trainer: TrainerProtocol, loss: Callable[[Any], Any]) -> type | None:
    """A built-in one, if the user's loss takes the place of its loss, and builds neither on that nor on its count."""
    bases = type(trainer).__mro__
    of_count = next(base for base in bases if "loss_count" in vars(base))
    functions: list[Any]
    if loss == trainer.compute_loss:
        functions = own_methods(type(trainer), "compute_loss")[-1:]  # the one next to the task's
    else:
        functions = [getattr(loss, "__func__", loss)]
    if not functions or is_users(of_count):
        return None
    names = usage_of(functions, list(filter(is_users, bases))).attributes
    return None if names & {"compute_loss", "loss_count"} else of_count
