"""The character-level transformer at a constant rate, and then a decay. sweep.yaml tries eight decays off one trunk."""

trainer_configs = {
    "extends": "../char/char.py",
    "optim": {"scheduler": None},
    "train": {"stages": [{"iters": 1800}, {"iters": 200, "optim": {"warmup": 0, "scheduler": {"name": "linear"}}}]},
}
