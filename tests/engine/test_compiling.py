"""`train.compile` for a trainer that calls parts of its model."""

import copy

import pytest
import torch
from torch import nn

from framework import UsageError
from framework.tasks.gan import GANTrainer
from tests.support import files

graphs = []


def counting(graph, inputs):
    graphs.append(graph)
    return graph


def pair():
    parts = {"generator": (2, 3), "discriminator": (3, 1)}
    return nn.ModuleDict({name: nn.Sequential(nn.Linear(*sizes), nn.Tanh()) for name, sizes in parts.items()})


def gan(folder, compile, **more):
    torch._dynamo.reset(), graphs.clear()
    train = {"batch_size": 4, "iters": 4, "log_every": 1, "compile": compile}
    configs = {"model": pair, "data": {"train": lambda: list(torch.randn(16, 3))}, "gan": {"latent_size": 2}}
    return GANTrainer(configs | {"train": train, "out_dir": folder, "trainer_mode": "train_resume"} | more)


@pytest.mark.slow
def test_named_modules_are_compiled_and_the_run_resumes_exactly(tmp_path):
    named = {"backend": counting, "modules": ["generator", "discriminator"]}
    gan(tmp_path / "straight", named).train()
    assert 2 <= len(graphs) <= 6 and "no effect" not in files.log(tmp_path / "straight")
    gan(tmp_path / "stopped", named, pause_at=2).train()
    gan(tmp_path / "stopped", named).train()
    files.assert_same_run(tmp_path / "stopped", tmp_path / "straight")


def test_compiling_that_has_no_effect_is_said_with_the_fix(tmp_path):
    gan(tmp_path, {"backend": counting}).train()
    assert not graphs and """train.compile={"modules": ["generator", "discriminator"]}""" in files.log(tmp_path)
    with pytest.raises(UsageError, match="Did you mean 'generator'"):
        gan(tmp_path, {"modules": "generater"})


def test_a_copy_of_a_compiled_module_uses_its_own_weights(tmp_path):
    model = gan(tmp_path, {"backend": counting, "modules": "generator"}).model
    (twin := copy.deepcopy(model)).generator(torch.ones(2)).sum().backward()
    assert model.generator[0].bias.grad is None and twin.generator[0].bias.grad is not None
