"""Decoding an image file."""

import io
from pathlib import Path
from typing import Any, BinaryIO

from framework.data.datasets.short_jpeg import complete_jpeg
from framework.errors import UsageError, import_extra

NO_AVIF = 'This Pillow cannot read AVIF. Run: pip install "pillow>=11.3", or convert the images to PNG or JPEG.'


def readable_suffixes() -> dict[str, str]:
    """The formats by suffix that Pillow can open, with any plugins that the program has registered."""
    pil = import_extra("PIL.Image", "pillow", "Reading images")
    pil.init()
    return {suffix: name for suffix, name in pil.registered_extensions().items() if name in pil.OPEN}


def decode_image(source: Path | BinaryIO, what: str) -> Any:
    """A loaded PIL image, turned upright as a viewer would show it. `what` is the subject of an error's sentence."""
    pil = import_extra("PIL.Image", "pillow", "Reading images")
    data = b""
    try:
        data = source.read_bytes() if isinstance(source, Path) else source.read()
        try:
            return _decode(data, what)
        except OSError:
            if (completed := complete_jpeg(data)) is None:
                raise
            return _decode(completed, what)
    except pil.UnidentifiedImageError:
        if data[4:11] == b"ftypavi" and ".avif" not in readable_suffixes():
            raise UsageError(f"{what} is an AVIF image. {NO_AVIF}") from None
        cause = "Pillow does not know its format" if data else "it is empty"
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, pil.DecompressionBombError) as error:
        cause = str(error)
    raise UsageError(f"{what} is not a readable image ({cause}). Replace or remove it.")


def _decode(data: bytes, what: str) -> Any:
    from PIL import Image, ImageOps

    with Image.open(io.BytesIO(data)) as image:
        if image.format == "TIFF" and (pages := getattr(image, "n_frames", 1)) > 1:
            raise UsageError(f"{what} is a stack of {pages} pages. Save a file for each.")
        upright = ImageOps.exif_transpose(image)
        upright.format = image.format
        return upright


def upright_size(path: Path) -> tuple[int, int]:
    """The width and height that `decode_image` would give, from the file's header."""
    pil = import_extra("PIL.Image", "pillow", "Reading images")
    with pil.open(path) as image:
        if image.format == "TIFF":  # whether its size allows for the rotation depends on Pillow's version
            return decode_image(path, str(path)).size  # type: ignore[no-any-return]
        is_on_its_side = image.getexif().get(0x0112) in (5, 6, 7, 8)
        return (image.height, image.width) if is_on_its_side else (image.width, image.height)
