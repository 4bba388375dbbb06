"""One hidden layer on Fashion-MNIST, with plain SGD and no schedule: something for pbt.yaml and random.yaml to tune."""

trainer_configs = {
    "extends": "../cnn/cnn.py",
    "model": {"widths": [], "dropout": 0.2},
    "optim": {"name": "SGD", "lr": 0.05, "momentum": 0.9, "weight_decay": 1e-4},
    "train": {"epochs": 10, "micro_batch_size": None, "channels_last": False, "log_every": "1ep"},
    "eval": {"batch_size": 1000},
}
