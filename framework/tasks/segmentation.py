"""Semantic segmentation of images and video clips."""

import colorsys
import math
import statistics
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NoReturn

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from framework.config.settings import Natural, Section
from framework.config.validation import parse_section
from framework.device import HostCopy
from framework.errors import UsageError, import_extra
from framework.metrics.losses import loss_as_metrics
from framework.tasks.predicting import files_of_batch, inputs_of
from framework.tracking.pictures import save_grid
from framework.trainer import Trainer


class SegmentationSettings(Section):
    classes: Annotated[list[str], Field(min_length=2, strict=False)]
    """The names of the classes. The first is the background."""
    losses: dict[Literal["cross_entropy", "dice_loss"], Annotated[float, Field(ge=0)]] = Field(
        default={"cross_entropy": 1.0, "dice_loss": 1.0}, min_length=1
    )
    """The terms of the loss and their weights. For other terms, override `losses(scores, masks)`."""
    ignore_index: int | None = None
    """A mask value whose pixels count for no loss and no score."""
    pictures: Natural = 4
    """For this many samples of each split, a picture of the image, the truth and the prediction is written to
    `predictions/<checkpoint>/<split>/`."""


class SegmentationTrainer(Trainer):
    """A batch is `(images, masks)`, and the model scores each class at each pixel. Class 0 is the background."""

    def __init__(self, configs: Mapping[str, Any]) -> None:
        self.options = parse_section(SegmentationSettings, configs, "segmentation")
        super().__init__(configs)

    def compute_loss(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        return self.losses(self._scores(batch), batch[1])

    def losses(self, scores: Tensor, masks: Tensor) -> dict[str, Tensor]:
        """Cross entropy is a mean over pixels. Dice is one over samples, so that it separates by micro-batch."""
        truth, counted = self._one_hot(masks), self._counted(masks)
        pixelwise = -(functional.log_softmax(scores, 1) * truth).sum(1)
        predicted = (scores.softmax(1) * counted[:, None])[:, 1:].flatten(2)
        wanted = truth[:, 1:].flatten(2)
        terms = {
            "cross_entropy": pixelwise.sum() / counted.sum().clamp(min=1),
            "dice_loss": 1 - ((2 * (predicted * wanted).sum(2) + 1) / (predicted.sum(2) + wanted.sum(2) + 1)).mean(),
        }
        return {name: weight * terms[name] for name, weight in self.options.losses.items()}

    def loss_count(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor] | None:
        return {"cross_entropy": self._counted(batch[1]).sum()} if "cross_entropy" in self.options.losses else None

    def eval_step(self, batch: tuple[Tensor, Tensor]) -> dict[str, Any]:
        (images, masks), scores = batch, self._scores(batch)
        self._save_pictures(images, masks, scores.argmax(1))
        metrics = loss_as_metrics(self.losses(scores, masks), self.loss_count(batch), self.device)
        truth, predicted = self._one_hot(masks), self._one_hot(scores.argmax(1)) & self._counted(masks)[:, None]
        for number, name in enumerate(self.options.classes):
            both, either = (pixels[:, number].sum() for pixels in (predicted & truth, predicted | truth))
            metrics |= {f"dice/{name}": (2 * both, either + both), f"iou/{name}": (both, either)}
        return metrics

    def predict_step(self, batch: Any) -> dict[str, Any]:
        """An image's mask is a PNG of class numbers, with a palette to see them by. A clip's is an array."""
        masks, classes = self.model(inputs_of(batch)).argmax(1).cpu(), self.options.classes
        counts = [mask.flatten().bincount(minlength=len(classes)).tolist() for mask in masks]
        pixels = [dict(zip(classes, of_mask, strict=False)) for of_mask in counts]
        is_picture = masks.ndim == 3 and len(classes) <= 256
        written = list(map(self._as_picture, masks)) if is_picture else masks.short()
        return files_of_batch(self) | {"mask": written, "pixels": pixels}

    def _as_picture(self, mask: Tensor) -> Any:
        picture = import_extra("PIL.Image", "pillow", "Saving masks").fromarray(mask.byte().numpy())
        picture.putpalette(self._palette()[:-1].mul(255).round().byte().flatten().tolist())
        return picture

    def _palette(self) -> Tensor:
        hues = [colorsys.hsv_to_rgb(0.618 * number % 1, 0.8, 1) for number in range(len(self.options.classes) - 1)]
        return torch.tensor([(0, 0, 0), *hues, (0.5, 0.5, 0.5)])  # the last is for ignored pixels

    def derive_metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        """The means over the classes that occur, the background aside. Each class is pooled over the split."""
        means = {}
        for kind in ("dice", "iou"):
            scores = [metrics[f"{kind}/{name}"] for name in self.options.classes[1:]]
            means[kind] = statistics.fmean([score for score in scores if not math.isnan(score)] or [math.nan])
        return means

    def _scores(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        (images, masks), classes = batch, len(self.options.classes)
        odd = self._counted(masks) & ((masks < 0) | (masks >= classes))
        # The answer is read once the forward pass is queued, so that a GPU has work to do in the meantime.
        has_odd = HostCopy(odd.any().view(1))
        scores: Tensor = self.model(images).float()
        if any(has_odd.read()):
            self._refuse_masks(masks, odd)
        if scores.shape != (wanted := (len(masks), classes, *masks.shape[1:])):
            raise UsageError(
                f"The model's output has shape {tuple(scores.shape)}. For masks of this size and the {classes} "
                f"segmentation.classes it should be {wanted}."
            )
        return scores

    def _refuse_masks(self, masks: Tensor, odd: Tensor) -> NoReturn:
        row = int(odd.flatten(1).any(1).nonzero()[0])
        raise UsageError(
            f"The mask of sample {self.batch_indices[row] if self.batch_indices else '?'} has the value "
            f'{int(masks[odd][0])}, which is no class. Map it with the dataset\'s "values", or name it in '
            "segmentation.ignore_index."
        )

    def _counted(self, masks: Tensor) -> Tensor:
        ignored = self.options.ignore_index
        return torch.ones_like(masks, dtype=torch.bool) if ignored is None else masks != ignored

    def _one_hot(self, masks: Tensor) -> Tensor:
        classes = torch.arange(len(self.options.classes), device=masks.device).view(-1, *[1] * (masks.ndim - 1))
        return (masks[:, None] == classes) & self._counted(masks)[:, None]

    def _save_pictures(self, images: Tensor, masks: Tensor, predictions: Tensor) -> None:
        """The image, the truth and the prediction side by side, with a row for each of up to 8 frames."""
        palette = self._palette()
        for index, image, mask, prediction in zip(self.batch_indices or (), images, masks, predictions, strict=False):
            if index < self.options.pictures:
                size, image = mask.shape[-2:], ((image - image.min()) / (image.max() - image.min())).cpu()
                frames = image.reshape(len(image), -1, *size).transpose(0, 1)
                shown = (mask.long().where(self._counted(mask), -1), prediction)
                coloured = [palette[classes.cpu().reshape(-1, *size)].movedim(-1, 1) for classes in shown]
                rows = list(zip(frames, *coloured, strict=True))[:: math.ceil(len(frames) / 8)]
                save_grid([tile for row in rows for tile in row], 3, self.eval_dir / f"{index}.png", self._labels())

    def _labels(self) -> dict[str, Any]:
        names = [*self.options.classes, *(["ignored"] if self.options.ignore_index is not None else [])]
        colours = ("#" + bytes(colour).hex() for colour in self._palette().mul(255).round().byte().tolist())
        return {"panels": ["image", "truth", "prediction"], "classes": dict(zip(names, colours, strict=False))}
