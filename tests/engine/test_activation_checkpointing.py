"""A checkpointed block gives the gradients of a plain one, however it is called."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from framework import device as devices
from framework.parallel.activation_checkpointing import checkpoint_activations
from tests.support.gpus import ON_GPUS


class Block(nn.Module):
    """Its last keywords are also those of torch's `checkpoint`."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, hidden, found=None, debug=False, use_reentrant=False, preserve_rng_state=True):
        hidden = hidden["x"] if isinstance(hidden, dict) else getattr(hidden, "x", hidden)
        if found is not None:
            found["shape"] = hidden.shape
        scale = 1 + debug + 2 * use_reentrant + 4 * preserve_rng_state
        return nn.functional.dropout(scale * self.linear(hidden), 0.5).tanh()


def through_a_dict_that_it_fills(block, x):
    return block(x, found=(found := {})) * found["shape"][0]


CALLS = {
    "by position": lambda block, x: block(x),
    "by keyword": lambda block, x: block(hidden=x),
    "in a dict": lambda block, x: block({"x": x}),
    "in an object": lambda block, x: block(SimpleNamespace(x=x)),
    "with torch's keywords": lambda block, x: block(x, debug=True, use_reentrant=True, preserve_rng_state=False),
    "with a dict to fill": through_a_dict_that_it_fills,
}


def gradient(call, is_checkpointed, is_mixed=False):
    torch.manual_seed(0)
    device = devices.current()
    model, inputs = nn.ModuleList([Block()]).to(device), torch.randn(4, 16, device=device) / 10
    if is_checkpointed:
        checkpoint_activations(model, ["Block"], device)
    with torch.autocast(device.type, torch.bfloat16, enabled=is_mixed):
        loss = call(model[0], inputs).sum()
    loss.backward()
    return model[0].linear.weight.grad.cpu(), torch.rand(3, device=device).cpu()


def compare_every_call():
    for name, call in CALLS.items():
        for is_mixed in (False, True):
            checkpointed, plain = (gradient(call, is_checkpointed, is_mixed) for is_checkpointed in (True, False))
            assert all(map(torch.equal, checkpointed, plain)), name


@pytest.mark.oldest
def test_on_the_cpu():
    compare_every_call()


@ON_GPUS
def test_on_a_device_with_a_generator_of_its_own(gpus):
    gpus.call(1, compare_every_call)


@pytest.mark.slow
def test_a_compiled_block_gets_its_keywords():
    def call(block, x):
        return torch.compile(lambda: block(hidden=x, debug=True), backend="aot_eager", fullgraph=True)()

    torch.testing.assert_close(gradient(call, True)[0], gradient(call, False)[0])
