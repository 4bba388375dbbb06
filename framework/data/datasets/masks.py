"""Images or video clips with masks. An image is channels, height, width; a clip has frames after the channels."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from framework.data.datasets.hdf5 import HDF5Array, files_of
from framework.data.datasets.image_files import check_passed_over, list_images
from framework.data.datasets.image_folder import check_image_options, image_to_tensor, open_image
from framework.data.datasets.mask_names import masks_by_image, split_shared_folder
from framework.data.datasets.mask_values import MaskValues
from framework.data.datasets.paired import Pair, build_paired_transform
from framework.data.datasets.samples import as_input, check_same_length, locate
from framework.data.datasets.source_files import Chosen, SourceFiles, large_files
from framework.errors import UsageError


class MaskFolder(Dataset[Pair]):
    """An image's mask has the same path within its folder, with any suffix. With `clips`, a subfolder is a clip."""

    def __init__(
        self,
        images: str | Path = "images",
        masks: str | Path = "masks",
        channels: int = 3,
        values: Mapping[Any, int] | None = None,
        clips: bool = False,
        transform: Any = None,
        root: str | Path | None = None,
        mask_suffix: str | None = None,
        alpha: bool | None = None,
    ) -> None:
        check_image_options(channels, None)
        self._values, self._alpha = MaskValues(values), alpha
        if not isinstance(alpha, bool | None) or not isinstance(mask_suffix, str | None):
            raise UsageError('"alpha" should be True or False, and "mask_suffix" text like "_mask".')
        if alpha and self._values.are_colours:
            raise UsageError('With "alpha", the keys of "values" should be numbers, like {0: 0, 255: 1}.')
        self._images, self._masks = locate(images, root), locate(masks, root)
        self._channels, self._clips = channels, clips
        self._transform = build_paired_transform(transform)
        samples = defaultdict[Any, list[tuple[str, str]]](list)
        for name, found in self._find_masks(mask_suffix).items():
            frames = samples[Path(name).parent if clips else name]
            if len(found) != 1:
                raise UsageError(
                    f"Sample {len(samples) - 1}, {self._images / name}, has {len(found) or 'no'} masks of that name in "
                    f'{self._masks}. Give it exactly one, or set "mask_suffix" to what its name adds, like "_roi".'
                )
            frames.append((name, found[0]))
        # Arrays, because a forked worker gets its own copy of every Python object that it touches.
        self._files = np.array([pair for frames in samples.values() for pair in frames])
        self._starts = np.cumsum([0, *map(len, samples.values())])

    def _find_masks(self, ending: str | None) -> dict[str, list[str]]:
        images, others = list_images(self._images)
        check_passed_over(self._images, images, others)
        if self._images.samefile(self._masks):
            return masks_by_image(*split_shared_folder(images, ending), ending)
        return masks_by_image(images, list_images(self._masks)[0], ending)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def _source_files(self, chosen: Chosen) -> list[SourceFiles]:
        samples = np.repeat(np.arange(len(self)), np.diff(self._starts))
        used = np.isin(samples, np.arange(len(self))[chosen])
        images, masks = self._files.reshape(-1, 2)[used].T.tolist()
        return [SourceFiles(self._images, images, labels=samples[used].tolist()), SourceFiles(self._masks, masks)]

    def file_of(self, index: int) -> str:
        first = str(self._files[self._starts[index]][0])
        return str(Path(first).parent) if self._clips else first

    def __getitem__(self, index: int) -> Pair:
        files = self._files[self._starts[index] : self._starts[index + 1]]
        images, masks = zip(*(self._read(image, mask, index) for image, mask in files), strict=True)
        if len({mask.shape for mask in masks}) > 1:
            raise UsageError(f"Sample {index}, {(self._images / files[0][0]).parent}, has frames of several sizes.")
        pair = (torch.stack(images, 1), torch.stack(masks)) if self._clips else (images[0], masks[0])
        return self._transform(*pair)

    def _read(self, image_name: str, mask_name: str, index: int) -> Pair:
        image, mask = open_image(self._images / image_name, index), open_image(self._masks / mask_name, index)
        where = f"Sample {index}, {self._masks / mask_name},"
        if mask.size != image.size:
            raise UsageError(f"{where} is a mask of {mask.size} pixels for an image of {image.size}. Make them equal.")
        return image_to_tensor(image, self._channels, None), self._values.of_image(mask, self._alpha, where)


class MaskHDF5(Dataset[Pair]):
    """The masks' shape tells whether the inputs are images or clips, and where their channels are."""

    def __init__(
        self,
        path: str | Path,
        images: str = "images",
        masks: str = "masks",
        values: Mapping[Any, int] | None = None,
        transform: Any = None,
        root: str | Path | None = None,
    ) -> None:
        file = locate(path, root)
        self._images, self._masks = HDF5Array(file, images), HDF5Array(file, masks)
        check_same_length(str(self._images), len(self._images), repr(masks), len(self._masks))
        self._values, self._transform = MaskValues(values), build_paired_transform(transform)
        image, mask = self._images.shape[1:], self._masks.shape[1:]
        colours = (3,) if self._values.are_colours else ()
        if colours and mask[-1:] != colours:
            raise UsageError(f'"values" lists colours, but {self._masks} has no last axis of 3. List its numbers.')
        mask = mask[:-1] if colours else mask
        mask = tuple(side for axis, side in enumerate(mask) if side > 1 or 0 < axis < len(mask) - 1)
        self._mask_shape = mask + colours
        axes = [axis for axis in range(len(image)) if image[:axis] + image[axis + 1 :] == mask]
        if image != mask and len(axes) != 1:
            problem = "could have its channels on several axes" if axes else "is of another size than its mask"
            raise UsageError(
                f"Sample 0 of {self._images} {problem}: {image} against {mask}. An image should have its mask's "
                "shape, with at most one more axis for the channels."
            )
        self._channel_axis = None if image == mask else axes[0]

    def __len__(self) -> int:
        return len(self._images)

    def _source_files(self, chosen: Chosen) -> list[SourceFiles]:
        return [large_files(files_of(self._images, self._masks))]

    def __getitem__(self, index: int) -> Pair:
        stored, mask = self._images[index], self._masks[index].reshape(self._mask_shape)
        image = stored[None] if self._channel_axis is None else np.moveaxis(stored, self._channel_axis, 0)
        return self._transform(as_input(image), self._values.of_array(mask, f"Sample {index} of {self._masks}"))
