"""Teaches a small chat model, through LoRA, to answer a sentence with its date. Needs transformers and peft."""

from pathlib import Path

trainer_configs = {
    "seed": 0,
    "model": {
        "name": "huggingface",
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "lora": {"r": 8, "lora_alpha": 16, "lora_dropout": 0.05, "target_modules": "all-linear"},
    },
    "data": {
        "root": Path(__file__).parents[4] / "trainers/data/dates",
        "train": {"name": "chat", "path": "train.jsonl"},
        "evaluate": {"val": {"name": "chat", "path": "val.jsonl"}},
    },
    "optim": {"name": "AdamW", "lr": 1e-3, "warmup": 3, "scheduler": {"name": "cosine"}, "clip_grad_norm": 1.0},
    "train": {"batch_size": 4, "micro_batch_size": 2, "iters": 40, "log_every": 5},
    "checkpoint": {"every": 20},
    "eval": {"every": 20, "batch_size": 8, "generate": {"max_new_tokens": 16}},
}
