"""A linear model of how diabetes progresses in a year, from ten measurements. Its data ships with this checkout."""

from pathlib import Path

measurements = ["age", "sex", "bmi", "bp", "s1", "s2", "s3", "s4", "s5", "s6"]
table = {"name": "table", "inputs": measurements, "targets": "progression"}

trainer_configs = {
    "seed": 0,
    "model": {"name": "Linear", "in_features": 10, "out_features": 1},
    "metrics": ["rmse", "mae", "r2", "pearson"],
    "data": {
        "root": Path(__file__).parents[4] / "trainers" / "data" / "diabetes",
        "train": table | {"path": "train.csv"},
        "evaluate": {"val": table | {"path": "val.csv"}},
    },
    "optim": {"name": "SGD", "lr": 0.02, "momentum": 0.9, "weight_decay": 0.0, "scheduler": {"name": "cosine"}},
    "train": {"batch_size": 114, "epochs": 100, "log_every": "10ep"},
    "checkpoint": {"every": None},
    "eval": {"every": None, "monitor": "val/r2"},
}
