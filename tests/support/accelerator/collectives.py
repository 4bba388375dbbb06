"""`simccl`, the device's process group back end: gloo on views of the device's memory, with NCCL's rules.

Each collective ends before it returns, whereas NCCL's is queued. So ranks that call two groups in opposite orders hang
here, even where NCCL would let them.
"""

import functools
import hashlib
import warnings

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch.utils._pytree import tree_leaves, tree_map_only

BACKEND = "simccl"

# torch's operation: the name that users know, and the argument whose tensors must be alike on all ranks.
_COLLECTIVES = {
    "allreduce_": ("all_reduce", "tensors"),
    "allreduce_coalesced_": ("all_reduce_coalesced", "tensors"),
    "broadcast_": ("broadcast", "tensors"),
    "reduce_": ("reduce", "tensors"),
    "allgather_": ("all_gather", "output_tensors"),
    "_allgather_base_": ("all_gather_into_tensor", "input_tensor"),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor_coalesced", "inputs"),
    "gather_": ("gather", "input_tensors"),
    "scatter_": ("scatter", "output_tensors"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", "input_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor_coalesced", "inputs"),
    "alltoall_base_": ("all_to_all_single", "input"),
    "barrier": ("barrier", None),
}
_DESCRIPTION_BYTES = 256


class _Backend(dist.ProcessGroupGloo):
    supports_splitting = False  # or a subgroup under a `device_id` needs a method that only NCCL has
    _instances = []  # torch keeps only the C++ half of each alive

    def __init__(self, store, rank, size, timeout):
        super().__init__(store, rank, size, timeout)
        self._instances.append(self)


def register():
    # Registered for this device alone, so torch itself refuses a CPU tensor, in the words that it uses for NCCL.
    dist.Backend.register_backend(BACKEND, _Backend, devices=["sim"])
    dist.Backend.backend_capability["gloo"].append("sim")  # as gloo takes CUDA's tensors
    for name in _COLLECTIVES:
        _replace_kernel(name, _collective)
    for name in ("send", "recv_"):
        _replace_kernel(name, _start_on_host)
    dist.device_mesh.split_group = _split_group


def _split_group(parent_pg, split_ranks, timeout=None, **_):
    """For a `DeviceMesh`, which takes it that a group with a `device_id` can be split as NCCL's can."""
    assert parent_pg is dist.group.WORLD
    return dist.new_subgroups_by_enumeration(split_ranks, timeout)[0]


@functools.cache
def _library():
    return torch.library.Library("c10d", "IMPL")  # its kernels go when it does


def _replace_kernel(name, kernel):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that this overrides a kernel
        _library().impl(name, functools.partial(kernel, getattr(torch.ops.c10d, name).default), "PrivateUse1")


def _by_name(operation, arguments):
    return {argument.name: value for argument, value in zip(operation._schema.arguments, arguments, strict=False)}


def _backend_of(named):
    return dist.ProcessGroup.unbox(named["process_group"])._get_backend(torch.device("sim"))


def _start_on_host(operation, *arguments):
    """Through a group for the CPU that has the same gloo back end."""
    named = _by_name(operation, tree_map_only(torch.Tensor, torch.ops.sim.host_view, arguments))
    gloo = _backend_of(named)
    on_host = dist.ProcessGroup(gloo.rank(), gloo.size())
    on_host._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    return operation(**named | {"process_group": on_host.boxed()})


def _collective(operation, *arguments):
    named = _by_name(operation, arguments)
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    if operation._opname == "barrier":
        torch.sim.current_stream(tensors[0].device).synchronize()  # NCCL's barrier blocks the host
    else:
        _check_tensors(tensors, dist.ProcessGroup.unbox(named["process_group"]))
    _check_same_call(_describe(operation, named), _backend_of(named))

    result = _start_on_host(operation, *arguments)
    dist.Work.unbox(result[1] if isinstance(result, tuple) else result).wait()
    # gloo's work holds the CPU views, and DDP takes its gradients from there.
    outputs = torch.futures.Future()
    outputs.set_result(tree_leaves(arguments[0]))
    work = _create_work_from_future(outputs).boxed()
    return (arguments[0], work) if isinstance(result, tuple) else work


def _check_tensors(tensors, group):
    device = group.bound_device_id or next(tensor.device for tensor in tensors if not tensor.is_cpu)
    for tensor in tensors:
        if tensor.device != device:
            raise ValueError(f"Tensor found on device {tensor.device}, but this collective runs on {device}")
        by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        if not tensor.permute(by_stride).is_contiguous():
            raise ValueError("Tensors must be non-overlapping and dense")


def _describe(operation, named):
    """All that the ranks must agree on."""
    name, argument = _COLLECTIVES[operation._opname]
    tensors = tree_leaves(named[argument]) if argument else []
    uneven = named.get("input_split_sizes") or named.get("output_split_sizes")
    details = [f"{tensor.dtype}{'' if uneven else list(tensor.shape)}" for tensor in tensors]
    if "reduce_op" in named:
        details.append(f"op={dist.ReduceOp.RedOpType(named['reduce_op'].op()).name}")
    if "root_rank" in named:
        details.append(f"root={named['root_rank']}")
    return f"{name}({', '.join(details)})"


def _check_same_call(call, gloo):
    """Waits for every rank's next collective in this group, whichever that is."""
    if len(call) > _DESCRIPTION_BYTES:
        call = f"{call[: _DESCRIPTION_BYTES - 80]}... {hashlib.sha256(call.encode()).hexdigest()}"
    mine = torch.frombuffer(bytearray(call.ljust(_DESCRIPTION_BYTES).encode()), dtype=torch.uint8)
    everyones = [torch.empty_like(mine) for _ in range(gloo.size())]
    gloo.allgather([everyones], [mine]).wait()
    calls = [bytes(text.tolist()).decode().rstrip() for text in everyones]
    if len(set(calls)) > 1:
        listing = ", ".join(f"rank {rank} called {call}" for rank, call in enumerate(calls))
        raise RuntimeError(f"The ranks disagree on their next collective: {listing}")
