"""GraphSAGE on Cora, with sampled neighbours. Needs --set data.root=FOLDER, with the ind.cora.* files in it."""

trainer_configs = {
    "extends": "../gcn/gcn.py",
    "graph": {"fanouts": [5, 5]},
    "model": {"layer": "sage", "hidden": 32},
    "optim": {"weight_decay": 5e-4, "groups": []},
    "train": {"batch_size": 64, "micro_batch_size": 32, "epochs": 60},
    "eval": {"every": "2ep"},
}
