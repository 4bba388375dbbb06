"""A small CNN on Fashion-MNIST. The last 5,000 training images are held out, and choose the best checkpoint."""

training_images = {"name": "trainers.fashion_mnist.fashion_mnist", "part": "train"}

trainer_configs = {
    "seed": 0,
    "model": {"name": "trainers.convnet.ConvNet", "size": 28, "hidden": 256, "dropout": 0.3},
    "criterion": {"name": "CrossEntropyLoss", "label_smoothing": 0.05},
    "data": {
        "train": {"name": "subset", "dataset": training_images, "stop": 55_000},
        "evaluate": {
            "val": {"name": "subset", "dataset": training_images, "start": 55_000},
            "test": training_images | {"part": "t10k"},
        },
    },
    "optim": {"name": "AdamW", "lr": 2e-3, "weight_decay": 0.05, "warmup": "0.5ep", "scheduler": {"name": "cosine"}},
    "train": {"batch_size": 128, "micro_batch_size": 64, "epochs": 8, "log_every": 100, "channels_last": True},
    "checkpoint": {"every": "1ep", "keep": 2},
    "eval": {"every": "1ep", "batch_size": 250, "monitor": "val/accuracy"},
}
