"""The pinned memory of a checkpoint's copy, which torch hands out in powers of two."""

import io
from itertools import pairwise
from unittest import mock

import pytest
import torch

from framework import device as devices
from framework.checkpoint.pinned import lay_out
from framework.checkpoint.snapshot import Snapshot
from tests.support import files
from tests.support.gpus import ON_GPUS


def sizes_of_transformer(width, inner, keys, words, layers):
    """In bytes: float32 weights, with AdamW's two moments."""
    layer = [width * width] * 2 + [width * keys] * 2 + [width * inner] * 3
    return [4 * count for count in layer * layers + [width * words] * 2] * 3


@pytest.mark.parametrize("ranks", [1, 3, 8])
@pytest.mark.parametrize(
    "model", [(3584, 18944, 512, 152064, 28), (896, 4864, 128, 151936, 24), (768, 3072, 768, 50257, 12)]
)
def test_slabs_waste_little_and_no_buffers_overlap(model, ranks):
    sizes = [size // ranks for size in sizes_of_transformer(*model)]
    slabs, places = lay_out(sizes)
    assert all(slab.bit_count() == 1 for slab in slabs) and sum(slabs) < 1.1 * sum(sizes)
    spans = sorted((slab, start, start + sizes[number]) for number, (slab, start) in places.items())
    assert len(spans) == len(sizes) and all(end <= slabs[slab] for slab, _, end in spans)
    assert all((slab, end) <= following[:2] for (slab, _, end), following in pairwise(spans))


def copy_twice(prepares):
    """Each tensor is a little over a power of two, so that buffers of their own would take nearly twice the room."""
    state = {f"w{number}": torch.randn(257, 64, device=devices.current()) for number in range(12)}
    state["image"] = torch.randn(65, 8, 8, 8, device=devices.current()).to(
        torch.bfloat16, memory_format=torch.channels_last
    )
    snapshot, tensors = Snapshot(), list(state.values())
    state["tied"] = state["w0"]
    with mock.patch("torch.empty", wraps=torch.empty) as empty:
        if prepares:
            snapshot.prepare(tensors[:5])
        snapshot.take(state)
        state["w1"].add_(1)
        copied = snapshot.take(state)
    slabs = [call.args[0] for call in empty.call_args_list if call.kwargs.get("pin_memory")]
    needed = sum(tensor.nbytes for tensor in tensors)
    assert needed <= sum(1 << (size - 1).bit_length() for size in slabs) < 1.5 * needed
    assert all(copy.is_pinned() and copy.stride() == state[name].stride() for name, copy in copied.items())
    torch.save(copied, file := io.BytesIO())
    assert file.tell() < 1.05 * needed
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    files.assert_same_bits(loaded, {name: tensor.cpu() for name, tensor in state.items()})


@ON_GPUS
@pytest.mark.parametrize("prepares", [False, True])
def test_a_snapshot_shares_slabs_and_saves_only_its_own_bytes(gpus, prepares):
    gpus.call(1, copy_twice, prepares)
