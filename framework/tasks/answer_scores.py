"""The log-probabilities of answers. The head is spared the prompts and the padding, which are often most of a batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from framework.data.datasets.tokenized_rows import NO_TARGET
from framework.huggingface.kinds import base_of
from framework.tasks.lazy_head import LazyHead
from framework.tasks.target_scores import logits_of
from framework.torch_compat import compiled_parts, unwrapped


def answer_log_probs(
    model: nn.Module, inputs: Tensor, targets: Tensor, temperature: float, chunk_size: int | None
) -> Tensor:
    """As `target_log_probs`, of the logits over the temperature."""
    places = (targets != NO_TARGET).flatten().nonzero().flatten()

    def score(logits: Tensor) -> Tensor:
        logits = logits.flatten(0, 1).float()
        logits = logits if temperature == 1 else logits / temperature
        if len(logits) == targets.numel():
            return -nn.functional.cross_entropy(logits, targets.flatten(), reduction="none")
        found = -nn.functional.cross_entropy(logits, targets.flatten()[places], reduction="none")
        return found.new_zeros(targets.numel()).index_put((places,), found)

    with LazyHead(model, chunk_size).deferring(), _head_only_at(places, model, targets.shape):
        return score(logits_of(model, inputs)).view(targets.shape)


@contextmanager
def _head_only_at(places: Tensor, model: nn.Module, shape: tuple[int, ...]) -> Iterator[None]:
    """Hugging Face's causal models treat each place on its own from their head on. Compiled code may miss a hook."""
    network = base_of(unwrapped(model))
    head = network.get_output_embeddings() if hasattr(type(network), "get_output_embeddings") else None
    if not isinstance(head, nn.Module) or unwrapped(model) is not model or compiled_parts(model) or not len(places):
        yield
        return

    def choose(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        has_all_places = len(args) == 1 and args[0].shape[:-1] == shape
        return (args[0].flatten(0, 1).index_select(0, places)[None],) if has_all_places else args

    with head.register_forward_pre_hook(choose):
        yield
