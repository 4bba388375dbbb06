"""Kipf and Welling's GCN on the whole Cora graph. Needs --set data.root=FOLDER, with the ind.cora.* files in it."""

trainer_configs = {
    "seed": 0,
    "graph": {"source": "trainers.cora.cora"},
    "model": {
        "name": "trainers.graph_network.GraphNetwork",
        "features": 1433,
        "hidden": 16,
        "classes": 7,
        "dropout": 0.5,
    },
    "optim": {"name": "Adam", "lr": 0.01, "groups": [{"match": "first.weight", "weight_decay": 5e-4}]},
    "train": {"batch_size": 140, "epochs": 200},  # all the training nodes in every step
    "checkpoint": {"every": "50ep", "keep": 1},
    "eval": {"every": "1ep", "batch_size": 1000, "monitor": "val/accuracy"},
}
