"""A DCGAN on the handwritten digits. Each evaluation draws a grid of samples, under predictions/."""

from pathlib import Path


def digits(split: str) -> dict[str, object]:
    return {"name": "hdf5", "path": "digits.h5", "inputs": f"{split}/images", "targets": f"{split}/labels"}


trainer_configs = {
    "seed": 0,
    "model": {"name": "trainers.dcgan.DCGAN", "latent_size": 16},
    "gan": {"latent_size": 16},
    "data": {
        "root": Path(__file__).parents[4] / "trainers" / "data",
        "train": digits("train"),
        "evaluate": {"val": digits("val")},
    },
    "optim": {"name": "Adam", "lr": 1e-3, "betas": (0.5, 0.99), "parts": {"discriminator": {"lr": 2e-3}}},
    "ema": {"decay": 0.99},
    "train": {"batch_size": 64, "micro_batch_size": 32, "iters": 5000, "log_every": 250},
    "checkpoint": {"every": 1000, "keep": 1},
    "eval": {"every": 1000, "batch_size": 150},
}
