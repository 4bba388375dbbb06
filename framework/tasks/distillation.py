"""Knowledge distillation, after Hinton, Vinyals and Dean: "Distilling the Knowledge in a Neural Network" (2015)."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from framework.config.settings import Section
from framework.config.validation import parse_section
from framework.errors import UsageError
from framework.tasks import teacher_checks
from framework.tasks.classification import ClassificationTrainer
from framework.tasks.divergence import kl_divergence
from framework.tasks.language_model import LanguageModelTrainer, Tokens, check_reads_samples
from framework.tasks.target_scores import TargetScores, Teacher
from framework.trainer import Trainer


class DistillationSettings(Section):
    task: Literal["classification", "language_model"] | None = None
    """What the student is: `"classification"` or `"language_model"`. The run takes that task's keys and data too.
    Required, unless a trainer of your own says it by its base class."""
    temperature: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 2.0
    """Both models' logits are divided by this. A higher one gives more weight to the unlikely classes."""
    hard_weight: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The weight of the loss on the data's own labels. The teacher's has the rest. With 1, no teacher is needed."""
    divergence: Literal["forward", "reverse"] = "forward"
    """`"forward"` is KL(teacher, student), and `"reverse"` is KL(student, teacher)."""
    check_teacher: bool = True
    """`False` accepts a teacher that has random weights, gives only values from 0 to 1, or differs from its run or
    from the data in its settings, its columns or the names of its classes."""


class DistillationTrainer(Trainer):
    """What both kinds of student share. Subclass `ClassifierDistillationTrainer` or `LanguageModelDistillationTrainer`.

    The teacher is the auxiliary model "teacher". An evaluation's loss is that of the labels alone, so that it can be
    compared between temperatures, and with a run that has no teacher.
    """

    student_task: ClassVar[str | None] = None

    @staticmethod
    def class_for(configs: Mapping[str, Any]) -> type["DistillationTrainer"]:
        """Return the trainer for the config's `distillation.task`."""
        task = parse_section(DistillationSettings, configs, "distillation").task
        if task is None:
            raise UsageError(
                'Say in the config file what the student is: "distillation": {"task": "classification"}, or '
                '{"task": "language_model"}.'
            )
        return ClassifierDistillationTrainer if task == "classification" else LanguageModelDistillationTrainer

    def __init__(self, configs: Mapping[str, Any]) -> None:
        self.distillation = parse_section(DistillationSettings, configs, "distillation")
        teacher_checks.check_task(type(self), self.student_task, self.distillation.task)
        super().__init__(configs)

    def build_auxiliary_models(self) -> Mapping[str, nn.Module]:
        models = super().build_auxiliary_models()
        # An override may go on to load the teacher's weights by itself.
        is_final = type(self).build_auxiliary_models is DistillationTrainer.build_auxiliary_models
        if "teacher" in models and is_final and self.distillation.check_teacher and self.settings.trains:
            teacher_checks.check_is_trained(self, models["teacher"])
        return models

    def consults_teacher(self) -> bool:
        """Whether this batch is shown to the teacher. An evaluation compares with one that has no weight, too."""
        is_evaluation = self.split is not None
        return "teacher" in self.auxiliary_models and (is_evaluation or self.distillation.hard_weight < 1)

    def distillation_loss(self, hard_loss: Tensor, divergence: Tensor) -> dict[str, Tensor]:
        """The terms of a step's loss, from the mean loss on the labels and the mean KL divergence."""
        weight, temperature = self.distillation.hard_weight, self.distillation.temperature
        # The divergence's gradients shrink with the square of the temperature, which this makes up for.
        return {"hard": weight * hard_loss, "soft": (1 - weight) * temperature**2 * divergence}


class ClassifierDistillationTrainer(DistillationTrainer, ClassificationTrainer):
    """The teacher gets the same inputs as the student, after any mixup."""

    student_task = "classification"
    transient = ("_logit_check",)

    def __init__(self, configs: Mapping[str, Any]) -> None:
        super().__init__(configs)
        teacher_checks.check_criterion(self.criterion)
        teacher_checks.check_unlabelled(self, self.criterion)
        self._logit_check = teacher_checks.LogitCheck(is_settled=not self.distillation.check_teacher)
        if teacher_checks.find_teacher(self, self.distillation.hard_weight) and self.distillation.check_teacher:
            teacher_checks.check_class_names(self)
            teacher_checks.check_is_as_in_its_run(self)

    def divergence(self, logits: Tensor, teacher_logits: Tensor, targets: Tensor) -> Tensor:
        """For each sample. With several labels a sample, for each label."""
        if teacher_checks.has_independent_labels(self.criterion, logits, targets):  # a softmax over yes and no
            logits, teacher_logits = (torch.stack([z, torch.zeros_like(z)], dim=1) for z in (logits, teacher_logits))
        is_reverse = self.distillation.divergence == "reverse"
        return kl_divergence(logits, teacher_logits, self.distillation.temperature, is_reverse, dim=1)

    def extend_loss(self, loss: Tensor, inputs: Any, outputs: Tensor, targets: Tensor) -> Any:
        if not self.consults_teacher():
            return loss
        with torch.no_grad():
            teacher_logits = teacher_checks.logits_like(outputs, self.auxiliary_models["teacher"](inputs))
        self._logit_check.see(teacher_logits)
        divergence = self.divergence(outputs, teacher_logits, targets).mean()
        self.log("divergence", divergence.detach())
        return self.distillation_loss(loss, divergence) if self.split is None else loss

    def loss_count(self, batch: Any) -> Any:
        """Class weights and ignored targets are the hard loss's affair. The teacher's counts every sample alike."""
        count = super().loss_count(batch)
        return {"hard": count} if count is not None and self.split is None and self.consults_teacher() else count


class LanguageModelDistillationTrainer(DistillationTrainer, LanguageModelTrainer):
    """The two models are compared wherever the sample has a target. Neither's logits are held whole."""

    student_task = "language_model"

    def __init__(self, configs: Mapping[str, Any]) -> None:
        super().__init__(configs)
        self._shared_tokens = None
        if teacher_checks.find_teacher(self, self.distillation.hard_weight):
            self._shared_tokens = teacher_checks.shared_tokens(self)
            check_reads_samples(self, self.auxiliary_models["teacher"], teacher_checks.ENTRY)
            if self.distillation.check_teacher:
                teacher_checks.check_is_as_in_its_run(self)

    def scoring_teacher(self) -> Teacher | None:
        if not self.consults_teacher():
            return None
        temperature, is_reverse = self.distillation.temperature, self.distillation.divergence == "reverse"
        return Teacher(self.auxiliary_models["teacher"], temperature, is_reverse, self._shared_tokens)

    def extend_loss(self, loss: Tensor, batch: Tokens, scores: TargetScores) -> Any:
        if scores.divergences is None:
            return loss
        count, total = self.loss_count(batch), scores.divergences.sum()
        self.log("divergence", (total.detach(), count))
        if self.split is not None:
            return loss
        cross_entropy = scores.cross_entropy / count.clamp(min=1)
        terms = self.distillation_loss(cross_entropy, total / count.clamp(min=1))
        if scores.own_loss is not None or scores.log_normalizers is not None:
            terms["penalties"] = loss - cross_entropy  # the z-loss and the experts' balance keep their full weight
        return terms
