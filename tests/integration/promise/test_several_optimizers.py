"""Two networks and two optimizers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import softplus

from framework import UsageError
from framework.tasks.gan import GANTrainer
from tests.support import files, toy
from tests.support.groups import in_group
from tests.support.scenarios import move_between, stop_often


class Pair(nn.Module):
    def __init__(self, norm=True):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8) if norm else nn.Tanh(), nn.Linear(8, 6))
        first = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 8)) if norm else nn.Linear(6, 8)
        self.discriminator = nn.Sequential(first, nn.Tanh(), nn.Linear(8, 1))


class Adversaries(GANTrainer):
    def real_samples(self, batch):
        return batch["x"]

    def after_step(self):
        toy.Toy.happen(self, self.num_iterations)

    def eval_step(self, batch):
        toy.Toy.happen(self, f"eval {self.num_iterations}")
        return super().eval_step(batch)


GAN = {"trainer": Adversaries, "model": {"name": Pair}, "gan": {"latent_size": 2}, "eval__monitor": None}


@pytest.mark.oldest
def test_accumulated_turns_equal_a_plain_gan_loop(tmp_path):
    turns = []

    class Recording(Adversaries):
        def generate(self, count):
            if self.phase:
                turns[-1][1].append(noise := torch.randn(count, 2))
                return self.generator(noise)
            return super().generate(count)

        def compute_loss(self, batch):
            if not turns or turns[-1][0] != (self.num_iterations, self.phase):
                turns.append(((self.num_iterations, self.phase), [], []))
            turns[-1][2].append(batch["x"])
            return super().compute_loss(batch)

    optim = {"name": "SGD", "lr": 0.1, "momentum": 0.5, "parts": {"generator": {"lr": 0.3, "warmup": 3}}}
    changes = {"model__norm": False, "optim": optim, "train__micro_batch_size": 7, "gan__discriminator_steps": 2}
    trainer = Recording(toy.config(tmp_path, **{key: GAN[key] for key in GAN if key != "trainer"}, **changes))
    model = copy.deepcopy(trainer.model)
    trainer.train()

    assert [phase for (_, phase), *_ in turns] == ["discriminator", "discriminator", "generator"] * 6
    optimizers = {name: torch.optim.SGD(part.parameters(), 0.1, 0.5) for name, part in model.named_children()}
    for (iteration, phase), noise, real in turns:
        optimizers["generator"].param_groups[0]["lr"] = 0.3 * min((iteration + 1) / 3, 1)
        fake = model.generator(torch.cat(noise))
        if phase == "generator":
            loss = softplus(-model.discriminator(fake)).mean()
        else:
            loss = (
                softplus(model.discriminator(fake.detach())) + softplus(-model.discriminator(torch.cat(real)))
            ).mean()
        model.zero_grad()
        loss.backward()
        optimizers[phase].step()
        assert files.curve(tmp_path, f"train/{phase}")[iteration + 1] == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())


@pytest.mark.oldest
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.slow
def test_resuming_is_exact_with_accumulation_and_mixed_precision(tmp_path, precision):
    in_group(3, stop_often, tmp_path, **GAN, train__micro_batch_size=4, train__precision=precision, ema={"decay": 0.8})
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.parametrize("bitwise", [False, True])
def test_the_process_count_does_not_matter(tmp_path, bitwise):
    changes = GAN | {"train__micro_batch_size": 4, "train__bitwise": bitwise, "optim": {"name": "SGD", "lr": 0.1}}
    toy.train(tmp_path / "one", **changes)
    move_between([2, 3], tmp_path / "moved", **changes)
    tolerance = {"rtol": 0, "atol": 0} if bitwise else {}
    torch.testing.assert_close(
        files.load(tmp_path / "moved")["model"], files.load(tmp_path / "one")["model"], **tolerance
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optim__parts": {"generater": {}}}, "no 'generater'. Did you mean 'generator'"),
        ({"optim__parts": {"generator.0": {}}}, "parameters that another has too"),
        ({"gan": {"latent": 2}}, "Unknown config key gan.latent. Did you mean 'latent_size'"),
    ],
)
def test_mistakes(tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        toy.train(tmp_path, **GAN | changes)
