"""Object detection and instance segmentation, with detectron2's models, mappers and evaluators."""

import contextlib
import io
import weakref
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from framework.checkpoint.reading import peek_at_checkpoint
from framework.config.plain import flatten
from framework.config.settings import DataSettings
from framework.config.validation import parse_section
from framework.data.datasets import build_dataset
from framework.data.datasets.classes import shared_classes
from framework.errors import UsageError, import_extra
from framework.tasks.predicting import files_of_batch
from framework.tracking.pictures import as_picture
from framework.trainer import Trainer

import_extra("detectron2", "detectron2", "The detection task", command="conda install -c conda-forge detectron2")

from detectron2 import model_zoo  # noqa: E402
from detectron2.checkpoint import DetectionCheckpointer  # noqa: E402
from detectron2.config import get_cfg  # noqa: E402
from detectron2.data import DatasetMapper  # noqa: E402
from detectron2.evaluation import COCOEvaluator  # noqa: E402
from detectron2.modeling import build_model  # noqa: E402
from detectron2.utils.events import EventStorage  # noqa: E402

from framework.data.datasets.catalog import MappedRecords, check_images_exist, ensure_coco_file, register_entry  # noqa: E402

if "bool" not in vars(np):  # detectron2 0.6 crops masks with this alias, which NumPy lacks from 1.24 until 2.0
    vars(np)["bool"] = np.bool_

Images = list[dict[str, Any]]


class DetectionTrainer(Trainer):
    """`model` is `{"config_file": one of detectron2's, **its keys to change}`. A batch is a list of dicts."""

    transient: Collection[str] = ("cfg",)

    def __init__(self, configs: Mapping[str, Any]) -> None:
        if isinstance(evaluation := configs.get("eval", {}), Mapping):
            # One image at a time, as detectron2 evaluates: the padding of a batch changes what is detected.
            configs = {**configs, "eval": {"batch_size": 1, **evaluation}}
        if isinstance(train := configs.get("train"), Mapping):  # cuDNN would time its kernels again for each image size
            configs = {**configs, "train": {"cudnn_benchmark": False, **train}}
        super().__init__(configs)

    @cached_property
    def cfg(self) -> Any:
        """detectron2's own config."""
        options, cfg = dict(self.configs.get("model") or {}), get_cfg()
        file = str(options.pop("config_file", ""))
        try:
            cfg.merge_from_file(file if Path(file).is_file() else model_zoo.get_config_file(file))
        except (RuntimeError, OSError) as error:
            raise UsageError(
                f"model.config_file {file!r} is neither a file nor in detectron2's model zoo. Give a name like "
                '"COCO-Detection/retinanet_R_50_FPN_1x.yaml".'
            ) from error
        cfg.MODEL.DEVICE = str(self.device)
        try:
            cfg.merge_from_list([item for pair in flatten(options).items() if pair[1] != {} for item in pair])
        except (AssertionError, KeyError, ValueError) as error:
            raise UsageError(f"model: detectron2 refuses this: {error}. Spell keys as its config files do.") from None
        return cfg

    def build_mapper(self, is_train: bool) -> Callable[[dict[str, Any]], dict[str, Any]]:
        return DatasetMapper(self.cfg, is_train)  # type: ignore[no-any-return]

    def build_train_data(self) -> Any:
        if self.settings.train.folds:
            raise UsageError(
                "detectron2 scores whole datasets only, so train.folds cannot cut one. Register each fold."
            )
        data, mapper = parse_section(DataSettings, self.configs, "data"), self.build_mapper(is_train=True)
        if data.train is None:
            raise UsageError('There is no training set. Add data.train: a catalog name, or a "voc" or "coco" entry.')

        def leaf(spec: Any, where: str) -> MappedRecords:
            skip_empty = self.cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS
            records = MappedRecords(register_entry(spec, where, data.root), mapper, skip_empty)
            if self.cfg.MODEL.MASK_ON and not records.has_masks:
                raise UsageError(f"The model predicts masks, and {where} has none. Set model.MODEL.MASK_ON to False.")
            return records

        several = isinstance(data.train, list | tuple)  # as in detectron2's DATASETS.TRAIN
        spec = {"name": "concat", "datasets": data.train} if several else data.train
        dataset = build_dataset(spec, "data.train", data.root, leaf)
        if self.settings.trains:  # otherwise only its classes are needed
            check_images_exist(dataset, "data.train")
        return dataset

    def build_eval_data(self) -> dict[str, MappedRecords]:
        data, mapper = parse_section(DataSettings, self.configs, "data"), self.build_mapper(is_train=False)
        names = {
            split: register_entry(spec, f"data.evaluate.{split}", data.root) for split, spec in data.splits.items()
        }
        datasets = {split: MappedRecords(name, mapper) for split, name in names.items()}
        for split, dataset in datasets.items():
            check_images_exist(dataset, f"data.evaluate.{split}")
        return datasets

    def build_predict_data(self) -> Mapping[str, Any]:
        data, mapper = self.settings.data, self.build_mapper(is_train=False)
        entries = data.predicted_splits.items()
        names = {split: register_entry(spec, f"data.predict.{split}", data.root) for split, spec in entries}
        return {split: MappedRecords(name, mapper) for split, name in names.items()} or super().build_predict_data()

    def _classes(self) -> list[Any] | None:
        if self.settings.trainer_mode != "predict":
            return shared_classes({"the training set": self.train_data, **self.eval_data})
        saved = (peek_at_checkpoint(Path(file)).get("classes") for file in self.configs.get("eval_ckpts", ()))
        return next(saved, None) or self.trained_classes()  # the model is built before the checkpoint is loaded

    def build_model(self) -> nn.Module:
        if classes := self._classes():
            self.cfg.MODEL.ROI_HEADS.NUM_CLASSES = self.cfg.MODEL.RETINANET.NUM_CLASSES = len(classes)
        model: nn.Module = build_model(self.cfg)
        if weights := self.cfg.MODEL.WEIGHTS:
            try:
                DetectionCheckpointer(model).load(weights)
            except (AssertionError, OSError) as error:
                raise UsageError(
                    f'model.MODEL.WEIGHTS {weights} cannot be loaded ({error}). Correct it, or set "".'
                ) from None
        if self.cfg.MODEL.META_ARCHITECTURE == "RetinaNet":
            # It divides by a running count of positive anchors, kept in a Python float that no checkpoint would
            # hold. As a buffer it is saved, and moves once a step like any other.
            model.register_buffer("loss_normalizer", torch.tensor(float(vars(model).pop("loss_normalizer", 100))))
        return model

    def build_evaluators(self, split: str) -> dict[str, Any]:
        ensure_coco_file(name := self.eval_data[split].name)
        evaluator = QuietCOCOEvaluator(name, output_dir=str(self.eval_dir), use_fast_impl=False)
        _score_seen_images_only(evaluator)
        return {"": evaluator}

    def collate(self, samples: Images) -> Images:
        return samples

    def compute_loss(self, batch: Images) -> dict[str, torch.Tensor]:
        with EventStorage(self.num_iterations):  # its models log to one
            return self.model(batch)  # type: ignore[no-any-return]

    def eval_step(self, batch: Images) -> None:
        outputs = self.model(batch)
        for evaluator in self.evaluators.values():
            _score_seen_images_only(evaluator)  # which may be a subclass's own
            evaluator.process(batch, outputs)

    def predict_step(self, batch: Images) -> dict[str, Any]:
        """Boxes are left, top, right and bottom, in the pixels of the image's file."""
        classes, objects = self.trained_classes(), []
        for found in (output["instances"].to("cpu") for output in self.model(batch)):
            fields = {"class": [classes[n] if classes else n for n in found.pred_classes.tolist()]}
            fields |= {"score": found.scores, "box": found.pred_boxes.tensor}
            if found.has("pred_masks"):
                fields["mask"] = [as_picture(mask[None]) for mask in found.pred_masks]
            if found.has("pred_keypoints"):
                fields["keypoints"] = found.pred_keypoints
            objects.append([{name: values[n] for name, values in fields.items()} for n in range(len(found))])
        return files_of_batch(self) | {"objects": objects}


def _score_seen_images_only(evaluator: Any) -> None:
    """COCO's evaluator counts the boxes of every image of the split as missed, even of those it was not shown.

    Its `evaluate` takes the images to score, but only this method of it has the predictions of all ranks.
    """
    if getattr(type(evaluator), "_eval_predictions", None) is not COCOEvaluator._eval_predictions:
        return
    instance = weakref.proxy(evaluator)  # a cycle would keep the predictions of every evaluation in memory

    def score_seen(predictions: Images, img_ids: Any = None) -> None:
        seen = [prediction["image_id"] for prediction in predictions]
        COCOEvaluator._eval_predictions(instance, predictions, img_ids or seen)

    evaluator._eval_predictions = score_seen


class QuietCOCOEvaluator(COCOEvaluator):  # type: ignore[misc]
    """Without the tables that it and pycocotools print. Their figures are in the log and in metrics.jsonl."""

    def evaluate(self) -> Any:
        self._logger.disabled = True
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                return super().evaluate()
        finally:
            self._logger.disabled = False
