"""A simulated accelerator, device type `sim`, which torch takes for an out-of-tree back end.

It computes with the CPU's kernels and enforces a GPU's rules, so it proves placement and ordering only. It knows
nothing of a GPU's speed, rounding, non-repeatable kernels, caching allocator or graphs. It has no sparse tensors and no
LSTM or GRU, and torch.compile works on it only with back ends that generate no code, such as aot_eager.

Nothing here imports torch at the top: under `environment()`, it is `import torch` that imports this.
"""

import os

from tests.support.accelerator import build

MEMORY = 256 * 2**20
_DEVICES_VARIABLE, _MEMORY_VARIABLE = "SAMERUN_SIM_DEVICES", "SAMERUN_SIM_MEMORY"


def why_unavailable():
    """A reason to skip, or None. Builds the back end, and leaves this process without it."""
    try:
        build.library()
    except build.BuildError as error:
        return str(error)
    return None


def environment(devices=2, memory=MEMORY):
    """The variables with which a new process has the device from `import torch` on. `memory` is each one's bytes."""
    paths = [build.ROOT, build.library().parent, os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
        _DEVICES_VARIABLE: str(devices),
        _MEMORY_VARIABLE: str(memory),
    }


def install(devices=None, memory=None):
    """Give this process the device, for good. The defaults are those of `environment()`, if that is in force.

    Call it before the process's first backward pass, which is when autograd counts the devices.
    """
    import torch

    if hasattr(torch, "sim"):
        return
    from tests.support.accelerator import collectives, device_module, special_cases

    torch.ops.load_library(build.library())
    torch.utils.rename_privateuse1_backend("sim")
    torch.ops.sim.start(int(os.environ.get(_DEVICES_VARIABLE, 2)) if devices is None else devices)
    torch.ops.sim.set_total_memory(int(os.environ.get(_MEMORY_VARIABLE, MEMORY)) if memory is None else memory)
    device_module.default_generators = tuple(map(torch.ops.sim.default_generator, range(device_module.device_count())))
    torch._register_device_module("sim", device_module)
    torch.get_device_module.cache_clear()  # it may have answered that there is no accelerator
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    collectives.register()
    special_cases.register()
