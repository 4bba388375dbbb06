"""detectron2's RetinaNet on blood cells, shrunk to train from scratch on a CPU. Needs --set data.root=BCCD."""


def bccd(split: str) -> dict[str, object]:
    return {"name": "voc", "split": split, "classes": ["RBC", "WBC", "Platelets"]}


trainer_configs = {
    "seed": 0,
    "model": {
        "config_file": "COCO-Detection/retinanet_R_50_FPN_1x.yaml",
        "MODEL": {
            "WEIGHTS": "",
            "PIXEL_MEAN": [170.0, 165.0, 190.0],
            "PIXEL_STD": [25.0, 25.0, 25.0],
            "BACKBONE": {"FREEZE_AT": 0},
            "RESNETS": {"DEPTH": 18, "RES2_OUT_CHANNELS": 64, "NORM": "BN"},
            "FPN": {"OUT_CHANNELS": 64},
            "ANCHOR_GENERATOR": {"SIZES": [[14, 22, 34, 46], [56, 72, 88, 110]], "ASPECT_RATIOS": [[1.0]]},
            "RETINANET": {"IN_FEATURES": ["p3", "p4"], "NUM_CONVS": 2, "TOPK_CANDIDATES_TEST": 300},
        },
        "INPUT": {"MIN_SIZE_TRAIN": (192,), "MIN_SIZE_TEST": 192},
    },
    "data": {"train": bccd("train"), "evaluate": {"val": bccd("val"), "test": bccd("test")}},
    "optim": {"name": "AdamW", "lr": 1e-3, "weight_decay": 0.05, "warmup": 50, "scheduler": {"name": "cosine"}},
    "train": {"batch_size": 4, "micro_batch_size": 2, "epochs": 12},
    "checkpoint": {"every": "4ep", "keep": 1},
    "eval": {"every": "4ep", "monitor": "val/bbox/AP50"},
}
