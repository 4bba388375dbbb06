"""One hidden layer learns from 100 digits, and from the CNN of classification/digits/cnn. Train that first."""

from pathlib import Path

TEACHER = Path(__file__).parents[3] / "classification" / "digits" / "cnn"


def digits(split: str) -> dict[str, object]:
    return {"name": "hdf5", "path": "digits.h5", "inputs": f"{split}/images", "targets": f"{split}/labels"}


noisy = digits("train") | {"transform": {"name": "trainers.augmentation.add_noise", "std": 0.3}}

trainer_configs = {
    "seed": 0,
    "model": {"name": "trainers.convnet.ConvNet", "size": 8, "widths": [], "hidden": 64, "dropout": 0.0},
    "distillation": {"task": "classification", "temperature": 2.0, "hard_weight": 0.1},
    "data": {
        "root": Path(__file__).parents[4] / "trainers" / "data",
        "train": {"name": "subset", "dataset": noisy, "stop": 100},
        "evaluate": {"val": digits("val"), "test": digits("test")},
    },
    "optim": {"name": "AdamW", "lr": 1e-2, "scheduler": {"name": "cosine"}},
    "train": {
        "batch_size": 50,
        "iters": 1000,
        "log_every": 100,
        "auxiliary_models": {"teacher": {"name": "trainers.convnet.ConvNet", "size": 8, "pretrained": TEACHER}},
    },
    "checkpoint": {"every": None},
    "eval": {"every": None, "monitor": "val/accuracy"},
}
