"""From digits to clothes in two stages: a new head on a frozen body and small pictures, then all of it at full size.

The body is that of ../../digits/cnn/cnn.py, so train that config first.
"""

from pathlib import Path


def pictures(size: int) -> dict[str, object]:
    resize = {"name": "trainers.transfer.resize", "size": size}
    training_images = {"name": "trainers.fashion_mnist.fashion_mnist", "part": "train", "transform": resize}
    return {
        "train": {"name": "subset", "dataset": training_images, "stop": 55_000},
        "evaluate": {
            "val": {"name": "subset", "dataset": training_images, "start": 55_000},
            "test": training_images | {"part": "t10k"},
        },
    }


trainer_configs = {
    "seed": 0,
    "model": {"name": "trainers.transfer.TransferNet"},
    "pretrained": {"path": Path(__file__).parents[2] / "digits" / "cnn", "into": "body", "strict": False},
    "data": pictures(14),
    "optim": {"name": "AdamW", "lr": 1e-2, "scheduler": "linear", "freeze": ["body"]},
    "train": {
        "batch_size": 128,
        "micro_batch_size": 64,
        "log_every": 100,
        "channels_last": True,
        "stages": [
            {"epochs": 1},
            {"epochs": 1, "data": pictures(28), "optim": {"lr": 5e-3, "warmup": "0.1ep", "freeze": []}},
        ],
    },
    "checkpoint": {"keep": 2},
    "eval": {"every": "0.5ep", "batch_size": 250, "monitor": "val/accuracy"},
}
