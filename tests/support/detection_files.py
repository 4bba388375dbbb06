"""Checks of detection datasets, for the environment that has detectron2: `python -m THIS_MODULE FOLDER`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.data import MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.structures import Boxes, Instances
from PIL import Image, ImageFile

from framework import UsageError
from framework.tasks.detection import DetectionTrainer

COCO = {"name": "coco", "annotations": "coco.json"}


class WithoutDetector(DetectionTrainer):
    def build_model(self):
        return torch.nn.Linear(1, 1)


def trainer(root, train, val, **configs):
    common = {
        "out_dir": root / "run",
        "model": {"config_file": "COCO-Detection/retinanet_R_50_FPN_1x.yaml", "INPUT": {"MIN_SIZE_TEST": 0}},
        "data": {"root": root, "train": train, "evaluate": {"val": val}},
        "optim": {"name": "SGD", "lr": 0.0},
        "train": {"batch_size": 1, "iters": 1},
    }
    return WithoutDetector(common | configs)


def write(root):
    pixels = np.random.default_rng(0).integers(0, 256, (96, 128, 3), dtype=np.uint8)
    for number in range(3):
        Image.fromarray(pixels).save(root / f"{number}.jpg")
    box = {"category_id": 1, "bbox": [5, 7, 20, 10], "area": 200, "iscrowd": 0}
    coco = {
        "info": {},
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 128, "height": 96} for n in range(3)],
        "annotations": [{"id": n + 1, "image_id": n, **box} for n in range(3)],
        "categories": [{"id": 1, "name": "cat"}],
    }
    (root / "coco.json").write_text(json.dumps(coco), encoding="utf-8-sig")


def check_byte_order_mark(root):
    register_coco_instances("marked", {}, str(root / "coco.json"), str(root))
    found = Instances((96, 128), pred_boxes=Boxes(torch.tensor([[5.0, 7, 25, 17]])), scores=torch.ones(1))
    found.pred_classes = torch.zeros(1, dtype=torch.int64)
    for val in (COCO, "marked"):
        detection = trainer(root, COCO, val)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(WithoutDetector, "eval_dir", root / "scores")
            evaluator = detection.build_evaluators("val")[""]
        evaluator.reset()
        evaluator.process([detection.eval_data["val"][n] for n in range(3)], [{"instances": found}] * 3)
        assert evaluator.evaluate()["bbox"]["AP"] == pytest.approx(100)
    assert MetadataCatalog.get("marked").thing_classes == ["cat"]


def check_numbers_as_text(root):
    (root / "quoted.json").write_bytes((root / "coco.json").read_bytes().replace(b"128", b'"128"'))
    with pytest.raises(UsageError, match=r"quoted\.json, image 0 has '128' in its size"):
        trainer(root, COCO | {"annotations": "quoted.json"}, COCO)


def check_short_jpegs(root):
    whole = (root / "0.jpg").read_bytes()
    (root / "1.jpg").write_bytes(whole[:-6])
    (root / "2.jpg").write_bytes(whole[: len(whole) // 2])
    samples = trainer(root, COCO, COCO).eval_data["val"]
    assert torch.equal(samples[1]["image"][:, :-17], samples[0]["image"][:, :-17])
    assert samples[1]["file_name"] == str(root / "1.jpg")
    with pytest.raises(UsageError, match=r"Sample 2, .*2\.jpg, is missing, unreadable"):
        samples[2]
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


def check_missing_images(root):
    (root / "2.jpg").unlink()
    fetched = {"name": "subset", "dataset": COCO, "stop": 2}
    for train, where, mode in [
        ("marked", r"data\.train\.", "train"),
        ([fetched, COCO], r"data\.train\.datasets\.1", "train"),
        (fetched, r"data\.evaluate\.val", "train"),
        (COCO, r"data\.evaluate\.val", "eval"),
    ]:
        with pytest.raises(UsageError, match=rf"Sample 2, .*2\.jpg, is missing from {where}"):
            trainer(root, train, COCO, trainer_mode=mode)


if __name__ == "__main__":
    for step in (write, check_byte_order_mark, check_numbers_as_text, check_short_jpegs, check_missing_images):
        step(Path(sys.argv[1]))
