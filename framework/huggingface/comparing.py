"""Whether a model that was opened from an exported folder is the one that was trained."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from framework.huggingface.kinds import base_of, text_config

_TOKENS = 16


def example_outputs(network: nn.Module) -> list[Tensor] | None:
    """What it gives for a made-up input that is always the same. None if no input can be made from its config."""
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # a masked autoencoder draws even in eval mode
            outputs = network.eval()(**_example_inputs(base_of(network)))
    except Exception:  # it needs other inputs, or a kernel that a CPU lacks
        return None
    outputs = getattr(outputs, "logits", outputs)
    parts = outputs.values() if isinstance(outputs, dict) else outputs if isinstance(outputs, tuple) else [outputs]
    return [part.float() for part in parts if torch.is_tensor(part) and part.is_floating_point()] or None


def _example_inputs(network: Any) -> dict[str, Tensor]:
    config, generator = network.config, torch.Generator().manual_seed(0)

    def ids() -> Tensor:
        return torch.randint(min(text_config(network).vocab_size, 1000), (1, _TOKENS), generator=generator)

    def pixels() -> Tensor:
        vision = getattr(config, "vision_config", None) or config
        size = getattr(vision, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        return noise(getattr(vision, "num_channels", 3), *sides)

    def noise(*shape: int) -> Tensor:
        return torch.randn(1, *shape, generator=generator).to(network.dtype)

    makers: dict[str, Callable[[], Tensor]] = {
        "input_ids": ids,
        "pixel_values": pixels,
        "input_values": lambda: noise(4000),
        "input_features": lambda: noise(config.num_mel_bins, 2 * config.max_source_positions),
    }
    inputs = {network.main_input_name: makers[network.main_input_name]()}
    has_decoder = getattr(config, "is_encoder_decoder", False)
    if has_decoder and "input_ids" in inputs and isinstance(config.eos_token_id, int):
        inputs["input_ids"][0, -1] = config.eos_token_id  # BART's classifier reads the last of these
    elif hasattr(config, "vision_config") and not network.can_generate():  # such as CLIP, which takes both
        inputs |= {"input_ids": ids(), "pixel_values": pixels()}
    if has_decoder and network.can_generate():
        inputs["decoder_input_ids"] = torch.arange(4)[None]
    return inputs


def output_error(expected: list[Tensor], found: list[Tensor] | None) -> float:
    """The largest difference, as a share of the largest expected value."""
    if found is None or [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
        return torch.inf
    pairs = [(a[a.isfinite()], b[a.isfinite()].nan_to_num(torch.inf)) for a, b in zip(expected, found, strict=True)]
    return max((float((a - b).abs().max() / a.abs().max().clamp(min=1e-2)) for a, b in pairs if a.numel()), default=0)


def differing_weights(own: nn.Module, opened: nn.Module, is_ignored: Callable[[str], bool]) -> list[str]:
    theirs = opened.state_dict()
    return [
        key
        for key, value in own.state_dict().items()
        if not is_ignored(key) and (key not in theirs or not _is_same(theirs[key], value))
    ]


def _is_same(opened: Any, own: Any) -> bool:
    """An adapter's full layers are rounded to the precision of the model that it is opened on."""
    if not torch.is_tensor(own):
        return bool(opened == own)
    own = own.cpu().to(opened.dtype)
    return opened.shape == own.shape and bool(((opened.cpu() == own) | own.isnan()).all())
