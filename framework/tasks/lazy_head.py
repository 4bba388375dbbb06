"""Finding a language model's head, and having it give lazy logits for one call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from framework.huggingface.kinds import base_of
from framework.parallel.activation_checkpointing import without_checkpointing
from framework.shards import is_sharded
from framework.tasks.lazy_logits import LazyLogits, LazyProducts
from framework.torch_compat import CompiledForward, compiled_parts, may_be_one_graph, never_compiled, unwrapped


class LazyHead:
    """Depends only on the model and its calls, so all ranks and all launches of a run choose alike."""

    def __init__(self, model: nn.Module, chunk_size: int | None) -> None:
        """With a `chunk_size` of None, the logits are left as they are."""
        self._products: LazyProducts | None = None
        self._may_leave_graph = False
        if chunk_size is None:
            self._why_whole = "language_model.chunked_loss is off"
            return
        self._head, vocabulary = _head_and_vocabulary(model)
        compiled = compiled_parts(model)
        if not vocabulary or isinstance(self._head, torch.jit.ScriptModule):
            self._why_whole = "the model has no embedding to tell its vocabulary, or is scripted"
        elif vocabulary <= chunk_size:
            self._why_whole = f"the vocabulary of {vocabulary:,} fits into one chunk"
        elif may_be_one_graph(model):
            self._why_whole = "the model is compiled with fullgraph, or not by train.compile"
        elif self._head is model and compiled:
            self._why_whole = "the model is compiled, and its head is no module of its own"
        else:
            self._why_whole = "they do not come from a plain linear layer, or that is inside a compiled graph"
            is_freed = any(is_sharded(weight) for weight in self._head.parameters() if vocabulary in weight.shape)
            self._products = LazyProducts(vocabulary, chunk_size, copies_weights=is_freed)
            self._may_leave_graph = bool(compiled) and not any(part.is_full_graph for part in compiled)

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Around a call of the model, and the use of its logits. The head's hooks run as ever."""
        if self._products is None:
            yield
            return
        own = vars(self._head).get("forward")
        lazy = _LazyForward(self._head.forward, self._products, self._may_leave_graph)
        vars(self._head)["forward"] = lazy.forward
        try:
            yield
        finally:
            del vars(self._head)["forward"]
            if own is not None:
                vars(self._head)["forward"] = own
        self._products.end()

    @property
    def is_lazy(self) -> bool:
        """As far as can be told before the model is called."""
        return self._products is not None

    def why_whole(self, logits: Tensor) -> str | None:
        """None if they are still lazy."""
        if isinstance(logits, LazyLogits) and logits.whole is None:
            return None
        if self._products is not None and self._products.needed_by:
            return f"the model or one of its hooks calls {self._products.needed_by} on them"
        return self._why_whole


class _LazyForward:
    """Stands in for the head's `forward`. The head has nothing left to compile or to checkpoint."""

    def __init__(self, forward: Callable[..., Any], products: LazyProducts, may_leave_graph: bool) -> None:
        self._own, self._products, self._may_leave_graph = forward, products, may_leave_graph
        self._bare = without_checkpointing(forward.__wrapped__ if isinstance(forward, CompiledForward) else forward)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and not self._may_leave_graph:
            return self._own(*args, **kwargs)
        return self._lazily(*args, **kwargs)

    @never_compiled
    def _lazily(self, *args: Any, **kwargs: Any) -> Any:
        with self._products:
            return self._bare(*args, **kwargs)


def _head_and_vocabulary(model: nn.Module) -> tuple[nn.Module, int]:
    """A wrong guess costs only memory. A model that multiplies by its embedding's weight is its own head."""
    network = base_of(unwrapped(model))
    head = network.get_output_embeddings() if hasattr(type(network), "get_output_embeddings") else None
    if isinstance(head, nn.Module) and isinstance(width := getattr(head, "out_features", None), int):
        return head, width
    vocabulary = max((part.num_embeddings for part in model.modules() if isinstance(part, nn.Embedding)), default=0)
    layers = [part for part in model.modules() if getattr(part, "out_features", None) == vocabulary]
    inner = {part for layer in layers for part in layer.modules() if part is not layer}  # such as LoRA's
    return next((layer for layer in reversed(layers) if layer not in inner), model), vocabulary
