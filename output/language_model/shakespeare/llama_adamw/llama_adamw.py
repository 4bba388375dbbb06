"""The small Llama with AdamW alone, on the same tokens."""

trainer_configs = {"extends": "../llama/llama.py", "optim.name": "AdamW", "optim.lr": 1e-3}
