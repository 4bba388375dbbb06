"""A generator against a discriminator."""

from framework.tasks.gan import GANTrainer

__all__ = ["GANTrainer"]
