"""The pictures in a row: their sizes from their headers, and their pixels when those are due."""

from __future__ import annotations

import io
from typing import Any

_ORIENTATION = 0x0112  # the EXIF tag; from 5 on, a picture lies on its side


def pictures_in(value: Any) -> list[Any]:
    """A row's pictures, each as bytes or as a PIL image. Nothing that a row names is fetched."""
    found = value if isinstance(value, list) else [] if value is None else [value]
    found = [each.get("bytes") if isinstance(each, dict) else each for each in found]
    if not all(isinstance(each, bytes) or hasattr(each, "getbands") for each in found):
        raise TypeError(
            "it must hold bytes, dicts with bytes, or PIL images. A path or a URL is not followed: "
            f"read it with Map. It has {value!r:.80}"
        )
    return found


def size_of(picture: Any) -> tuple[int, int]:
    """The height and width that a picture has once it is upright. It is not decoded."""
    from PIL import Image

    image = _opened(picture)
    width, height = image.size
    # That of a PNG's own class would decode it, to look for a tag behind the pixels.
    is_on_its_side = Image.Image.getexif(image).get(_ORIENTATION) in (5, 6, 7, 8)
    is_turned_already = image.format == "TIFF"  # Pillow gives a TIFF's size as it is shown
    return (width, height) if is_on_its_side and not is_turned_already else (height, width)


def decoded(picture: Any, as_rgb: bool) -> Any:
    """A picture upright. A processor that converts it to RGB has its own way with transparency."""
    from PIL import ImageOps

    upright: Any = ImageOps.exif_transpose(_opened(picture))
    return upright.convert("RGB") if as_rgb else upright


def _opened(picture: Any) -> Any:
    from PIL import Image

    image = Image.open(io.BytesIO(picture)) if isinstance(picture, bytes) else picture
    if image.width * image.height > (Image.MAX_IMAGE_PIXELS or float("inf")):
        raise ValueError(
            f"it has {image.width:,} by {image.height:,} pixels, over Pillow's MAX_IMAGE_PIXELS"
        )
    return image
