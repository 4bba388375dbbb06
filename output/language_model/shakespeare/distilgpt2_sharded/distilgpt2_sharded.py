"""Fine-tunes all of DistilGPT2, sharded. Needs --nproc 2 or more, and --set data.root=FOLDER with input.txt in it."""

trainer_configs = {
    "extends": "../distilgpt2/distilgpt2.py",
    "optim": {"lr": 5e-5, "freeze": []},
    "train": {"activation_checkpointing": True},
    "checkpoint": {"save_frozen": True},
    "distributed": {"shard": True},
}
