"""Teaches a sentence-transformers model to find a diary's entry by its date. Needs transformers and pyarrow."""

from pathlib import Path

trainer_configs = {
    "seed": 0,
    "model": {"name": "huggingface", "model": "sentence-transformers/all-MiniLM-L6-v2"},
    "data": {
        "root": Path(__file__).parents[4] / "trainers/data/diary",
        "train": {"name": "table", "path": "train.jsonl"},
        "evaluate": {"val": {"name": "table", "path": "val.jsonl"}, "test": {"name": "table", "path": "test.jsonl"}},
    },
    "optim": {"name": "AdamW", "lr": 1e-4, "warmup": 2, "scheduler": {"name": "cosine"}, "clip_grad_norm": 1.0},
    "train": {"batch_size": 128, "micro_batch_size": 32, "epochs": 3, "log_every": 3},
    "checkpoint": {"keep": 1},
    "eval": {"monitor": "val/ndcg@10"},
}
