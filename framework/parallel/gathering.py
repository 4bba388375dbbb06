"""`step.gather`: any values, from the ranks that have their micro-batches to all ranks."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from framework.distributed.context import ProcessContext
from framework.errors import UsageError
from framework.torch_compat import map_nested_tensors


def gather_in_order(by_number: Mapping[int, Any], context: ProcessContext) -> list[Any]:
    """A collective. One process makes the same copies as several do, so that what works there works on any number.

    A tensor that was on a rank's device arrives on this rank's.
    """
    compact = map_nested_tensors(lambda tensor: tensor.detach().clone(), dict(by_number))  # a view has all its base
    try:
        torch.save(compact, mine := io.BytesIO())
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(
            f"step.gather cannot send this to the other ranks ({error}). Give it tensors, numbers and texts, or lists "
            "and dicts of those."
        ) from error

    def place(storage: Any, location: str) -> Any:
        return (
            storage if location == "cpu" else torch.serialization.default_restore_location(storage, str(context.device))
        )

    gathered: dict[int, Any] = {}
    for theirs in context.gather_shares(mine.getvalue()):  # waits for every rank's values
        gathered |= torch.load(io.BytesIO(theirs), place, weights_only=False)  # they come from this job's own ranks
    return [gathered[number] for number in sorted(gathered)]
