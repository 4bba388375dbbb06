from trainers.spirals import Spirals

trainer_configs = {
    "seed": 0,
    "model": {"width": 64},
    "data": {
        "train": {"name": Spirals, "size": 1536, "noise": 0.04},
        "evaluate": {"val": {"name": Spirals, "size": 500, "noise": 0.04}},
    },
    "optim": {"name": "AdamW", "lr": 1e-2, "scheduler": {"name": "cosine"}},
    "train": {"batch_size": 64, "epochs": 20, "log_every": 100},
    "checkpoint": {"every": "5ep", "keep": 2},
    "eval": {"every": "5ep", "monitor": "val/accuracy"},
}
