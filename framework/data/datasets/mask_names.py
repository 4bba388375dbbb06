"""Which mask belongs to which image."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from framework.data.datasets.image_files import USUAL_SUFFIXES, suffix_of

_WORD = r"(?:masks?|labels?|seg|segmentation|gt|annotation)"
_MARKED = [re.compile(form, re.IGNORECASE) for form in (rf"(.+)[-_. ]{_WORD}", rf"{_WORD}[-_. ](.+)")]


def masks_by_image(images: Sequence[str], masks: Sequence[str], ending: str | None) -> dict[str, list[str]]:
    """For `a.jpg`, the masks called `a`, or else `a_mask`, `mask_a`, `a.jpg` and the like. With `ending`, only that."""
    stems = {_stem(image) for image in images}
    exact, marked = defaultdict[PurePath, list[str]](list), defaultdict[PurePath, list[str]](list)
    for mask in masks:
        if ending is None:
            exact[_stem(mask)].append(mask)
        if (ending is not None or _stem(mask) not in stems) and (stem := _unmarked(mask, ending)):
            marked[stem].append(mask)
    return {image: _usual(exact[_stem(image)] or marked[_stem(image)] or exact[PurePath(image)]) for image in images}


def split_shared_folder(names: Sequence[str], ending: str | None) -> tuple[list[str], list[str]]:
    """The images and the masks, where they lie side by side."""
    masks = {name for name in names if _unmarked(name, ending)}
    return [name for name in names if name not in masks], [name for name in names if name in masks or not masks]


def _stem(name: str) -> PurePath:
    return PurePath(name).with_suffix("")


def _unmarked(mask: str, ending: str | None) -> PurePath | None:
    stem = _stem(mask)
    for form in _MARKED if ending is None else [re.compile(f"(.+){re.escape(ending)}")]:
        if match := form.fullmatch(stem.name):
            return stem.parent / match[1]
    return None


def _usual(masks: list[str]) -> list[str]:
    """A painter's a.psd may lie beside the a.png that was exported from it."""
    return [mask for mask in masks if suffix_of(mask) in USUAL_SUFFIXES] or masks
