"""Teaches a small chat model, through LoRA, to prefer the right date to a mistaken one. Needs transformers and peft."""

from pathlib import Path

trainer_configs = {
    "seed": 0,
    "model": {
        "name": "huggingface",
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "lora": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
    },
    "data": {
        "root": Path(__file__).parents[4] / "trainers/data/dates",
        "train": {"name": "preferences", "path": "pairs_train.jsonl"},
        "evaluate": {"val": {"name": "preferences", "path": "pairs_val.jsonl"}},
    },
    "dpo": {"beta": 0.1},
    "optim": {"name": "AdamW", "lr": 3e-4, "warmup": 3, "scheduler": {"name": "cosine"}, "clip_grad_norm": 1.0},
    "train": {"batch_size": 8, "micro_batch_size": 4, "iters": 40, "log_every": 5},
    "checkpoint": {"every": 20},
    "eval": {"every": 20, "batch_size": 10, "generate": {"max_new_tokens": 16}},
}
