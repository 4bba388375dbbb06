"""Trainers by kind of work, available in every project. Each is imported when a run asks for it."""

from importlib import import_module

BUILT_IN = {
    "classification": "ClassificationTrainer",
    "contrastive": "ContrastiveTrainer",
    "detection": "DetectionTrainer",
    "distillation": "DistillationTrainer",
    "dpo": "DPOTrainer",
    "gan": "GANTrainer",
    "grpo": "GRPOTrainer",
    "huggingface": "HuggingFaceTrainer",
    "language_model": "LanguageModelTrainer",
    "node_classification": "NodeClassificationTrainer",
    "regression": "RegressionTrainer",
    "segmentation": "SegmentationTrainer",
}


def built_in_trainer(task: str) -> type:
    return getattr(import_module(f"framework.tasks.{task}"), BUILT_IN[task])  # type: ignore[no-any-return]
