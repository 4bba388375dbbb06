"""Fine-tunes the last two layers of DistilGPT2 on speeches. Needs --set data.root=FOLDER, with input.txt in it."""

MODEL = "distilbert/distilgpt2"
speeches = {"name": "trainers.shakespeare.speeches", "tokenizer": MODEL, "longest": 48}

trainer_configs = {
    "seed": 0,
    "model": {"name": "huggingface", "model": MODEL},
    "data": {"train": speeches | {"span": (0, 0.9)}, "evaluate": {"val": speeches | {"span": (0.99, 1)}}},
    "optim": {
        "name": "AdamW",
        "lr": 3e-4,
        "freeze": ["transformer.w?e", "transformer.h.[0-3]"],
        "groups": [{"match": ["*.bias", "LayerNorm.*"], "weight_decay": 0.0}],
        "warmup": 5,
        "scheduler": {"name": "cosine"},
        "clip_grad_norm": 1.0,
    },
    "train": {"batch_size": 4, "micro_batch_size": 2, "iters": 60, "log_every": 10},
    "checkpoint": {"every": 30, "keep": 1, "save_frozen": False},
    "eval": {"every": [1, 30], "batch_size": 4},
}
