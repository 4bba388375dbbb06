"""A small CNN on 1,797 handwritten digits of 8 by 8 pixels, which ship with this checkout."""

from pathlib import Path


def digits(split: str) -> dict[str, object]:
    return {"name": "hdf5", "path": "digits.h5", "inputs": f"{split}/images", "targets": f"{split}/labels"}


trainer_configs = {
    "seed": 0,
    "model": {"name": "trainers.convnet.ConvNet", "size": 8},
    "criterion": {"name": "CrossEntropyLoss", "label_smoothing": 0.1},
    "metrics": {"accuracy": "accuracy", "top3": {"name": "accuracy", "k": 3}},
    "data": {
        "root": Path(__file__).parents[4] / "trainers" / "data",
        "train": digits("train") | {"transform": {"name": "trainers.augmentation.add_noise", "std": 0.1}},
        "evaluate": {"val": digits("val"), "test": digits("test")},
    },
    "optim": {"name": "AdamW", "lr": 3e-3, "warmup": "1ep", "scheduler": {"name": "cosine"}},
    "train": {"batch_size": 64, "micro_batch_size": 32, "epochs": 20},
    "checkpoint": {"every": "5ep", "keep": 3},
    "eval": {"every": "2ep", "batch_size": 150, "monitor": "val/accuracy"},
}
