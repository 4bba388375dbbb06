"""A character-level transformer on Tiny Shakespeare. Needs --set data.root=FOLDER, with input.txt in it."""

from torch import nn

from samerun import build, register_task
from samerun.tasks.language_model import LanguageModelTrainer


@register_task("language_model")
class CharacterTrainer(LanguageModelTrainer):
    def build_model(self) -> nn.Module:
        """The text decides the vocabulary."""
        return build(self.configs["model"], self.train_data.vocabulary)


text = {"name": "trainers.shakespeare.Characters", "context": 64}

trainer_configs = {
    "seed": 0,
    "model": {"name": "trainers.transformer.Transformer", "context": 64, "layers": 4, "heads": 4, "width": 128},
    "data": {"train": text | {"span": (0, 0.9), "stride": 1}, "evaluate": {"val": text | {"span": (0.9, 1)}}},
    "optim": {
        "name": "AdamW",
        "lr": 1e-3,
        "betas": (0.9, 0.99),
        "weight_decay": 0.1,
        "groups": [{"match": "LayerNorm.*", "weight_decay": 0.0}],
        "warmup": 100,
        "scheduler": {"name": "cosine", "min_lr": 1e-4},
        "clip_grad_norm": 1.0,
    },
    "train": {"batch_size": 12, "iters": 2000, "log_every": 100},
    "checkpoint": {"every": 500, "keep": 1},
    "eval": {"every": 500, "batch_size": 64},
}
