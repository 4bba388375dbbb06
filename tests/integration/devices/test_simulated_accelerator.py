"""The simulated accelerator enforces a GPU's rules. Each test's body runs in processes of its own, which have it."""

import copy
import functools
import io
import operator
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset

from tests.support import accelerator
from tests.support.accelerator import build
from tests.support.groups import in_group
from tests.support.project import PATIENCE, environment


@pytest.fixture(autouse=True, scope="module")
def built():
    if reason := accelerator.why_unavailable():
        pytest.skip(reason)


def on_ranks(size, backend=None):
    """Runs the test in `size` forked processes with the device, in a group if `backend` is given."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**parameters):
            in_group(size, run_body, test.__name__, backend, parameters)

        return launch

    return decorate


on_device, on_two_ranks = on_ranks(1), on_ranks(2, "simccl")


def run_body(name, backend, parameters):
    from framework.distributed.rendezvous import shared_store

    accelerator.install()
    if backend:
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        torch.sim.set_device(rank)
        options = {"timeout": timedelta(seconds=PATIENCE), "device_id": torch.device("sim", rank)}
        dist.init_process_group(backend, store=shared_store(), rank=rank, world_size=size, **options)
    globals()[name].__wrapped__(**parameters)
    if backend:
        dist.barrier()  # waits until no rank needs another


def sim(*values):
    return torch.tensor(values, device="sim")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
        self.head, self.unused = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 5)), nn.Linear(2, 2)

    def forward(self, images):
        return functional.cross_entropy(self.head(self.body(images)), torch.arange(len(images), device=images.device))


# Loading


def test_a_new_process_has_it_from_the_environment_alone(tmp_path):
    code = "import torch; print(torch.accelerator.device_count(), torch.ones(2, device='sim:2').sum())"
    env = environment(**accelerator.environment(devices=3))
    done = subprocess.run([sys.executable, "-c", code], env=env, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr, done.returncode) == ("3 tensor(2., device='sim:2')\n", "", 0)
    assert not torch.accelerator.current_accelerator() or torch.accelerator.current_accelerator().type != "sim"


@pytest.fixture
def unbuilt(tmp_path, monkeypatch):
    """An empty cache, and a PATH with nothing on it."""
    monkeypatch.setattr(build, "CACHE", tmp_path / "cache")
    monkeypatch.setattr(build, "library", build.library.__wrapped__)
    monkeypatch.setenv("PATH", str(tmp_path))


def write_compiler(folder, script):
    (folder / "g++").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "g++").chmod(0o755)


def test_it_says_why_it_is_unavailable(unbuilt, tmp_path):
    assert "needs g++" in accelerator.why_unavailable()
    write_compiler(tmp_path, "echo 'error: no such header' >&2; exit 1")
    assert f"torch {torch.__version__}:\nerror: no such header" in accelerator.why_unavailable()


def build_in(folder):
    build.CACHE, os.environ["PATH"] = folder / "cache", str(folder)
    return build.library().read_text()


def test_processes_that_ask_at_once_share_one_build(tmp_path):
    slowly = 'echo half > "$2"; /bin/sleep 0.3; echo whole > "$2"'
    write_compiler(tmp_path, f'echo call >> "{tmp_path}/calls"; until [ "$1" = -o ]; do shift; done; {slowly}')
    assert in_group(3, build_in, tmp_path) == ["whole\n"] * 3
    assert Path(tmp_path, "calls").read_text() == "call\n"


@on_device
def test_torch_takes_it_for_the_accelerator():
    accelerator.install()  # again
    assert torch.accelerator.is_available() and torch.accelerator.current_accelerator().type == "sim"
    assert torch.get_device_module("sim") is torch.get_device_module() is torch.sim
    assert dist.get_default_backend_for_device("sim") == "simccl"
    assert (torch.accelerator.device_count(), torch.sim.is_initialized()) == (2, False)
    torch.accelerator.set_device_index(1)
    assert (torch.sim.current_device(), torch.ones(1, device="sim").device) == (1, torch.device("sim", 1))
    with torch.sim.device(0):
        assert torch.accelerator.current_device_index() == 0
    assert torch.sim.is_initialized() and torch.sim.get_device_name(1) == "Simulated accelerator"
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="sim:2")


# Computing


@pytest.mark.parametrize("kind", ["foreach", "fused"])
@on_device
def test_training_gives_the_cpus_numbers(kind):
    first, images, trained = Network().to(memory_format=torch.channels_last), torch.randn(5, 3, 6, 6), []
    for device in ("cpu", "sim:1"):
        model = copy.deepcopy(first).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), **{kind: True})
        for _ in range(3):
            optimizer.zero_grad()
            model(images.to(device)).backward()
            optimizer.step()
        trained.append(model.state_dict())
    assert {tensor.device for tensor in trained[1].values()} == {torch.device("sim", 1)}
    assert_close(*trained, rtol=0, atol=0, check_device=False)


@on_device
def test_a_channels_last_convolution_can_be_compiled():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten()).to("sim", memory_format=torch.channels_last)
    images = torch.randn(5, 3, 6, 6, device="sim")
    assert model[0](images).is_contiguous(memory_format=torch.channels_last)
    assert_close(torch.compile(lambda x: model(x), backend="aot_eager", fullgraph=True)(images), model(images))


@on_device
def test_views_storages_and_tied_weights_behave_as_anywhere():
    table = torch.zeros(2, 3, device="sim")
    table[:, 1].add_(torch.arange(1, 3, device="sim"))
    assert table.tolist() == [[0, 1, 0], [0, 2, 0]]
    assert torch.cat([table, table], out=sim()).shape == (4, 3)
    assert (sim(1 + 2j).conj().tolist(), sim(1 + 2j).conj().imag.cpu()) == ([1 - 2j], -2)
    torch.save([table, table[1]], file := io.BytesIO())
    whole, row = torch.load(io.BytesIO(file.getvalue()))
    row.fill_(5)
    assert (whole.device, whole.tolist()) == (table.device, [[0, 1, 0], [5, 5, 5]])
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    assert model.to("sim")[0].weight is model[1].weight is weight


@on_device
def test_devices_do_not_mix():
    here, there, host = sim(1.0, 2.0), torch.ones(2, device="sim:1"), torch.ones(2)
    for mix in (
        lambda: here + host,
        lambda: here + there,
        lambda: here * there[0],
        lambda: host[0].add_(here[0]),
        lambda: torch.stack([here[0], host[0]]),
        lambda: here.index_select(0, torch.tensor([0])),
        lambda: host[sim(0)],
        lambda: functional.conv1d(here[None], host[None, None]),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mix()
    with pytest.raises(TypeError, match="to numpy"):
        here.numpy()
    assert (here + host[0]).tolist() == (there.to(here.device) + here[torch.tensor([0, 1])]).tolist() == [2, 3]


@on_device
def test_a_fused_optimizer_refuses_a_gradient_in_another_layout():
    weight = torch.ones(2, 3, device="sim", requires_grad=True)
    weight.grad = torch.ones(3, 2, device="sim").T
    with pytest.raises(RuntimeError, match="same dtype, device, and layout"):
        torch.optim.AdamW([weight], fused=True).step()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@on_device
def test_autocast_multiplies_in_low_precision_and_keeps_losses_in_full(dtype):
    x, weight = torch.randn(4, 4), torch.randn(4, 4, device="sim", requires_grad=True)
    with torch.autocast("sim", dtype):
        y = functional.linear(x.to("sim"), weight)
        assert (weight @ weight).dtype == functional.conv1d(weight, weight[..., None]).dtype == dtype
        loss = functional.cross_entropy(y, sim(0, 1, 2, 3))
        assert loss.dtype == y.softmax(1).dtype == y[0].dot(weight[0]).dtype == torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            functional.binary_cross_entropy(y.sigmoid(), y.sigmoid())
    assert_close(y.cpu(), functional.linear(x.to(dtype), weight.cpu().to(dtype)), rtol=0, atol=0)
    loss.backward()
    assert weight.grad.dtype == torch.float32


@pytest.mark.parametrize("fused", [False, True])
@on_device
def test_the_scaler_skips_an_overflow(fused):
    weight = torch.ones(1, 1, device="sim", requires_grad=True)
    optimizer, scaler, seen = torch.optim.SGD([weight], lr=0.5, fused=fused), torch.amp.GradScaler("sim"), []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("sim", torch.float16):
            loss = (weight @ torch.ones_like(weight)).sum()
        scaler.scale(loss).backward()  # 65536 is just beyond fp16
        scaler.step(optimizer)
        scaler.update()
        seen.append((weight.item(), scaler.get_scale()))
    assert seen == [(1, 2**15), (0.5, 2**15)]


@on_device
def test_each_device_draws_from_a_generator_of_its_own():
    def draw(device="sim"):
        ones = torch.ones(32, device=device)
        return [
            t.tolist() for t in (torch.randn_like(ones), functional.dropout(ones), torch.randperm(9, device=device))
        ]

    torch.manual_seed(1)
    on_cpu, state = torch.get_rng_state(), torch.sim.get_rng_state()
    first = draw()
    assert torch.equal(torch.get_rng_state(), on_cpu)
    assert all(a != b != c != a for a, b, c in zip(first, draw(), draw("cpu"), strict=True))
    assert draw("sim:1") == first
    torch.sim.set_rng_state(state)
    assert draw() == first
    torch.sim.default_generators[0].manual_seed(1)
    assert draw() == first
    assert torch.randn(32, device="sim", generator=torch.Generator("sim").manual_seed(1)).tolist() == first[0]
    with pytest.raises(RuntimeError, match="Expected a 'sim' device type for generator"):
        torch.randn(1, device="sim", generator=torch.Generator())


# Memory


@on_device
def test_memory_is_counted_and_runs_out():
    total = torch.sim.get_device_properties(0).total_memory
    torch.sim.set_per_process_memory_fraction(1 / 64)
    held = torch.zeros(total // 100, dtype=torch.uint8, device="sim")
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        held + 1
    assert held.to("sim:1").add(1).all()
    assert torch.sim.memory_allocated() == pytest.approx(total / 100, abs=512)
    del held
    torch.sim.empty_cache(), torch.accelerator.empty_host_cache()
    assert (torch.sim.memory_allocated(), torch.sim.memory_allocated(1)) == (0, 0)
    assert torch.accelerator.max_memory_allocated() == torch.sim.max_memory_allocated() >= total // 100
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(total + 1, dtype=torch.uint8, device="sim:1")


class Squares(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return sim(index).square().cpu()


@on_device
def test_forked_workers_can_use_it_and_the_loader_pins():
    assert sim(1).cpu().pin_memory().is_pinned() and not torch.ones(1).is_pinned()
    batches = list(DataLoader(Squares(), 2, num_workers=1, pin_memory=True, multiprocessing_context="fork"))
    assert [(batch.is_pinned(), batch.tolist()) for batch in batches] == [(True, [[0], [1]]), (True, [[4], [9]])]


# Waiting


@on_device
def test_sync_debug_mode_raises_where_the_host_waits():
    x, index, host = sim(1.0, 0.0), sim(1, 0), torch.ones(2)
    torch.sim.set_sync_debug_mode("error")
    for wait in (
        x[0].item,
        x.cpu,
        x.tolist,
        x.nonzero,
        x.unique,
        index.bincount,
        lambda: bool(x.any()),
        lambda: host.to("sim"),
        lambda: sim(1),
        lambda: x[x > 0],
        lambda: x[[0, 1]],
        lambda: operator.setitem(x, 0, 1),
        lambda: operator.setitem(x, index, 1),
        lambda: x.masked_select(x > 0),
        lambda: x.repeat_interleave(index),
        lambda: torch.equal(x, x),
        torch.sim.current_stream().synchronize,
    ):
        with pytest.raises(RuntimeError, match="synchronizing sim operation"):
            wait()
    x[1:] = 0
    x[x > 0] = 3
    y = x[index] + host.to("sim", non_blocking=True) + x.repeat_interleave(index, output_size=1)
    result = y.to("cpu", non_blocking=True)
    torch.sim.current_stream().record_event().synchronize()
    assert result.tolist() == [4, 7]


@on_device
def test_a_copy_to_the_host_arrives_at_a_wait_with_the_data_of_its_moment():
    for wait in (torch.accelerator.synchronize, torch.sim.current_stream().synchronize, sim(0).item):
        x = sim(1.0, 2.0)
        arriving = x.to("cpu", non_blocking=True)
        x.zero_()
        assert arriving.is_pinned() and arriving.isnan().all()
        sent_back = arriving[1:].to("sim", non_blocking=True)  # in the stream's order, so it needs no wait
        wait()
        assert (arriving.tolist(), sent_back.tolist()) == ([1, 2], [2])


@on_device
def test_a_wait_covers_only_what_was_queued_before_it():
    x, side, event = sim(1.0), torch.sim.Stream(), torch.sim.Event()
    elsewhere = x.to("sim:1").to("cpu", non_blocking=True)
    with torch.sim.stream(side):
        beside = x.to("cpu", non_blocking=True)
    before = x.to("cpu", non_blocking=True)
    event.record()
    after = x.to("cpu", non_blocking=True)

    def arrived():
        return [tensor.item() == 1 for tensor in (before, after, beside, elsewhere)]

    event.synchronize()
    assert arrived() == [True, False, False, False]
    x.item()
    assert arrived() == [True, True, False, False]
    torch.sim.current_stream().wait_stream(side)
    assert arrived() == [True, True, False, False]
    x.item()
    assert arrived() == [True, True, True, False]
    torch.sim.synchronize(1)
    assert all(arrived())


@on_device
def test_one_query_is_no_wait_but_polling_ends():
    start, end = torch.sim.Event(enable_timing=True), torch.sim.Event(enable_timing=True)
    start.record()
    arriving = torch.ones(1, device="sim").to("cpu", non_blocking=True)
    end.record()
    assert start.query() and not end.query() and arriving.isnan()
    assert any(end.query() for _ in range(1000))
    assert arriving == 1 and start.elapsed_time(end) > 0


@on_device
def test_an_upload_on_another_stream_must_be_waited_for():
    side = torch.sim.Stream()
    with torch.sim.stream(side):
        uploaded = torch.ones(2).pin_memory().to("sim", non_blocking=True)
    with pytest.raises(RuntimeError, match="wait_stream"):
        uploaded.sum()
    torch.sim.current_stream().wait_stream(side)
    uploaded.record_stream(torch.sim.current_stream())
    assert uploaded.sum() == 2


# Groups


@on_two_ranks
def test_collectives_give_their_results_without_a_wait():
    rank = dist.get_rank()
    mine = sim(1.0, 2.0) + 10 * rank
    total, mean, sent, swapped = (mine.clone() for _ in range(4))
    parts, joined, share, uneven = (
        mine.new_empty(2, 2),
        mine.new_empty(4),
        mine.new_empty(1),
        mine.new_empty(1 + 2 * rank),
    )
    torch.sim.set_sync_debug_mode("error")
    dist.all_reduce(total, async_op=True).wait()
    dist.all_reduce(mean, dist.ReduceOp.AVG)
    dist.broadcast(sent, 1)
    dist.all_gather(list(parts), mine)
    dist.all_gather_into_tensor(joined, mine)
    dist.reduce_scatter_tensor(share, mine)
    dist.all_to_all_single(swapped, mine)
    dist.all_to_all_single(uneven, mine, [[1, 0], [1, 2]][rank], [[1, 1], [0, 2]][rank])
    torch.sim.set_sync_debug_mode("default")
    assert (total.tolist(), mean.tolist(), sent.tolist()) == ([12, 14], [6, 7], [11, 12])
    assert parts.flatten().tolist() == joined.tolist() == [1, 2, 11, 12]
    assert [share.tolist(), swapped.tolist(), uneven.tolist()] == [[[12], [1, 11], [1]], [[14], [2, 12], [2, 11, 12]]][
        rank
    ]


@on_two_ranks
def test_objects_subgroups_and_gloo_beside_it():
    rank, gloo, second = dist.get_rank(), dist.new_group(backend="gloo"), dist.new_group([1])
    assert (dist.get_backend(), dist.get_backend(gloo)) == ("simccl", "gloo")
    for group in (None, gloo):
        dist.all_gather_object(gathered := [None, None], "x" * rank, group)
        dist.broadcast_object_list(box := [rank], 1, group)
        assert (gathered, box) == (["", "x"], [1])
    for tensor in (torch.ones(1), sim(1.0)):
        dist.all_reduce(tensor, group=gloo)
        assert tensor == 2
    if rank == 1:
        dist.all_reduce(tensor, group=second)
        dist.send(tensor + 1, 0)
    else:
        dist.recv(tensor, 1)
    assert tensor == 3 - rank


@on_two_ranks
def test_the_group_refuses_what_nccl_does():
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(ValueError, match="found on device cpu"):
        dist.all_gather([torch.ones(1), torch.ones(1)], sim(1.0))
    with pytest.raises(ValueError, match="found on device sim"):
        dist.all_reduce(torch.ones(1, device=f"sim:{1 - dist.get_rank()}"))
    with pytest.raises(ValueError, match="dense"):
        dist.all_reduce(sim(1, 2, 3)[::2])


@on_two_ranks
def test_ranks_that_disagree_are_told_both_calls():
    first = "all_reduce(torch.float32[1], op=SUM)"
    for second, call in {
        "barrier()": dist.barrier,
        "broadcast(torch.float32[1], root=0)": lambda: dist.broadcast(sim(1.0), 0),
        "all_reduce(torch.int64[1], op=SUM)": lambda: dist.all_reduce(sim(1)),
        "all_reduce(torch.float32[2], op=SUM)": lambda: dist.all_reduce(sim(1.0, 2.0)),
        "all_reduce(torch.float32[1], op=MAX)": lambda: dist.all_reduce(sim(1.0), dist.ReduceOp.MAX),
    }.items():
        with pytest.raises(RuntimeError) as raised:
            call() if dist.get_rank() else dist.all_reduce(sim(1.0))
        assert f"rank 0 called {first}, rank 1 called {second}" in str(raised.value)


@pytest.mark.parametrize("backend", ["simccl", "gloo"])
@on_two_ranks
def test_ddp_averages_the_gradients(backend):
    torch.manual_seed(0)
    alone, batches = Network(), torch.randn(2, 5, 3, 6, 6)
    options = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
    ddp = DistributedDataParallel(
        copy.deepcopy(alone).to("sim"), process_group=dist.new_group(backend=backend), **options
    )
    ddp(batches[dist.get_rank()].to("sim")).backward()
    (sum(map(alone, batches)) / 2).backward()
    assert_close(*([parameter.grad for parameter in model.parameters()] for model in (ddp, alone)), check_device=False)
