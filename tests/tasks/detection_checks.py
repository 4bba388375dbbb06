"""For the environment that has detectron2: `python -m THIS_MODULE CHECK FOLDER`."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import Boxes, Instances
from PIL import Image

from framework.data.datasets.file_fingerprints import changed_files, fingerprint_files
from framework.data.datasets.source_files import is_all_files
from framework.distributed.context import ProcessContext
from framework.tasks.detection import DetectionTrainer
from tests.data.test_voc import box
from tests.data.test_voc import write as write_voc
from tests.support.detection_files import COCO, trainer, write
from tests.support.groups import in_group


class FindsTheFirstTwo(torch.nn.Linear):
    def forward(self, batch):
        found = Instances((96, 128), pred_boxes=Boxes(torch.tensor([[5.0, 7, 25, 17]])), scores=torch.ones(1))
        found.pred_classes = torch.zeros(1, dtype=torch.int64)
        return [{"instances": found[: int(image["image_id"] < 2)]} for image in batch]


class Detecting(DetectionTrainer):
    def build_model(self):
        return FindsTheFirstTwo(1, 1)

    def build_evaluators(self, split):
        own = COCOEvaluator(self.eval_data[split].name, use_fast_impl=False)
        return super().build_evaluators(split) | {"own": own}


def scores_by_limit(root, run):
    scores = []
    for limit in (1, 2, None):
        configs = {
            "out_dir": root / f"{run}-{limit}",
            "model": {"config_file": "COCO-Detection/retinanet_R_50_FPN_1x.yaml", "INPUT": {"MIN_SIZE_TEST": 0}},
            "data": {"root": root, "train": COCO, "evaluate": {"val": COCO}},
            "train": {"batch_size": 2, "iters": 1},
            "eval": {"max_batches": limit},
        }
        metrics = Detecting(configs).evaluate()
        scores += [metrics["val/bbox/AP"], metrics["val/own/bbox/AP"]]
    return scores


def max_batches(root):
    expected = pytest.approx([100] * 4 + [100 * 67 / 101] * 2)  # COCO samples the recall at 101 points
    for scores in (scores_by_limit(root, "one"), *in_group(2, scores_by_limit, root, "two")):
        assert scores == expected


def fingerprints(root):
    def of(folder, entry):
        dataset = trainer(folder, entry, entry).train_data
        assert is_all_files(dataset)
        return fingerprint_files(dataset, ProcessContext(torch.device("cpu")))

    (write_voc(root, box("cat", 1, 1, 9, 9)) / "JPEGImages").mkdir()
    for name in "ab":
        Image.new("RGB", (64, 48)).save(root / f"JPEGImages/{name}.jpg")
    voc = {"name": "voc", "split": "val", "classes": ["cat"]}
    before, copy = [of(root, COCO), of(root, voc)], shutil.copytree(root, root / "copy")
    assert [of(copy, COCO), of(copy, voc)] == before

    for name in ("1.jpg", "JPEGImages/b.jpg"):
        Image.new("RGB", Image.open(root / name).size, "red").save(root / name)
    (root / "coco.json").write_text(json.dumps(json.loads((root / "coco.json").read_bytes()) | {"info": {"v": 2}}))
    (root / "Annotations/b.xml").write_text((root / "Annotations/b.xml").read_text().replace("9", "7"))
    assert changed_files(before[0], of(root, COCO)) == ["1.jpg", "coco.json"]
    assert changed_files(before[1], of(root, voc)) == ["Annotations/b.xml", "JPEGImages/b.jpg"]


if __name__ == "__main__":
    write(folder := Path(sys.argv[2]))
    {"max_batches": max_batches, "fingerprints": fingerprints}[sys.argv[1]](folder)
