"""`torch.sim`, with the names of `torch.cuda`."""

import contextlib
from typing import NamedTuple

import torch

Stream, Event = torch.Stream, torch.Event
default_generators = ()  # one for each device, from `install` on

_SYNC_DEBUG_MODES = ("default", "warn", "error")
_initialized = False


class DeviceProperties(NamedTuple):
    name: str
    total_memory: int


def _index(device):
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type != "sim":
            raise ValueError(f"Expected a sim device, but got: {device}")
        device = device.index
    return current_device() if device is None else device


def _lazy_init():
    """torch calls this before it first uses the device."""
    global _initialized
    _initialized = True


init = _lazy_init


def _is_in_bad_fork():
    return False  # the memory is the host's, so it survives a fork


def is_initialized():
    return _initialized


def is_available():
    return device_count() > 0


def device_count():
    return torch.ops.sim.device_count()


def current_device():
    return torch.accelerator.current_device_index()


def set_device(device):
    torch.accelerator.set_device_index(_index(device))


def device(device):
    return torch.accelerator.device_index(None if device is None else _index(device))


def get_device_properties(device=None):
    return DeviceProperties("Simulated accelerator", mem_get_info(device)[1])


def get_device_name(device=None):
    return get_device_properties(device).name


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def is_bf16_supported():
    return True


def synchronize(device=None):
    torch.accelerator.synchronize(_index(device))


def current_stream(device=None):
    return torch.accelerator.current_stream(_index(device))


def set_stream(stream):
    torch.accelerator.set_stream(stream)


def stream(stream):
    return contextlib.nullcontext() if stream is None else stream


def set_sync_debug_mode(debug_mode):
    torch.ops.sim.set_sync_debug_mode(
        _SYNC_DEBUG_MODES.index(debug_mode) if isinstance(debug_mode, str) else debug_mode
    )


def get_sync_debug_mode():
    return torch.ops.sim.get_sync_debug_mode()


def manual_seed(seed):
    default_generators[current_device()].manual_seed(seed)


def manual_seed_all(seed):
    for generator in default_generators:
        generator.manual_seed(seed)


def initial_seed():
    return default_generators[current_device()].initial_seed()


def get_rng_state(device="sim"):
    return default_generators[_index(device)].get_state()


def set_rng_state(new_state, device="sim"):
    default_generators[_index(device)].set_state(new_state)


def mem_get_info(device=None):
    return torch.accelerator.get_memory_info(_index(device))


def memory_allocated(device=None):
    return torch.accelerator.memory_allocated(_index(device))


def max_memory_allocated(device=None):
    return torch.accelerator.max_memory_allocated(_index(device))


def reset_peak_memory_stats(device=None):
    torch.accelerator.reset_peak_memory_stats(_index(device))


def empty_cache():
    torch.accelerator.empty_cache()


def set_per_process_memory_fraction(fraction, device=None):
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    torch.ops.sim.set_memory_fraction(fraction, _index(device))
