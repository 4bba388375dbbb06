"""The device path. Each test runs on the simulated accelerator, and with `pytest -m gpu` on real GPUs."""

import os
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from framework import device as devices
from framework.distributed.group import join
from framework.errors import RunFailure
from framework.launching.project import load_project
from framework.launching.request import LaunchRequest
from framework.parallel.ddp import DDPReducer
from framework.parallel.lagged_all_reduce import LaggedAllReduce
from framework.parallel.used_parameters import UsedParameters
from framework.tasks.classification import ClassificationTrainer
from framework.tasks.segmentation import SegmentationTrainer
from tests.support import files, parts, staged, toy
from tests.support.callbacks import Annealed, Swapping
from tests.support.gpus import ON_GPUS, REAL, SIMULATED, Gpus
from tests.support.project import ROOT, TOY, have_ended, sets, wait_for
from tests.support.research import Research
from tests.support.scenarios import stop_often

ON_ONE_AND_TWO = pytest.mark.parametrize("processes", [pytest.param(1, marks=pytest.mark.slow), 2])
HALF_PRECISIONS = [pytest.param(name, marks=pytest.mark.slow) for name in ("bf16", "fp16")]


def device_module():
    assert devices.current().type != "cpu"
    return getattr(torch, devices.current().type)


def network():
    first = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1)]
    return nn.Sequential(*first, nn.Flatten(), nn.Linear(8 * 6 * 6, 4))


def images():
    return TensorDataset(torch.randn(256, 3, 8, 8), torch.randint(4, (256,)))


def config(out_dir, workers=0, **train):
    return {
        "model": network,
        "data": {"train": images, "num_workers": workers},
        "optim": {"clip_grad_norm": 1.0, "scheduler": {"name": "cosine"}},
        "train": {"batch_size": 32, "micro_batch_size": 8, "iters": 20, "channels_last": True, **train},
        "checkpoint": {"every": [1]},  # so that the later steps go into its journal
        "ema": {},
        "out_dir": out_dir,
    }


@ON_GPUS
@ON_ONE_AND_TWO
@pytest.mark.parametrize("precision", ["fp32", *HALF_PRECISIONS])
def test_resuming_is_exact(tmp_path, gpus, processes, precision):
    changes = {"train__deterministic": True, "train__precision": precision, "train__micro_batch_size": 6}
    gpus.call(processes, stop_often, tmp_path, trainer=Research, does=["grows", "thaws"], ema={}, **changes)
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    assert "as before the stop, bit for bit" in files.log(tmp_path / "broken")
    assert "x CPU" not in files.log(tmp_path / "broken")


@ON_GPUS
@pytest.mark.slow
def test_bitwise_is_the_same_on_one_and_two_gpus_from_the_command_line(project, gpus):
    gpus.need(2)
    for count in (1, 2):
        flags = sets(train__bitwise=True, train__micro_batch_size=4)
        project.run("--nproc", count, f"--out_dir={count}", *flags, env=gpus.env)
    files.assert_same_run(project.root / "2", project.root / "1")
    assert "x CPU" not in files.log(project.root / "2")


@ON_GPUS
@pytest.mark.slow
def test_a_run_is_killed_goes_on_and_is_evaluated_from_the_command_line(project, gpus):
    gpus.need(1)
    flags = ("--nproc=1", *sets(train__deterministic=True))
    project.run(*flags, "--out_dir=unbroken", env=gpus.env)
    job = project.start(*flags, *sets(events={10: "hang"}), env=gpus.env)
    project.wait_for_iteration(job, 7)
    wait_for(lambda: files.checkpoints(project.folder), "a checkpoint")
    family = job.descendants()
    job.end()  # with SIGKILL
    wait_for(lambda: have_ended(family), "the end of its processes")

    project.run(*flags, *sets(events={}), "--trainer_mode=train_resume", env=gpus.env)
    files.assert_same_run(project.folder, project.root / "unbroken")
    assert "Resuming from" in files.log(project.folder) and "x CPU" not in files.log(project.folder)
    project.run("--nproc=1", "--trainer_mode=eval", "--checkpoint=last", env=gpus.env)
    [row] = files.rows(project.folder, "eval.jsonl")
    assert row["val/loss"] == pytest.approx(files.curve(project.root / "unbroken", "val/loss")[12])


@ON_GPUS
@pytest.mark.slow
def test_callbacks_resume_exactly(tmp_path, gpus):
    unfreezing = {"name": "gradual_unfreezing", "stages": [{"match": "body", "at": 3}]}
    callbacks = [{"name": "swa", "start": 2, "every": 2, "batch_norm_steps": 2}, unfreezing, "gradient_norms"]
    gpus.call(2, stop_often, tmp_path, train__callbacks=[*callbacks, Annealed, Swapping], train__deterministic=True)
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


def stages_with_stops(folder, shard):
    stages = [staged.STAGES[0] | {"train.precision": "fp16"}, staged.STAGES[1] | {"train.precision": "fp32"}]
    same = {"stages": [*stages, staged.STAGES[2]], "train__deterministic": True, "distributed__shard": shard}
    staged.train(folder / "unbroken", **same)
    for pause_at in (5, 7, None):
        staged.resume(folder / "broken", pause_at=pause_at, **same)


@ON_GPUS
@pytest.mark.slow
@pytest.mark.parametrize("shard", [False, True])
def test_stages_resume_exactly(tmp_path, gpus, shard):
    gpus.call(2, stages_with_stops, tmp_path, shard)
    files.assert_same_state(tmp_path / "broken", tmp_path / "unbroken")


def crash_and_resume(folder, does):
    toy.train(folder, Research, does=does, events={7: "crash"}, eval=False)
    toy.resume(folder, Research, does=does, eval=False, accept_deviation=True)


@ON_GPUS
@pytest.mark.parametrize(("does", "deviations"), [([], []), (["forgets"], [(5, "loss")])])
def test_with_default_kernels_the_resume_check_allows_for_rounding(tmp_path, gpus, does, deviations):
    gpus.call(1, crash_and_resume, tmp_path, does)
    assert files.deviations(tmp_path) == deviations
    assert ("up to rounding (train.deterministic is not true)" in files.log(tmp_path)) == (not deviations)


class NeverWaiting(ClassificationTrainer):
    def after_step(self):
        device_module().set_sync_debug_mode("error" if 3 <= self.num_iterations < 15 else "default")


def steps_without_waiting(folder, workers=0, trainer=NeverWaiting, **train):
    (trainer := trainer(config(folder, workers, **train))).train()
    assert bool(trainer.optimizer.defaults["fused"]) != train.get("bitwise", False)


@ON_GPUS
@ON_ONE_AND_TWO
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"precision": "bf16"},
        {"precision": "fp16"},
        {"workers": 2},
        {"bitwise": True},
        {"callbacks": ["gradient_norms", Annealed]},
    ],
    ids=["fp32", "bf16", "fp16", "workers", "bitwise", "callbacks"],
)
@pytest.mark.slow
def test_an_ordinary_step_never_waits_for_the_gpu(tmp_path, gpus, processes, changes):
    gpus.call(processes, steps_without_waiting, tmp_path, **changes)


class CountingOnTheHost(NeverWaiting):
    def loss_count(self, batch):
        return len(batch[1]) if self.num_iterations % 2 else torch.tensor(len(batch[1]))


class Segmenting(SegmentationTrainer):
    after_step = NeverWaiting.after_step

    def __init__(self, configs):
        super().__init__(configs | {"segmentation": {"classes": ["a", "b"], "ignore_index": 2}})

    def build_model(self):
        return nn.Conv2d(3, 2, 1)

    def build_train_data(self):
        return TensorDataset(torch.randn(64, 3, 4, 4), torch.randint(self.configs["values"], (64, 4, 4)))


def segment(folder, values):
    Segmenting(config(folder) | {"values": values}).train()


@ON_GPUS
def test_nor_does_one_that_counts_its_items_on_the_host(tmp_path, gpus):
    gpus.call(1, steps_without_waiting, tmp_path, trainer=CountingOnTheHost)


@ON_GPUS
def test_nor_does_segmentation(tmp_path, gpus):
    gpus.call(1, segment, tmp_path, 3)


def test_segmentation_still_refuses_a_mask_on_the_device(tmp_path):
    with pytest.raises(AssertionError, match="has the value 3, which is no class"):
        SIMULATED.call(1, segment, tmp_path, 4)


class Branching(NeverWaiting):
    """One layer is never used, and one by the first micro-batch alone."""

    def build_model(self):
        model = super().build_model()
        model[2].never, model[2].rare = nn.Linear(2, 2), nn.Parameter(torch.ones(()))
        return model

    def compute_loss(self, batch):
        return super().compute_loss(batch) * (self.model[2].rare if self._run.state.current.batch.number == 0 else 1)

    def before_update(self):
        assert self.model[2].never.weight.grad is None and self.model[2].rare.grad is not None

    def after_step(self):
        """The ranks need three steps to agree that their hosts must ask each other."""
        device_module().set_sync_debug_mode("error" if 4 <= self.num_iterations < 15 else "default")


@ON_GPUS
@pytest.mark.parametrize("bitwise", [False, True])
@pytest.mark.parametrize(
    ("processes", "changes"),
    [(1, {"trainer": Branching}), (2, {"trainer": Branching}), (2, {"batch_size": 8})],
    ids=["unused", "unused on two", "idle rank"],
)
@pytest.mark.slow
def test_nor_does_one_with_unused_parameters_or_an_idle_rank(tmp_path, gpus, processes, changes, bitwise):
    gpus.call(processes, steps_without_waiting, tmp_path, bitwise=bitwise, **changes)


def ddp_alone():
    """One rank never uses DDP by itself, so this hands it the parts."""
    device = (context := join()).device
    assert torch.distributed.get_backend() == devices.backend(device) != "gloo"
    model, reports = nn.Linear(4, 2).to(device), LaggedAllReduce(context, 3)
    batches = torch.randn(2, 5, 4, device=device)
    expected = torch.autograd.grad(model(batches).square().sum(), list(model.parameters()))
    reports.submit("tag", [torch.ones((), device=device), 2.0, 3.0])
    reducer = DDPReducer(model, context, reports, UsedParameters(context), {})
    reducer.accumulate([lambda x=x: model(x).square().sum() for x in batches], None)
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], list(expected))
    assert list(reports.results(drain=True)) == [("tag", [1.0, 2.0, 3.0])]


@ON_GPUS
def test_ddp_in_a_group_of_one(gpus):
    gpus.call(1, ddp_alone)


def under_a_memory_limit(folder):
    """Half of the card, of which each sample takes a twentieth, and the trial's headroom a tenth."""
    context = join()
    half = devices.total_memory(devices.current()) // 2
    device_module().set_per_process_memory_fraction(0.5)

    class Hungry(ClassificationTrainer):
        def compute_loss(self, batch):
            torch.empty(len(batch[0]) * half // 20, dtype=torch.uint8, device=self.device)
            return super().compute_loss(batch)

    with pytest.raises(RunFailure, match=r"train\.micro_batch_size"):
        Hungry(config(folder / "whole", micro_batch_size=None, batch_size=32 * context.world_size)).train()
    Hungry(config(folder / "auto", micro_batch_size="auto", batch_size=32 * context.world_size)).train()


@ON_GPUS
@ON_ONE_AND_TWO
@pytest.mark.slow
def test_auto_finds_a_size_under_a_real_limit(tmp_path, gpus, processes):
    gpus.call(processes, under_a_memory_limit, tmp_path)
    assert files.load(tmp_path / "auto")["micro_batch_size"] == 16


@ON_GPUS
@pytest.mark.slow
def test_two_ranks_that_share_a_gpu_end_like_one(project, gpus):
    gpus.need(1)
    changes = sets(train__micro_batch_size=6, train__deterministic=True, train__tf32=False)
    project.run("--nproc=1", "--out_dir=one", *changes, env=gpus.env)
    [port] = parts.free_ports(1)
    group = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    flags = (*changes, *sets(distributed__backend="gloo"))
    for job in [project.start(*flags, env=gpus.env | group | {"RANK": rank}) for rank in "01"]:
        job.ends_with(0)
    two, one = files.load(project.folder)["model"], files.load(project.root / "one")["model"]
    torch.testing.assert_close(two, one, atol=1e-3, rtol=1e-3)


@ON_GPUS
def test_a_run_moves_between_the_cpu_and_a_gpu(tmp_path, gpus):
    toy.resume(tmp_path, events={3: "SIGTERM"})
    gpus.call(1, toy.resume, tmp_path, events={6: "SIGTERM"})
    assert toy.resume(tmp_path) == 0
    assert list(files.curve(tmp_path, "train/loss")) == list(range(1, 13))
    assert files.deviations(tmp_path) == []  # though the two draw other dropout masks


def compiled_and_eager(folder, choice):
    train = {"tf32": False, "log_every": 1, "micro_batch_size": None if choice == "reduce-overhead" else 8}
    for name, arguments in (("eager", False), ("compiled", choice)):
        ClassificationTrainer(config(folder / name, compile=arguments, **train)).train()


@pytest.mark.parametrize(
    ("gpus", "processes", "choice"),
    [
        pytest.param(SIMULATED, 2, {"backend": "aot_eager"}, marks=pytest.mark.slow),
        *(pytest.param(REAL, 1, mode, marks=pytest.mark.gpu) for mode in ("default", "reduce-overhead")),
    ],
)
def test_a_compiled_model_learns_what_an_eager_one_does(tmp_path, gpus, processes, choice):
    gpus.call(processes, compiled_and_eager, tmp_path, choice)
    compiled, eager = (files.curve(tmp_path / name, "train/loss") for name in ("compiled", "eager"))
    assert compiled == pytest.approx(eager, abs=0.02)


def pause_and_resume_shipped(folder, name, overrides):
    file = ROOT / "output" / name / f"{name.rpartition('/')[2]}.py"
    trainer, configs, _ = load_project(
        LaunchRequest(str(file), "train_resume", overrides=overrides, out_dir=str(folder))
    )
    for run, pause in (("unbroken", None), ("broken", 2), ("broken", None)):
        trainer(configs | {"out_dir": folder / run, "pause_at": pause}).train()


@ON_GPUS
@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize(
    ("name", "data", "changes"),
    [
        (
            "classification/digits/cnn",
            None,
            {
                "metrics": {
                    "auroc": {"name": "torchmetrics.AUROC", "task": "multiclass", "num_classes": 10},
                    "accuracy": "accuracy",
                }
            },
        ),
        ("gan/digits/dcgan", None, {}),
        ("segmentation/membrane/unet", "membrane", {"data__evaluate__val__start": 29, "train__batch_size": 2}),
        (
            "language_model/shakespeare/char",
            "shakespeare",
            {"data__evaluate__val__span": (0.999, 1), "train__batch_size": 4},
        ),
    ],
    ids=["classification", "gan", "segmentation", "language_model"],
)
def test_a_built_in_task_trains_evaluates_and_resumes(tmp_path, gpus, processes, name, data, changes):
    """Detection and node classification need their libraries' own kernels, which only a real GPU has."""
    changes = changes | ({"data__root": parts.data_set(data)} if data else {})
    few = {"train__iters": 4, "train__deterministic": True, "eval__every": None, "checkpoint__every": None}
    overrides = [flag.removeprefix("--set=") for flag in sets(**few, train__micro_batch_size=None, **changes)]
    gpus.call(processes, pause_and_resume_shipped, tmp_path, name, overrides)
    files.assert_same_state(tmp_path / "broken", tmp_path / "unbroken")
    assert files.summary(tmp_path / "broken") == files.summary(tmp_path / "unbroken")


class SometimesConstant(toy.Toy):
    def compute_loss(self, batch):
        return super().compute_loss(batch) | {"none": torch.tensor(0.5)} if batch["index"][0] % 2 else torch.tensor(0.0)


@ON_GPUS
@ON_ONE_AND_TWO
def test_a_loss_may_be_a_constant_on_the_cpu(tmp_path, gpus, processes):
    assert gpus.call(processes, toy.train, tmp_path, SometimesConstant, train__micro_batch_size=12) == [0] * processes
    assert set(files.curve(tmp_path, "train/none").values()) <= {0.25, 0.5} and files.curve(tmp_path, "train/none")


def describe_group(folder, **changes):
    toy.Toy(toy.config(folder, **changes))
    return torch.distributed.group.WORLD.bound_device_id == devices.current(), os.environ.get("NCCL_ALGO")


@ON_GPUS
@pytest.mark.parametrize(("changes", "algorithms"), [({}, None), ({"train__deterministic": True}, "^NVLS")])
def test_the_group_knows_its_device_and_does_without_nvls_when_it_must(tmp_path, gpus, changes, algorithms):
    assert gpus.call(2, describe_group, tmp_path, **changes) == [(True, algorithms)] * 2


# An operation for which torch has no repeatable kernel on any device, and noise that stands for its rounding.
UNREPEATABLE = """
import os, torch
loss = Toy.compute_loss
def compute_loss(self, batch):
    torch.zeros(2, device=self.device).put_(batch["y"][:1] * 0, torch.ones(1, device=self.device))
    return loss(self, batch)["fit"] + os.getpid() % 1000 / 1000
Toy.compute_loss = compute_loss
"""


@ON_GPUS
@pytest.mark.slow
def test_verify_names_an_operation_that_is_not_repeatable(project, gpus):
    gpus.need(1)
    project.write_config(TOY + UNREPEATABLE)
    options = {"before": [sys.executable, "-m", "samerun", "verify", "--steps=4", "--nproc=1"], "env": gpus.env}
    error = project.run(status=1, **options).err
    assert "put_ is not repeatable on this device" in error and "--set train.deterministic=warn" in error
    assert (
        "not repeatable on this device: put_." in project.run("--set=train.deterministic=warn", status=1, **options).out
    )


@ON_GPUS
@pytest.mark.slow
def test_the_doctor_proves_the_promise(project, gpus):
    gpus.need(1)
    job = project.spawn([sys.executable, "-m", "samerun", "doctor", "--promise"], env=gpus.env)
    job.process.wait(600)
    report = job.ends_with(0).out
    assert (report.count("the same bits"), report.count("all-reduce"), "GPU 0" in report) == (6, 2, True)


@pytest.mark.slow
def test_the_way_to_call_a_real_gpu_works():
    assert Gpus.call(SIMULATED, 2, describe_group, None) == [(True, None)] * 2


# The simulated accelerator catches the mistakes that only a GPU would otherwise show.


class WithCpuTensor(ClassificationTrainer):
    def compute_loss(self, batch):
        return super().compute_loss([batch[0] + torch.ones(8), batch[1]])


class WithItem(NeverWaiting):
    def compute_loss(self, batch):
        loss = super().compute_loss(batch)
        self.log("copy", loss.item())
        return loss


def with_no_wait_for_a_snapshot(folder):
    from framework.checkpoint import snapshot

    snapshot.synchronize = lambda device: None
    # With no later work, nothing else waits for the device before the thread looks at the copy.
    return snapshot.Snapshot().take({"weight": torch.ones(3, device=devices.current())})["weight"].tolist()


def with_no_wait_for_the_reports(folder):
    devices.HostCopy.read = lambda self: self._copy.tolist()
    steps_without_waiting(folder)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (steps_without_waiting, {"trainer": WithCpuTensor}, "on the same device"),
        (steps_without_waiting, {"trainer": WithItem}, "synchronizing"),
        (with_no_wait_for_the_reports, {}, "is not finite"),
    ],
    ids=["a CPU tensor", "an item()", "a dropped wait"],
)
def test_a_planted_mistake_is_caught(tmp_path, function, options, message):
    with pytest.raises(AssertionError, match=message):
        SIMULATED.call(1, function, tmp_path, **options)


def test_a_dropped_wait_in_a_save_is_caught(tmp_path):
    [copied] = SIMULATED.call(1, with_no_wait_for_a_snapshot, tmp_path)
    assert 1 not in copied
