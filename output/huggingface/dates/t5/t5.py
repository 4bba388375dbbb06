"""Teaches T5 to write a sentence's date, and scores the text that it generates. Needs transformers and datasets."""

from pathlib import Path

trainer_configs = {
    "seed": 0,
    "model": {"name": "huggingface", "model": "google/flan-t5-small"},
    "huggingface": {
        "inputs": "prompt",
        "targets": "completion",
        "prefix": "Date: ",
        "metrics": ["exact_match", "chrf"],
    },
    "data": {
        "root": Path(__file__).parents[4] / "trainers/data/dates",
        "train": {"name": "table", "path": "train.jsonl"},
        "evaluate": {"val": {"name": "table", "path": "val.jsonl"}},
    },
    "optim": {"name": "AdamW", "lr": 1e-3, "warmup": 5, "scheduler": {"name": "cosine"}, "clip_grad_norm": 1.0},
    "train": {"batch_size": 8, "micro_batch_size": 4, "iters": 100, "log_every": 10},
    "checkpoint": {"every": 50, "keep": 1},
    "eval": {"every": 50, "batch_size": 16, "monitor": "val/exact_match", "mode": "max"},
}
