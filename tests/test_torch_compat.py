"""Each private or changing part of torch still does what `torch_compat` counts on."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from framework import torch_compat as compat
from framework.parallel.reducer import with_inputs
from tests.support.groups import in_group

pytestmark = pytest.mark.oldest


def test_the_base_classes():
    assert isinstance(nn.CrossEntropyLoss(), compat.LossModule) and not isinstance(nn.ReLU(), compat.LossModule)
    layers = nn.BatchNorm2d(1), nn.SyncBatchNorm(1), nn.InstanceNorm1d(1), nn.LayerNorm(1)
    assert [isinstance(layer, compat.NormModule) for layer in layers] == [True, True, True, False]
    assert [isinstance(layer, compat.BatchNormModule) for layer in layers] == [True, True, False, False]


def test_a_modules_tables_are_live_and_have_what_is_none():
    layer = nn.Linear(1, 1, bias=False)
    layer.register_buffer("cache", None, persistent=False)
    assert list(compat.own_parameters(layer)) == ["weight", "bias"]
    assert compat.non_persistent_names(layer) == {"cache"}
    compat.own_buffers(layer)["cache"] = ones = torch.ones(1)
    assert layer.cache is ones


def test_the_names_that_wrappers_add():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    layer = nn.Linear(1, 1)
    compiled = torch.compile(layer, backend="eager")
    assert compat.unwrapped(compiled) is compat.unwrapped(layer) is layer
    added = [name for wrapper in (compiled, checkpoint_wrapper(layer)) for name, _ in wrapper.named_children()]
    assert tuple(added) == compat.WRAPPER_NAMES


def test_operations_on_lists():
    tensors = [torch.tensor([3.0, 4.0]), torch.tensor([2.0])]
    assert compat.foreach_norm(tensors) == [5, 2]
    compat.foreach_mul_(tensors, torch.tensor(2.0))
    compat.foreach_lerp_(tensors, [torch.zeros(2), torch.zeros(1)], 0.25)
    assert [tensor.tolist() for tensor in tensors] == [[4.5, 6], [3]]


def test_a_lazy_clone_shows_any_write_and_no_read():
    tensor = torch.ones(3)
    copy = compat.lazy_clone(tensor)
    assert torch.cat([tensor, tensor]).sum() == 6 and compat.is_unwritten(tensor, copy)
    tensor.data.mul_(2)
    later = compat.lazy_clone(tensor)
    assert compat.is_unwritten(tensor, later) and not compat.is_unwritten(tensor, copy) and copy.tolist() == [1, 1, 1]
    of_numpy = torch.from_numpy(tensor.numpy())
    assert not compat.is_unwritten(of_numpy, copy := compat.lazy_clone(of_numpy)) and copy.tolist() == [2, 2, 2]


def test_a_model_is_compiled_in_place_and_can_be_called_without():
    calls, model = [], nn.Sequential(nn.Linear(1, 1))
    compat.compile_in_place(model, {"backend": lambda graph, _: lambda *args: calls.append(1) or graph(*args)})
    with compat.uncompiled(model):
        model(torch.ones(1))
    assert not calls
    model(torch.ones(1))
    assert calls


def test_a_graph_may_break_only_if_we_have_compiled_it_without_fullgraph():
    plain, ours, full, own = (nn.Linear(2, 2) for _ in range(4))
    compat.compile_in_place(ours, {"backend": "eager"})
    compat.compile_in_place(full, {"backend": "eager", "fullgraph": True})
    own.compile(backend="eager")
    models = (plain, ours, full, own, torch.compile(plain, backend="eager"))
    assert list(map(compat.may_be_one_graph, models)) == [False, False, True, True, True]


def test_a_function_that_is_never_compiled_stays_out_of_the_graph():
    outside = compat.never_compiled(lambda x: x + torch.compiler.is_compiling())
    assert torch.compile(lambda x: outside(x * 2) + torch.compiler.is_compiling(), backend="eager")(torch.ones(())) == 3


def test_the_compilers_settings():
    from torch._inductor import config

    for is_on in (True, False):
        with config.patch({"triton.cudagraphs": is_on}):
            assert compat.inductor_uses_cuda_graphs() == is_on
    with torch._dynamo.config.patch(optimize_ddp=True):
        assert compat.ddp_splits_graphs()
        compat.set_ddp_splits_graphs(False)
        assert not compat.ddp_splits_graphs()


def forward_with_own_buffers():
    from framework.distributed.group import join

    rank, layer = join().rank, nn.Linear(1, 1)
    layer.register_buffer("mine", torch.zeros(1))
    wrapped = nn.parallel.DistributedDataParallel(layer, **compat.ddp_without_buffer_sync())
    layer.mine.fill_(rank)
    wrapped(torch.ones(1)).backward()
    compat.default_store().set(f"from {rank}", "hello")
    dist.barrier()
    return layer.mine.item(), compat.default_store().get(f"from {1 - rank}")


def test_ddp_leaves_buffers_alone_and_the_store_is_shared():
    assert in_group(2, forward_with_own_buffers) == [(0, b"hello"), (1, b"hello")]


class Asking(IterableDataset):
    def __iter__(self):
        with compat.worker_info_hidden() as number:
            is_hidden = get_worker_info() is None
        yield number, is_hidden, get_worker_info().id


def test_a_workers_info_is_hidden_and_comes_back():
    assert list(DataLoader(Asking(), batch_size=None, num_workers=2)) == [[0, True, 0], [1, True, 1]]


def test_what_depends_on_the_version():
    assert (torch.__version__ >= "2.6") == compat.HAS_ACCELERATOR_API
    assert (torch.__version__ >= "2.9") == compat.HAS_FP32_PRECISION
    assert (torch.__version__ < "2.4") == compat.CACHES_DEVICE_COUNT
    assert hasattr(torch.serialization, "safe_globals") or not compat.CAN_ALLOW_NUMPY


def test_flatten():
    matrix = torch.arange(4.0).view(2, 2)
    assert compat.flatten([matrix.T, torch.tensor(9.0)]).tolist() == [0, 2, 1, 3, 9]
    assert not compat.is_view(compat.flatten([matrix])) or torch.__version__ < "2.4"


def test_an_old_node_can_go_first_in_every_backward_pass():
    weight, order = torch.ones((), requires_grad=True), []
    old = compat.first_in_backward(with_inputs(torch.zeros(()), [weight]))
    old.register_hook(lambda _: order.append("old"))
    for _ in range(2):
        new = 2 * weight
        new.register_hook(lambda _: order.append("new"))
        (new + old).backward()
    assert order == ["old", "new"] * 2 and weight.grad == 4


def test_a_hook_is_spared_the_gradient_that_never_came_and_can_still_be_removed():
    weight, seen, sums = torch.ones(1, requires_grad=True), [], []
    handle = weight.register_hook(lambda gradient: seen.append(gradient.item()))
    weight.register_post_accumulate_grad_hook(lambda tensor: sums.append(tensor.grad.item()))
    for _ in range(2):
        compat.spare_hooks_absent_gradients([weight])
    with_inputs(torch.zeros(()), [weight]).backward()
    (3 * weight).sum().backward()
    with_inputs(torch.zeros(()), [weight]).backward()
    handle.remove()
    weight.sum().backward()
    assert (seen, sums) == ([3], [3, 4])


def test_has_own_loading():
    hooked = nn.Linear(1, 1)
    hooked._register_load_state_dict_pre_hook(print)
    own = type("Own", (nn.Module,), {"_load_from_state_dict": lambda *_: None})()
    assert list(map(compat.has_own_loading, (nn.BatchNorm1d(1), hooked, own))) == [False, True, True]


def test_is_view():
    numbers = torch.ones(2)
    assert [compat.is_view(tensor) for tensor in (numbers, numbers[0], numbers.sum())] == [False, True, False]


def test_versions_of_tensors_gradient_hooks_and_nested_tensors():
    weight = torch.ones(1, requires_grad=True)
    before = compat.version_of(weight)
    weight.detach().add_(1), weight.register_hook(torch.relu)
    assert compat.version_of(weight) == before + 1
    assert compat.has_gradient_hooks(weight, beside=None) and not compat.has_gradient_hooks(weight, beside=torch.relu)
    assert compat.map_nested_tensors(torch.Tensor.item, ({"a": [weight]}, "b")) == ({"a": [2.0]}, "b")


def test_a_truncated_normal_can_be_replaced():
    tensor = torch.zeros(50)
    with compat.truncated_normal_replaced(lambda draw, *args, **kwargs: draw(*args, **kwargs).add_(10)):
        assert nn.init.trunc_normal_(tensor).min() >= 8
    assert nn.init.trunc_normal_(tensor).max() <= 2


def test_a_tensor_without_memory_has_a_shape_and_leaves_operations_to_its_class():
    class Sevens(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.tensor(7.0)

    tensor = compat.tensor_without_memory(Sevens, (2**20, 2**20), torch.bfloat16, torch.device("cpu"))
    assert (tensor.shape, tensor.dtype, tensor.sum().item()) == ((2**20, 2**20), torch.bfloat16, 7)


def test_a_subclass_does_not_hear_who_asks_for_its_node():
    class Deaf(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            raise AssertionError(func)

    assert compat.grad_fn_of((torch.ones(2, requires_grad=True) * 2).as_subclass(Deaf)) is not None


def test_fsdps_hook_is_told_from_a_users():
    assert not compat.is_fsdp_hook(lambda gradient: gradient)
    if compat.CAN_SHARD:
        from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

        assert compat.is_fsdp_hook(FSDPState()._pre_backward)
