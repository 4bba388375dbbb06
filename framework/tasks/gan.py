"""Generative adversarial networks."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import softplus

from framework.config.settings import Count, Section
from framework.config.validation import parse_section
from framework.errors import UsageError
from framework.tracking.pictures import as_picture, save_grid
from framework.trainer import Trainer

_PARTS = ("discriminator", "generator")


class GANSettings(Section):
    latent_size: Count
    """The length of the noise vector."""
    discriminator_steps: Count = 1
    """The generator is updated once in this many iterations."""
    value_range: Annotated[tuple[float, float], Field(strict=False)] = (0.0, 1.0)
    """The values that are drawn as black and as white."""


class GANTrainer(Trainer):
    """The model has a `generator` of samples from noise, and a `discriminator` that gives a logit for each sample.

    Each has its own optimizer. A step first updates the discriminator and then, against the updated one, the generator.
    """

    def __init__(self, configs: Mapping[str, Any]) -> None:
        self.options = parse_section(GANSettings, configs, "gan")
        optim = configs.get("optim", {})
        if isinstance(optim, Mapping) and isinstance(parts := optim.get("parts", {}), Mapping):
            configs = {**configs, "optim": {**optim, "parts": {**{part: {} for part in _PARTS}, **parts}}}
        super().__init__(configs)
        self.discriminator, self.generator = map(self.model.get_submodule, _PARTS)

    def phases(self) -> list[str]:
        return list(_PARTS if (self.num_iterations + 1) % self.options.discriminator_steps == 0 else _PARTS[:1])

    def compute_loss(self, batch: Any) -> Tensor:
        """The non-saturating loss. Whichever network is not in turn is frozen, so nothing needs detaching."""
        real = self.real_samples(batch)
        fake_scores = self.discriminator(self.generate(len(real)))
        if self.phase == "generator":
            return softplus(-fake_scores).mean()
        return softplus(fake_scores).mean() + softplus(-self.discriminator(real)).mean()

    def eval_step(self, batch: Any) -> dict[str, Tensor]:
        """Evaluation draws the same noise every time, so the pictures show the same samples as they improve."""
        real = self.real_samples(batch)
        if real.ndim == 4 and 0 in (self.batch_indices or ()):
            low, high = self.options.value_range
            save_grid((self.generate(64) - low) / (high - low), 8, self.eval_dir / "samples.png")
        samples = {"real_score": real, "fake_score": self.generate(len(real))}
        return {name: self.discriminator(values).sigmoid().flatten() for name, values in samples.items()}

    def predict_step(self, batch: Any) -> dict[str, Any]:
        """For each real sample, the discriminator's belief in it, and one new sample with the same."""
        real, (low, high) = self.real_samples(batch), self.options.value_range
        fake = self.generate(len(real))
        values = {"real_score": self._belief(real), "fake_score": self._belief(fake)}
        is_picture = fake.ndim == 4 and fake.shape[1] in (1, 3)
        return values | {"sample": list(map(as_picture, (fake - low) / (high - low))) if is_picture else fake}

    def _belief(self, samples: Tensor) -> Tensor:
        return self.discriminator(samples).sigmoid().reshape(len(samples), -1).mean(1)  # type: ignore[no-any-return]

    def real_samples(self, batch: Any) -> Tensor:
        real = batch[0] if isinstance(batch, list | tuple) else batch
        if not isinstance(real, Tensor):
            raise UsageError("For a GAN, each sample of a dataset should be a tensor, or a tuple that starts with one.")
        return real

    def generate(self, count: int) -> Tensor:
        return self.generator(torch.randn(count, self.options.latent_size, device=self.device))  # type: ignore[no-any-return]
