"""Framing a photograph for a pretrained backbone."""

import io

import numpy as np
from PIL import Image, ImageOps

from fewshot_jax.data.settings import Preprocessing

CENTRE = 0.875  # The share of the short side that the "photo" framing keeps.
_MIRROR, _QUARTER_TURN = Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.ROTATE_90
CROPS = 4
# For each framing: a square's share of the short side, its place across and down, and a turn.
_CROPS = {
    "whole": (
        (0.75, 0, 0, None),
        (0.75, 1, 1, _MIRROR),
        (0.6, 0.5, 0.5, None),
        (1, 0.5, 0.5, _MIRROR),
    ),
    "photo": (
        (0.7, 0, 0, None),
        (0.7, 1, 0, _MIRROR),
        (0.5, 0.5, 0.5, None),
        (0.85, 0.5, 0.5, _QUARTER_TURN),
    ),
}
THUMBNAIL_BYTES = 2500


def _crop(image: Image.Image, size: int, share: float, across: float, down: float) -> Image.Image:
    side = share * min(image.size)
    left, top = across * (image.width - side), down * (image.height - side)
    box = left, top, min(left + side, image.width), min(top + side, image.height)
    return image.resize((size, size), Image.Resampling.BICUBIC, box).convert("RGB")


def _backdrop(image: Image.Image) -> object:
    """The one colour of all four corners, as round a logo or a product shot; otherwise None."""
    corners = {image.getpixel((x, y)) for x in (0, -1) for y in (0, -1)}
    return corners.pop() if len(corners) == 1 else None


def whole(image: Image.Image, size: int) -> np.ndarray:
    """All of the picture, squeezed to a square."""
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC).convert("RGB"))


def centred(image: Image.Image, size: int) -> np.ndarray:
    """The framing of older files: the middle square, or all of an image on a plain backdrop."""
    if (colour := _backdrop(image)) is None:
        return np.asarray(_crop(image, size, CENTRE, 0.5, 0.5))
    if max(image.size) > size * min(image.size):  # Or its short side would round to nothing.
        image = image.resize((size, size))
    return np.asarray(ImageOps.pad(image, (size, size), color=colour).convert("RGB"))  # type: ignore[arg-type]


def crops(image: Image.Image, style: Preprocessing) -> np.ndarray:
    """(CROPS, size, size, 3): parts of a picture, which show how its class's pictures may vary."""
    parts = ((_crop(image, style.size, *place), turn) for *place, turn in _CROPS[style.framing])
    return np.array([part if turn is None else part.transpose(turn) for part, turn in parts])


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    """The best small JPEG that fits a row of `THUMBNAIL_BYTES`."""
    for side, quality in ((84, 60), (84, 35), (56, 35), (32, 20)):
        small = Image.fromarray(pixels).resize((side, side), reducing_gap=1)
        small.save(file := io.BytesIO(), "JPEG", quality=quality, optimize=True)
        if file.tell() <= THUMBNAIL_BYTES:
            break
    return np.frombuffer(file.getvalue().ljust(THUMBNAIL_BYTES, b"\0"), np.uint8)


def small(pixels: np.ndarray) -> np.ndarray:
    """What a page keeps of a prepared image."""
    return thumbnail(pixels) if pixels.shape[2] == 3 and len(pixels) > 128 else pixels.copy()


def shown(stored: np.ndarray) -> np.ndarray:
    """The pixels of a `thumbnail`, or of an image that is pixels already."""
    return stored if stored.ndim > 1 else np.asarray(Image.open(io.BytesIO(stored.tobytes())))
