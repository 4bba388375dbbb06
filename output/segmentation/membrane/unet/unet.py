"""A small U-Net on the ISBI 2012 membranes. Needs --set data.root=FOLDER, with image/ and label/ in it."""

# The labels are black on the membranes and white elsewhere.
slices = {"name": "mask_folder", "images": "image", "masks": "label", "channels": 1, "values": {255: 0, 0: 1}}
augmented = slices | {"transform": [{"name": "random_crop", "size": 128}, "random_flip", "random_rotate90"]}

trainer_configs = {
    "seed": 0,
    "model": {"name": "trainers.unet.UNet", "channels": 1, "classes": 2},
    "segmentation": {"classes": ["cell", "membrane"], "losses": {"cross_entropy": 1.0, "dice_loss": 0.5}},
    "data": {
        "train": {"name": "subset", "dataset": augmented, "stop": 24},
        "evaluate": {"val": {"name": "subset", "dataset": slices, "start": 24}},
    },
    "optim": {"name": "AdamW", "lr": 5e-3, "warmup": 20, "scheduler": {"name": "cosine"}},
    "train": {"batch_size": 8, "micro_batch_size": 4, "iters": 400},
    "checkpoint": {"every": 100, "keep": 2},
    "eval": {"every": 100, "batch_size": 1, "monitor": "val/dice"},
}
