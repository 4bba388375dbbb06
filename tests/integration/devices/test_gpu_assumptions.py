"""What Samerun does about CUDA, NCCL, ROCm and gloo, as far as it shows with no GPU."""

import os
import sys

import pytest
import torch
from torch import nn

from framework import Trainer
from framework.config.validation import parse_settings
from framework.distributed import failures
from framework.distributed.context import ProcessContext
from framework.distributed.group import join
from framework.distributed.launchers import Placement, Srun
from framework.errors import RunFailure
from framework.launching.devices import plan_processes
from framework.parallel.compiling import cuda_graphs_asked_by
from framework.parallel.numerics import Numerics, set_tf32
from tests.support import files, toy
from tests.support.groups import in_group
from tests.support.parts import two_hosts
from tests.support.project import MAIN, TORCHRUN, TOY


def train_settings(**train):
    return parse_settings({"train": {"batch_size": 8, "iters": 1, **train}}).train


def flash_attention_switches():
    found = []
    for train in ({}, {"deterministic": True}, {}):
        toy.Toy(toy.config(train={"batch_size": 8, "iters": 1, **train}))
        found.append(os.environ.get("FLASH_ATTENTION_DETERMINISTIC"))
    return found


def test_flash_attention_is_asked_to_be_repeatable_while_a_trainer_wants_that():
    assert in_group(1, flash_attention_switches) == [[None, "1", None]]


@pytest.mark.parametrize("where", ["environment", "config"])
def test_the_users_allocator_settings_win(project, where):
    theirs = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    source = f"import os\nos.environ.update({theirs if where == 'config' else {}})\n"
    project.write_config(
        TOY + source + "Toy.after_training = lambda self: print('PYTORCH_CUDA_ALLOC_CONF' in os.environ)"
    )
    status, output, _ = project.call(env=theirs if where == "environment" else {})
    assert (status, output.splitlines()[-1]) == (0, "False")


def tf32_after(statement, trainers):
    exec(statement)
    for train in trainers:
        settings = parse_settings({"train": {"batch_size": 8, "iters": 1, **train}})
        Numerics(settings, ProcessContext(torch.device("cpu")), None).apply()
        set_tf32(settings.train)
    if not hasattr(torch.backends, "fp32_precision"):
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    return torch.get_float32_matmul_precision(), torch.backends.cudnn.conv.fp32_precision == "tf32"


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("statement", "trainers", "expected"),
    [
        ("", [{}], ("highest", True)),
        ("", [{"precision": "bf16"}], ("highest", True)),
        ("", [{"tf32": True}], ("high", True)),
        ("", [{"tf32": True}, {}], ("highest", True)),
        ("", [{"tf32": False}], ("highest", False)),
        ("", [{"tf32": False}, {}], ("highest", True)),
        ("torch.set_float32_matmul_precision('medium')", [{}], ("medium", True)),
        ("torch.set_float32_matmul_precision('medium')", [{"tf32": True}], ("medium", True)),
        ("torch.set_float32_matmul_precision('medium')", [{"tf32": False}], ("highest", False)),
    ],
)
def test_tf32_follows_the_config_and_then_the_user(statement, trainers, expected):
    assert in_group(1, tf32_after, statement, trainers) == [expected]


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has only the old way to say it")
def test_the_users_fp32_precision_stands():
    assert in_group(1, tf32_after, "torch.backends.fp32_precision = 'ieee'", [{}]) == [("highest", False)]


@pytest.mark.parametrize(
    ("arguments", "uses_them"),
    [
        (True, False),
        ("max-autotune-no-cudagraphs", False),
        ("reduce-overhead", True),
        ({"backend": "cudagraphs"}, True),
        ({"backend": "eager"}, False),
        ({"options": {"triton.cudagraphs": True}}, True),
        ({"options": {"triton.cudagraphs": False}}, False),
    ],
)
def test_cuda_graphs_are_recognised_however_they_are_asked_for(arguments, uses_them):
    assert bool(cuda_graphs_asked_by(train_settings(compile=arguments))) == uses_them


class Wide(Trainer):
    def build_model(self):
        return nn.Sequential(*(nn.Linear(600, 600) for _ in range(3)))

    def build_train_data(self):
        return list(torch.randn(8, 600))

    def compute_loss(self, batch):
        return self.model(batch).mean()


def compiled_graphs(folder):
    graphs = []
    train = {"batch_size": 8, "iters": 1, "compile": {"backend": lambda graph, _: graphs.append(graph) or graph}}
    Wide({"train": train, "out_dir": folder, "distributed": {"ddp": {"bucket_cap_mb": 1}}}).train()
    return len(graphs)


def test_ddp_does_not_cut_a_compiled_graph(tmp_path):
    assert in_group(2, compiled_graphs, tmp_path) == [1, 1]


def test_cudnns_words_for_no_memory_are_understood(tmp_path):
    class Convolving(toy.Toy):
        def compute_loss(self, batch):
            if len(batch["x"]) > 8:
                raise RuntimeError(
                    "FIND was unable to find an engine to execute this computation after trying 4 plans."
                )
            return super().compute_loss(batch)

    toy.train(tmp_path, Convolving, train__micro_batch_size="auto")
    assert files.load(tmp_path)["micro_batch_size"] == 8
    with pytest.raises(RunFailure, match=r"(?s)micro_batch_size lower.*cuDNN does not support.*find an engine"):
        toy.train(tmp_path, Convolving)


@pytest.mark.oldest
def test_bitwise_gives_each_gradient_its_weights_strides(tmp_path):
    class Pointwise(Trainer):
        def build_train_data(self):
            return list(torch.randn(8, 4, 3, 3))

        def compute_loss(self, batch):
            return self.model(batch).mean()

    train = {"batch_size": 8, "micro_batch_size": 4, "iters": 1, "bitwise": True, "channels_last": True}
    (trainer := Pointwise({"model": nn.Conv2d(4, 2, 1), "train": train, "out_dir": tmp_path})).train()
    assert trainer.model.weight.grad.stride() == trainer.model.weight.stride() == (4, 1, 4, 4)


def test_a_rocm_build_of_torch_is_asked_for_its_gpus(project, monkeypatch):
    """With a stand-in for that build, which has only what the launcher looks at."""
    project.write("rocm/torch/version.py", "cuda: Optional[str] = None\nhip: Optional[str] = '6.4.43482'\n")
    project.write("rocm/torch/__init__.py", "class cuda:\n    device_count = lambda: 4\n")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("PATH", "")
    assert plan_processes(None, None) == (1, None) or torch.version.hip
    monkeypatch.delitem(sys.modules, "torch")
    monkeypatch.syspath_prepend(project.root / "rocm")
    monkeypatch.setenv("PYTHONPATH", str(project.root / "rocm"), prepend=os.pathsep)
    assert plan_processes(None, None) == (4, "cuda")


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        (
            "NCCL error in: NCCLUtils.cpp, unhandled cuda error\nCuda failure 101 'invalid device ordinal'",
            "--gpu-bind=none",
        ),
        (
            "NCCL error in: NCCLUtils.cpp, invalid usage\nLast error:\nDuplicate GPU detected : rank 0 and rank 1",
            "a GPU for each",
        ),
    ],
)
def test_nccls_failures_come_with_their_fix(monkeypatch, message, advice):
    monkeypatch.setattr(failures, "current_launcher", lambda: Srun(Placement(0, 2)))
    assert advice in failures.describe(RuntimeError(message)).splitlines()[-1]


def on_two_hosts(project, hosts, *command, env=None):
    flags = ("--nnodes=2", f"--master-addr={hosts[0][1]}", "--master-port=29400")
    return [
        project.spawn([*enter, *TORCHRUN, *flags, f"--node-rank={number}", *command], env=env)
        for number, (enter, _) in enumerate(hosts)
    ]


@pytest.mark.slow
def test_hosts_whose_names_resolve_to_loopback_are_told_the_fix(project):
    with two_hosts() as hosts:
        jobs = on_two_hosts(project, hosts, MAIN[1], "--config_file", project.config)  # where no name resolves
        assert "".join(job.ends_with(1).err for job in jobs).count("Set GLOO_SOCKET_IFNAME to") >= 1


@pytest.mark.slow
def test_the_doctor_uses_every_rank_of_every_host(project):
    with two_hosts() as hosts:
        env = {"GLOO_SOCKET_IFNAME": "wire"}
        first, second = on_two_hosts(
            project, hosts, "--nproc-per-node=2", "-m", "samerun", "doctor", "--promise", env=env
        )
        first.process.wait(600)
        report = first.ends_with(0).out
    assert second.ends_with(0).out == "" and not list(project.root.glob(".samerun*"))
    assert "works on 4 processes, at " in report and report.count("hold between all ranks") == 2
    assert report.count("the same bits, stopped on 4 processes and resumed on 1") == 3


def examine_with_flaws(folder):
    from framework.doctor import group, promise

    loss = promise._Small.compute_loss
    promise._Small.compute_loss = lambda self, batch: loss(self, batch) * (1 + self.rank)
    promise._PRECISIONS = ("fp32",)
    # As on a file system whose locks hold within one host only.
    group._LOCKS = {"Locks": (lambda file, how: None, "")}
    context = join()
    return [*group.try_folder(context, folder)[1], *promise.try_promise(context, folder)]


@pytest.mark.slow
def test_the_doctor_finds_locks_that_do_not_hold_and_bits_that_differ(tmp_path):
    locks, same_count, other_count = in_group(2, examine_with_flaws, tmp_path / "scratch")[0]
    assert (locks.works, same_count.works, other_count.works) == (False, True, False)
    assert "rank 1 got one that rank 0 held" in locks.text and "other bits in 0.weight" in other_count.text
