"""The top-level keys of the built-in tasks. For any other trainer, such a key is the user's own."""

_OF_TASKS = {
    "classification": ("criterion", "metrics", "classification"),
    "contrastive": ("contrastive",),
    "distillation": ("distillation",),
    "dpo": ("dpo",),
    "gan": ("gan",),
    "grpo": ("grpo",),
    "huggingface": ("huggingface",),
    "language_model": ("language_model",),
    "node_classification": ("graph",),
    "regression": ("criterion", "metrics"),
    "segmentation": ("segmentation",),
}


def keys_of_tasks(trainer_class: type) -> set[str]:
    """Of all the built-in tasks that it inherits from."""
    modules = {kind.__module__ for kind in trainer_class.__mro__}
    return {key for task, keys in _OF_TASKS.items() if f"framework.tasks.{task}" in modules for key in keys}
