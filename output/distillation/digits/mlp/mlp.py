"""One hidden layer of 32 units learns from the CNN of classification/digits/cnn. Train that first."""

from pathlib import Path

TEACHER = Path(__file__).parents[3] / "classification" / "digits" / "cnn"

trainer_configs = {
    "extends": "../../../classification/digits/cnn/cnn.py",
    "model": {"widths": [], "hidden": 32, "dropout": 0.0},
    "distillation": {"task": "classification", "temperature": 2.0, "hard_weight": 0.1},
    "classification": {"mixup": 1.0},
    "optim": {"lr": 1e-2},
    "train": {
        "epochs": 40,
        "auxiliary_models": {"teacher": {"name": "trainers.convnet.ConvNet", "size": 8, "pretrained": TEACHER}},
    },
    "checkpoint": {"every": None},
    "eval": {"every": None},
}
