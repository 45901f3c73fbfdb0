"""Scaling and converting a picture. This blocks, and importing it imports Pillow."""

import base64
import io
import math

import PIL.Image
import PIL.ImageOps

from midstream._core.media import Image, split_data_url

_READ = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_MOST_PIXELS = 89_000_000  # Decoding more takes most of a gigabyte.
_JPEG_QUALITY = 85
_SMALLEST_SIDE = 64


def fitted(image: Image, side: int, characters: int, formats: tuple[str, ...]) -> Image:
    """The picture within these limits. One that is within them, or that cannot be read, stays as it is."""
    media_type, data = split_data_url(image.url)
    try:
        with PIL.Image.open(io.BytesIO(base64.b64decode(data)), formats=_READ) as picture:
            kind = "JPEG" if picture.format == "MPO" else str(picture.format)  # Phones write MPO.
            is_animated = kind != "JPEG" and getattr(picture, "is_animated", False)
            if kind in formats and not is_animated and max(picture.size) <= side and len(data) <= characters:
                return image if media_type == f"image/{kind.lower()}" else _image(kind, data)
            picture.draft(None, (side, side))
            if picture.width * picture.height > _MOST_PIXELS:
                return image
            return _encoded(_upright(picture), "JPEG" if kind == "JPEG" else "PNG", side, characters)
    except Exception:  # Pillow raises many kinds for a damaged file, which is for the provider to judge.
        return image


def _upright(picture: PIL.Image.Image) -> PIL.Image.Image:
    """The first frame as it is meant to be seen, in a mode that scales smoothly."""
    PIL.ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I"):  # 16 bits, which a plain conversion would clip to white
        return picture.convert("I").point(lambda value: value / 256).convert("L")
    return picture.convert("RGBA" if picture.has_transparency_data else "RGB")


def _encoded(picture: PIL.Image.Image, kind: str, side: int, characters: int) -> Image:
    """PNG keeps text sharp. If that is too large, JPEG is tried before any more pixels are given up."""
    while True:
        picture.thumbnail((side, side))
        if kind == "JPEG" and picture.mode == "RGBA":
            white = PIL.Image.new("RGBA", picture.size, "white")
            picture = PIL.Image.alpha_composite(white, picture).convert("RGB")
        picture.save(file := io.BytesIO(), kind, quality=_JPEG_QUALITY)
        data = base64.b64encode(file.getbuffer()).decode()
        if len(data) <= characters or side <= _SMALLEST_SIDE:
            return _image(kind, data)
        if kind == "JPEG":
            side = int(max(picture.size) * 0.9 * math.sqrt(characters / len(data)))
        kind = "JPEG"


def _image(kind: str, data: str) -> Image:
    return Image(f"data:image/{kind.lower()};base64,{data}")
