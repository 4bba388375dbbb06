"""Whether a teacher can teach this student. A wrong one would give a loss that falls all the same."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from framework.checkpoint.pretrained import load_pretrained
from framework.checkpoint.reading import peek_at_checkpoint
from framework.config.plain import flatten, to_plain
from framework.config.settings import PretrainedSettings
from framework.config.validation import validate
from framework.data.datasets.class_numbers import kind_of
from framework.data.datasets.elementwise import differ_by_ones, is_regression
from framework.errors import UsageError, abridge
from framework.huggingface.deferred import values_of
from framework.huggingface.kinds import base_of, vocabulary_size
from framework.huggingface.loading import load_frozen_model, model_name, tokenizer_of_model
from framework.registry import Factories, build_entry, subclasses_in
from framework.run_folder.checkpoints import find_checkpoints
from framework.seeding import generators_kept
from framework.tasks.language_model import LanguageModelTrainer
from framework.tasks.table_entries import check_same_order
from framework.tasks.target_scores import shared_width
from framework.torch_compat import unwrapped
from framework.trainer import Trainer

logger = logging.getLogger(__name__)

ENTRY = "train.auxiliary_models.teacher"
_UNCHECKED = "set distillation.check_teacher to False"
_SIGMOID = (nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss, nn.SoftMarginLoss)
_SOFTMAX = (nn.CrossEntropyLoss, nn.NLLLoss)
_ENOUGH_VALUES = 64  # so many logits of a trained model are not all between 0 and 1
# The keys of a huggingface entry that say where the model is or how it trains, and not what its weights compute.
_MAY_DIFFER = re.compile(
    r"^(model|architecture|auto_class|revision|subfolder)$|drop|dtype|quantiz|token|cache|implementation|init|loss"
    r"|local_files|remote_code|mismatched|max_position|label|^output_"
)


def check_task(trainer_class: type, of_class: str | None, of_config: str | None) -> None:
    if of_class is None:
        raise UsageError(
            f"{trainer_class.__name__} does not say what the student is. In place of DistillationTrainer, use "
            "ClassifierDistillationTrainer or LanguageModelDistillationTrainer."
        )
    if of_config not in (None, of_class):
        raise UsageError(
            f"distillation.task is {of_config!r}, and {trainer_class.__name__} is for {of_class!r}. The config file "
            "itself or your trainer's base class decides that, and neither --set nor a stage can change it."
        )


def find_teacher(trainer: Trainer, hard_weight: float) -> bool:
    """Whether there is one to check. A prediction does without."""
    if trainer.settings.trainer_mode == "predict":
        return False
    if "teacher" not in trainer.auxiliary_models and hard_weight < 1:
        raise UsageError(
            'There is no teacher. Add one, like "train": {"auxiliary_models": {"teacher": {"name": MyNet, '
            '"pretrained": "output/big/run"}}}. To train on the labels alone, set distillation.hard_weight to 1.'
        )
    return "teacher" in trainer.auxiliary_models


# Its weights.


def check_is_trained(trainer: Trainer, teacher: nn.Module) -> None:
    """Unless the config shows that all its weights are loaded, it is built again. Random ones then differ."""
    entry, pretrained = _entry_and_weights(trainer)
    if isinstance(entry, nn.Module) or (pretrained and pretrained.strict and not pretrained.into):
        return
    if _is_saved_whole(entry or trainer.configs.get("model"), teacher):
        return
    known: Factories = {**subclasses_in(nn, nn.Module), "huggingface": load_frozen_model}
    with generators_kept(trainer.device):
        twin = build_entry(entry, ENTRY, known=known) if entry else trainer.build_model()
    if trainer.rank != 0:  # under sharding, no other has the weights
        return
    if pretrained:
        load_pretrained(twin, pretrained)
    others = {name: weight for name, weight in twin.named_parameters() if not nn.parameter.is_lazy(weight)}
    random = [
        name
        for name, weight in teacher.named_parameters()
        if name in others and not torch.equal(values_of(weight), values_of(others[name]))
    ]
    if random:
        raise UsageError(
            f'The teacher has random weights: {abridge(random, 4)}. Give {ENTRY} a "pretrained" that has them all, '
            f"such as the folder of the run that trained it. If they are meant to be random, {_UNCHECKED}."
        )


def _entry_and_weights(trainer: Trainer) -> tuple[Any, PretrainedSettings | None]:
    """What builds the teacher, which is `{}` for a copy of the model, and what is loaded into that."""
    entry = trainer.settings.train.auxiliary_entries.get("teacher")
    if not (isinstance(entry, Mapping) and isinstance(entry.get("pretrained"), str | Path | Mapping)):
        return entry, trainer.settings.pretrained if entry == {} else None
    rest = {key: value for key, value in entry.items() if key != "pretrained"}
    return rest, validate(PretrainedSettings, entry["pretrained"], (*ENTRY.split("."), "pretrained"))


def _is_saved_whole(entry: Any, teacher: nn.Module) -> bool:
    """A Hugging Face model that is opened with the head that it was saved with."""
    if not (model_name(entry) and entry.get("model")) or entry.get("ignore_mismatched_sizes"):
        return False
    network = base_of(teacher)
    return type(network).__name__ in (getattr(getattr(network, "config", None), "architectures", None) or ())


def _checkpoint(trainer: Trainer) -> Mapping[str, Any]:
    """The one that the teacher's weights are from, if Samerun wrote it."""
    pretrained = _entry_and_weights(trainer)[1]
    if pretrained is None or not pretrained.path.expanduser().exists():
        return {}
    content = peek_at_checkpoint(find_checkpoints(pretrained.path, f"{ENTRY}.pretrained")[-1])
    return content if "format" in content else {}


def check_is_as_in_its_run(trainer: Trainer) -> None:
    """Weights also fit a model that splits them into other heads, and inputs that come in another order."""
    entry, pretrained = _entry_and_weights(trainer)
    then, entry = _checkpoint(trainer).get("config"), entry or trainer.configs.get("model")
    if not then or pretrained is None or pretrained.take or pretrained.into:
        return
    trained_on = (then.get("data") or {}).get("train")
    check_same_order(trained_on, trainer.settings.data.train, "data.train", "the teacher's run")
    if not (model_name(entry) and model_name(then.get("model"))):
        return
    given, built = (
        flatten(to_plain(entry)),
        getattr(base_of(unwrapped(trainer.auxiliary_models["teacher"])), "config", None),
    )
    for key, value in flatten(then["model"]).items():
        now = given.get(key, getattr(built, key, value))
        if value is not None and not _MAY_DIFFER.search(key) and to_plain(now) != value:
            raise UsageError(
                f"The teacher has {key} = {now!r}, and its run was trained with {value!r}. Repeat that run's model "
                f"entry in {ENTRY}. If the change is meant, {_UNCHECKED}."
            )


# Classifiers.


def check_criterion(criterion: Any) -> None:
    if is_regression(criterion) or kind_of(criterion) in (nn.BCELoss, functional.binary_cross_entropy):
        raise UsageError(
            "Distillation softens logits, and with this criterion the model's outputs are none. Use "
            '"CrossEntropyLoss" or "BCEWithLogitsLoss", and a model that ends without a softmax or a sigmoid.'
        )


def check_unlabelled(trainer: Trainer, criterion: Any) -> None:
    index = getattr(criterion, "ignore_index", 0)
    if index < 0 and str(index) in (trainer.trained_classes() or ()):
        raise UsageError(
            f"The labels are texts, so {index} is one more class, and the criterion would not ignore it. Store each "
            f"label as its class's number, with {index} for a sample that has none."
        )


class LogitCheck:
    """Looks at the teacher's outputs until one is no probability. That is mostly in the first batch."""

    def __init__(self, is_settled: bool) -> None:
        self._is_settled, self._count = is_settled, 0

    def see(self, outputs: Tensor) -> None:
        self._is_settled = self._is_settled or not ((outputs >= 0) & (outputs <= 1)).all()
        self._count += outputs.numel()
        if not self._is_settled and self._count >= _ENOUGH_VALUES:
            raise UsageError(
                "All the teacher's outputs are between 0 and 1, like probabilities, and distillation needs its logits. "
                f"Take the softmax or the sigmoid off its end. If they are logits, {_UNCHECKED}."
            )


def check_class_names(trainer: Trainer) -> None:
    own, theirs = trainer.trained_classes(), _checkpoint(trainer).get("classes")
    labels = getattr(getattr(base_of(unwrapped(trainer.auxiliary_models["teacher"])), "config", None), "id2label", None)
    if not theirs and labels and not all(re.fullmatch(r"LABEL_\d+", str(name)) for name in labels.values()):
        theirs = [labels[number] for number in sorted(labels)]
    if not (own and theirs):
        return
    for number, (one, other) in enumerate(zip(own, theirs, strict=False)):
        if str(one).casefold() != str(other).casefold():
            raise UsageError(
                f"Class {number} is {one!r} in the data, and {other!r} to the teacher. Give the datasets the teacher's "
                f'"classes", in its order: {abridge(map(repr, theirs), 8)}. If only the names differ, {_UNCHECKED}.'
            )
    if len(own) != len(theirs):
        raise UsageError(
            f"The data has {len(own)} classes, and the teacher {len(theirs)}. Give the datasets the teacher's "
            f'"classes": {abridge(map(repr, theirs), 8)}. Or use a teacher that was trained on yours.'
        )


def logits_like(logits: Tensor, outputs: Any) -> Tensor:
    """The teacher's, from its outputs."""
    theirs = getattr(outputs, "logits", outputs)
    if not isinstance(theirs, Tensor):
        raise UsageError(f"The teacher gives a {type(theirs).__name__}. Wrap it in a module that returns its logits.")
    if theirs.shape != logits.shape and not differ_by_ones(theirs, logits):
        raise UsageError(
            f"The teacher's logits have shape {tuple(theirs.shape)}, and the student's {tuple(logits.shape)}. Both "
            "need an output for each of the same classes."
        )
    return theirs.reshape(logits.shape)


def has_independent_labels(criterion: Any, logits: Tensor, targets: Any) -> bool:
    """Whether each logit goes through a sigmoid of its own, and not all through one softmax."""
    kind = kind_of(criterion)
    if isinstance(criterion, _SIGMOID) or kind is functional.binary_cross_entropy_with_logits:
        return True
    if logits.ndim == 1 or logits.shape[1] == 1:
        return True
    is_softmax = isinstance(criterion, _SOFTMAX) or kind in (functional.cross_entropy, functional.nll_loss)
    if is_softmax or getattr(targets, "shape", None) != logits.shape:
        return False
    raise UsageError(
        "The targets have a column for each class, and the criterion does not say whether a sample has one class or "
        "several. Derive it from CrossEntropyLoss or BCEWithLogitsLoss, or override the trainer's divergence."
    )


# Language models.


def shared_tokens(trainer: LanguageModelTrainer) -> int | None:
    """How many ids are known to stand for the same in both models. None if one of the tokenizers is not known."""
    own, theirs, entry = None, None, _entry_and_weights(trainer)[0]
    with suppress(UsageError):  # a model's folder may have no tokenizer
        own = _vocabulary(trainer.tokenizer)
    if own and (digest := _checkpoint(trainer).get("vocabulary")):
        if digest != hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest():
            raise _other_vocabulary("The teacher's run was trained with another tokenizer")
        theirs = own
    elif own:
        with suppress(UsageError):
            theirs = _vocabulary(tokenizer_of_model(trainer.configs.get("model") if entry == {} else entry))
    count = None
    if own and theirs:
        _check_same_tokens(own, theirs)
        count = max(own.values()) + 1
    else:
        logger.info("Only the sizes of the vocabularies are compared: the tokenizer of one model is not known.")
    widths = vocabulary_size(trainer.model), vocabulary_size(trainer.auxiliary_models["teacher"])
    if widths[0] and widths[1]:  # on a GPU, a token that the teacher lacks would fail with no word of the cause
        shared_width(widths[0], widths[1], count)
    return count


def _vocabulary(tokenizer: Any) -> dict[str, int] | None:
    """For a folder with no tokenizer, transformers may make up one that has only special tokens."""
    vocabulary = tokenizer.get_vocab() if hasattr(tokenizer, "get_vocab") else {}
    return vocabulary if vocabulary.keys() - set(getattr(tokenizer, "all_special_tokens", ())) else None


def _check_same_tokens(own: Mapping[str, int], theirs: Mapping[str, int]) -> None:
    if own == theirs:
        return
    one, other = ({number: token for token, number in tokens.items()} for tokens in (own, theirs))
    differing = [number for number in sorted(one | other) if one.get(number) != other.get(number)]
    if differing:
        to_student, to_teacher = (repr(t[differing[0]]) if differing[0] in t else "nothing" for t in (one, other))
        raise _other_vocabulary(
            f"The id {differing[0]} is {to_student} to the student and {to_teacher} to the teacher, and "
            f"{len(differing):,} differ in all"
        )


def _other_vocabulary(cause: str) -> UsageError:
    return UsageError(
        f"The vocabularies of the student and the teacher differ. {cause}. Choose a teacher with the student's "
        "tokenizer, or give a new student the teacher's as model.tokenizer."
    )
