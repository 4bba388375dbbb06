"""Teaches a small chat model, by rewards alone, to answer a sentence with its date. Needs transformers and peft."""

from difflib import SequenceMatcher
from pathlib import Path


def exact(completions: list[str], chosen: list[str]) -> list[bool]:
    """`chosen` is the file's column with the right date."""
    return [answer.strip() == date for answer, date in zip(completions, chosen, strict=True)]


def similar(completions: list[str], chosen: list[str]) -> list[float]:
    """At first hardly any answer is exact. This tells the wrong ones apart."""
    return [SequenceMatcher(None, answer, date).ratio() for answer, date in zip(completions, chosen, strict=True)]


trainer_configs = {
    "seed": 0,
    "model": {
        "name": "huggingface",
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "lora": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
    },
    "data": {
        "root": Path(__file__).parents[4] / "trainers/data/dates",
        "train": {"name": "prompts", "path": "pairs_train.jsonl"},
        "evaluate": {"val": {"name": "prompts", "path": "pairs_val.jsonl"}},
    },
    "grpo": {"rewards": [exact, similar], "generations": 8, "eval_generations": 1, "max_new_tokens": 14},
    "optim": {"name": "AdamW", "lr": 1e-3, "warmup": 3, "scheduler": {"name": "cosine"}, "clip_grad_norm": 1.0},
    "train": {"batch_size": 4, "micro_batch_size": 2, "iters": 30, "log_every": 5},
    "checkpoint": {"every": 10},
    "eval": {"every": 10, "batch_size": 25},
}
