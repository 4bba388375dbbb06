"""What a forward pass can write to in a model: its buffers, its extra state, and even its parameters."""

import copy

import torch
from torch import nn

from framework.nested import plain_name
from framework.parallel.buffers import Buffers, BufferSnapshot
from framework.state.objects.tensor_snapshot import TensorSnapshot
from framework.torch_compat import foreach_norm


class ModelSnapshot:
    def __init__(self, model: nn.Module, trains: bool) -> None:
        """A launch that does not train has little to lose, and should take little more memory than its model."""
        self._model, modules = model, list(model.modules())
        self._buffers = BufferSnapshot(Buffers(model, with_caches=True))
        self._extra_state = {
            module: copy.deepcopy(module.get_extra_state())
            for module in modules
            if type(module).set_extra_state is not nn.Module.set_extra_state
        }
        renormalised = (m.weight for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.max_norm)
        self._parameters = TensorSnapshot(model.parameters(), renormalised, share=1 if trains else 1 / 8)
        self._watched = [p for p in self._parameters.left_out if p.is_floating_point() and p.element_size() > 1]
        self._norms = self._measure_watched()

    def restore(self) -> None:
        self._parameters.restore()
        self._buffers.restore()
        for module, state in self._extra_state.items():
            module.set_extra_state(state)

    def changed_for_good(self) -> list[str]:
        """The parameters that were too large to copy, and have changed."""
        norms = zip(self._watched, self._norms, self._measure_watched(), strict=True)
        changed = {parameter for parameter, before, now in norms if before != now}
        return [plain_name(name) for name, parameter in self._model.named_parameters() if parameter in changed]

    @torch.no_grad()
    def _measure_watched(self) -> list[float]:
        if not self._watched:
            return []
        return torch.stack([norm.float() for norm in foreach_norm(self._watched)]).nan_to_num().tolist()
