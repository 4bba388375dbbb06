"""The head that makes a Hugging Face model a classifier."""

import re
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from framework.errors import UsageError
from framework.huggingface.kinds import CLASSIFIERS
from framework.huggingface.loading import model_name, saved_config

_HEAD = re.compile(r"classif|score")  # in the name of the last layer


def classifier_class(entry: Mapping[str, Any]) -> str:
    """The kind of classifier that the model is already, or else the first that it can be."""
    saved = saved_config(entry)
    own = [kind for kind in CLASSIFIERS if "".join(saved.architectures or ()).endswith(f"For{kind}")]
    for name in (f"AutoModelFor{kind}" for kind in own or CLASSIFIERS):
        if type(saved) in getattr(sys.modules["transformers"], name)._model_mapping:
            return name
    raise UsageError(
        f"transformers has no classifier for {model_name(entry)}. Give model.auto_class, or another model."
    )


def saved_classes(entry: Mapping[str, Any]) -> list[str]:
    """Those that the pretrained model's head was trained on, in its order."""
    names = saved_config(entry).id2label
    return [str(names[number]) for number in sorted(names)]


@torch.no_grad()
def reorder_head(model: nn.Module, saved: list[str], classes: list[str]) -> None:
    """If these are the head's own classes in another order, each keeps what was learnt for it."""
    saved, classes = ([name.casefold() for name in names] for names in (saved, classes))
    if saved == classes or sorted(saved) != sorted(set(classes)):
        return
    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    heads = [
        layer
        for name, layer in layers
        if _HEAD.search(name) and ".lora_" not in name and layer.out_features == len(saved)
    ]
    for head in heads:  # with LoRA, there is also the copy that trains
        for parameter in head.parameters():
            parameter.copy_(parameter[[saved.index(name) for name in classes]])
