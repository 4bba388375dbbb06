"""Runs in the environment that has detectron2, as `python -m tests.support.detection FUNCTION ARGUMENTS...`."""

import json
import sys
from pathlib import Path

import torch
from detectron2.data import build_detection_test_loader
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.modeling import build_model

from framework.config.files import ConfigFile
from framework.config.overrides import apply_overrides
from framework.tasks.detection import DetectionTrainer


def own_evaluation(config_file, checkpoint, *overrides):
    """detectron2's model, loader, loop and evaluator. Only its config and the catalog's entry come from the trainer."""
    trainer = DetectionTrainer(apply_overrides(ConfigFile.find(config_file).load(), overrides))
    cfg, name = trainer.cfg, trainer.eval_data["val"].name
    cfg.DATALOADER.NUM_WORKERS = 0
    model, weights = build_model(cfg), torch.load(checkpoint, weights_only=True)["model"]
    weights.pop("loss_normalizer", None)
    model.load_state_dict(weights)
    evaluator = COCOEvaluator(name, output_dir="own", use_fast_impl=False)
    results = inference_on_dataset(model, build_detection_test_loader(cfg, name), evaluator)
    flat = {f"val/{task}/{key}": value for task, values in results.items() for key, value in values.items()}
    Path("own.json").write_text(json.dumps({key: None if value != value else value for key, value in flat.items()}))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
