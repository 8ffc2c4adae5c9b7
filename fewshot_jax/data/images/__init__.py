"""From users' files and arrays to an encoder's uint8 input."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fewshot_jax._runtime import cores
from fewshot_jax.data.images import decoding, ink, levels, photos
from fewshot_jax.data.images.folders import image_files
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.errors import FewshotError

_DECODED_SIDE = 1024
_BATCH, _ONE = "(n, height, width[, channels])", "(height, width[, channels])"

ImageLike = decoding.Encoded | np.ndarray | Image.Image


def stored_values(source: ImageLike) -> np.ndarray:
    """An image's values on their own scale; a large photograph's at fewer points."""
    if isinstance(source, np.ndarray):
        return source
    image = decoding.read(source, _DECODED_SIDE)
    step = max(min(image.size) // _DECODED_SIDE, 1)
    return np.asarray(image.reduce(step) if image.mode in ("L", "RGB") else image)


def _from_values(values: np.ndarray, white: float | None, drawing: bool) -> Image.Image:
    values = levels.eight_bit(values[None], white or levels.own_white(values, drawing))[0]
    return decoding.flattened(
        Image.fromarray(values[..., 0] if values.shape[2:] == (1,) else values)
    )


def decode(
    source: ImageLike, size: int = _DECODED_SIDE, white: float | None = None, drawing: bool = False
) -> Image.Image:
    """An upright 8-bit grey or RGB image, cheaply reduced where it is far above `size` pixels.

    `white` is the stored value that is white in the image's data set, if that is not 8-bit.
    """
    if isinstance(source, np.ndarray):
        image = _from_values(source, white, drawing)
    else:
        image = decoding.read(source, size)
        if image.mode not in ("L", "RGB") or white or (drawing and _is_mask(image)):
            image = _from_values(np.asarray(image), white, drawing)
    return image.reduce(factor) if (factor := min(image.size) // size) > 1 else image


def _is_mask(image: Image.Image) -> bool:
    """Whether it holds only 0 and 1. One corner settles that for most images."""
    return image.mode == "L" and image.getpixel((0, 0)) in (0, 1) and image.getextrema()[1] == 1


def resized(
    source: ImageLike, height: int, width: int, channels: int, white: float | None = None
) -> np.ndarray:
    image = decode(source, 4 * max(height, width), white).convert("L" if channels == 1 else "RGB")
    return np.atleast_3d(np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)))


def prepare_one(source: ImageLike, preprocessing: Preprocessing) -> np.ndarray:
    """(size, size, channels) uint8. The error, if any, gives the cause without the name."""
    size, framing, white = preprocessing.size, preprocessing.framing, preprocessing.white
    if framing == "pixels":
        return resized(source, size, size, preprocessing.channels, white)
    if framing == "whole":
        return photos.whole(decode_photo(source, preprocessing), size)
    if framing == "photo":
        return photos.centred(decode_photo(source, preprocessing), size)
    return redrawn(decode_ink(source, white), preprocessing)


def decode_photo(source: ImageLike, preprocessing: Preprocessing) -> Image.Image:
    return decode(source, preprocessing.size * 8 // 7, preprocessing.white)


def decode_ink(source: ImageLike, white: float | None = None) -> np.ndarray:
    return ink.in_grey(decode(source, white=white, drawing=True))


def redrawn(grey: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """The ink of a grey image, drawn again in one pen, or in MNIST's style unless it has that."""
    size, framing = preprocessing.size, preprocessing.framing
    if framing == "strokes":
        return ink.as_strokes(*ink.centre_lines(grey), size)[..., None]
    if grey.shape == (size, size):
        for candidate in (grey, 255 - grey):
            if ink.in_digit_style(candidate[None])[0]:
                return candidate[..., None]
    return ink.as_digit(*ink.centre_lines(grey), size)[..., None]


def as_sequence(images: Any, lenient: bool = False) -> Sequence[ImageLike] | np.ndarray:
    """Check a caller's images: an array (n, h, w[, c]), or files, Pillow images or such arrays.

    If `lenient`, a list's items are left to be checked one at a time.
    """
    if isinstance(images, str | os.PathLike):
        return list(image_files(Path(images)))
    if _is_one(images):
        return [images]
    if hasattr(images, "shape") and images.dtype.kind not in "OU":
        return _checked_array(np.asarray(images), _BATCH)
    items = [item if _is_one(item) else np.asarray(item) for item in images]
    return [item if lenient or _is_one(item) else _checked_array(item, _ONE) for item in items]


def are_files(given: Any) -> bool:
    """Whether this is a folder, or files or Pillow images, rather than arrays."""
    return _is_one(given[0] if isinstance(given, list | tuple) and given else given)


def is_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


def _is_one(item: object) -> bool:
    return isinstance(item, Image.Image) or decoding.is_encoded(item)


def _unusable(array: np.ndarray, expected: str) -> FewshotError:
    return FewshotError(
        f"Images must be uint8 of shape {expected}, not {array.dtype} of shape {array.shape}."
    )


def _checked_array(array: np.ndarray, expected: str) -> np.ndarray:
    shape = array.shape[1:] if expected == _BATCH else array.shape
    # A side of four or fewer would be channels: one colour image given where a batch is due.
    grey = len(shape) == 2 and min(shape) > 4
    with_channels = len(shape) == 3 and min(shape) > 0 and shape[2] <= 4
    if array.dtype.kind not in "biuf" or not (grey or with_channels):
        raise _unusable(array, expected)
    return array


@contextlib.contextmanager
def naming(source: ImageLike, number: object = "") -> Iterator[None]:
    """Put the file's name, or the image's number, before the cause of an error."""
    try:
        yield
    except FewshotError as error:
        name = source if isinstance(source, os.PathLike) else getattr(source, "name", source)
        name = name if isinstance(name, str | os.PathLike) else f"Image {number}"
        raise FewshotError(f"{name}: {str(error).removesuffix('.')}.") from error


def require_scale(images: Sequence[ImageLike] | np.ndarray, white: float | None) -> None:
    """Refuse arrays that are not uint8, unless `white` says how to scale them."""
    for array in [images] if isinstance(images, np.ndarray) else images:
        if isinstance(array, np.ndarray) and array.dtype != np.uint8 and not white:
            raise _unusable(array, _BATCH if array is images else _ONE)


def _attempt[Result](
    function: Callable[[Any], Result], numbered: tuple[Any, Any]
) -> Result | FewshotError:
    try:
        with naming(*numbered):
            return function(numbered[0])
    except FewshotError as error:
        return error


def attempts[Result](
    function: Callable[[Any], Result], items: Any, threads: bool, numbers: Any = None
) -> Iterator[Result | FewshotError]:
    """`function` of each image in turn, or the error that names it. Other cores work ahead."""
    numbered = list(zip(items, range(len(items)) if numbers is None else numbers, strict=True))
    if all(is_path(item) or isinstance(item, np.ndarray | bytes) for item in items):
        return cores.each(partial(_attempt, function), numbered, threads)
    # An open file or a Pillow image may be given twice, and cannot be read twice at once.
    return map(partial(_attempt, function), numbered)


def unless_failed[Result](results: Iterable[Result | FewshotError]) -> Iterator[Result]:
    for result in results:
        if isinstance(result, FewshotError):
            raise result
        yield result


def prepare(images: Any, preprocessing: Preprocessing, numbers: Any = None) -> np.ndarray:
    """(n, size, size, channels) uint8. Errors name the file, or the image's entry in `numbers`."""
    images, white = as_sequence(images), preprocessing.white
    require_scale(images, white)
    shape = (len(images), preprocessing.size, preprocessing.size, preprocessing.channels)
    prepared, todo = np.empty(shape, np.uint8), np.arange(len(images))
    # An array of the right shape skips the work on each image, or most of it.
    if isinstance(images, np.ndarray) and (*images.shape, 1)[:4] == shape:
        if preprocessing.framing == "pixels":
            return levels.eight_bit(images, white).reshape(shape)
        if preprocessing.framing == "digits":
            prepared[:] = levels.eight_bit(images, white).reshape(shape)
            todo = np.flatnonzero(~ink.in_digit_style(prepared[..., 0]))
    rest = [images[index] for index in todo]
    names = todo if numbers is None else [numbers[index] for index in todo]
    work = partial(prepare_one, preprocessing=preprocessing)
    results = attempts(work, rest, preprocessing.reads_photographs, names)
    for index, pixels in zip(todo, unless_failed(results), strict=True):
        prepared[index] = pixels
    return prepared
