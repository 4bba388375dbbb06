"""Pre-trains a small Llama on raw text, byte by byte. Needs --set data.root=FOLDER, with input.txt in it."""

speeches = {"name": "documents", "path": "input.txt", "separator": "\n\n", "length": 128, "held_out": 0.03}
COMEDIES_BEGIN = 5302  # the row in which The Winter's Tale begins, after the tragedies and histories

trainer_configs = {
    "seed": 0,
    "model": {
        "name": "huggingface",
        "architecture": "llama",
        "hidden_size": 128,
        "intermediate_size": 384,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "max_position_embeddings": 128,
        "tokenizer": "bytes",
    },
    "data": {
        "train": {
            "name": "concat",
            "names": ["tragedies", "comedies"],
            "datasets": [
                {"name": "subset", "dataset": speeches, "stop": COMEDIES_BEGIN},
                {"name": "subset", "dataset": speeches, "start": COMEDIES_BEGIN},
            ],
            "weights": [0.7, 0.3],
        },
        "evaluate": {"val": speeches},
    },
    "optim": {
        "name": "Muon",
        "lr": 3e-3,
        "weight_decay": 0.1,
        "betas": (0.9, 0.95),
        "warmup": "50ktok",
        "clip_grad_norm": 1.0,
    },
    "train": {
        "batch_size": 24,
        "micro_batch_size": 8,
        "bitwise": True,
        "log_every": 20,
        "stages": [
            {"tokens": 800_000},
            {
                "tokens": 200_000,
                "optim": {"warmup": 0, "scheduler": "linear"},
                "data": {"train": {"weights": [0.4, 0.6]}},
            },
        ],
    },
    "checkpoint": {"every": "250ktok", "keep": 1},
    "eval": {"every": "250ktok", "batch_size": 32},
}
