"""From users' files and arrays to an encoder's uint8 input."""

import contextlib
import os
import threading
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from fewshot_jax.data import ink
from fewshot_jax.errors import FewshotError
from fewshot_jax.settings import Preprocessing

MAX_PIXELS = 250_000_000  # Phone cameras reach 200 million.
_DECODED_SIDE = 1024
_PILLOW_SETTINGS = threading.Lock()
# Only decoders that parse: Pillow hands some other formats, such as EPS, to outside programs.
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jfif", ".jpe", ".bmp", ".tif", ".tiff", ".webp", ".gif"),
    *(".pbm", ".pgm", ".ppm"),
    *(".heic", ".heif", ".avif"),  # Unreadable here, but to be named and not passed over.
}
_LITTER = {"__macosx", "$recycle.bin", "system volume information", "@eadir", "__pycache__"}

ImageLike = str | os.PathLike[str] | np.ndarray | Image.Image


def normal_name(name: str) -> str:
    """One spelling for names that look the same: macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name)


def entries(folder: Path) -> list[Path]:
    """A folder's subfolders and image files, in order, without what operating systems leave."""
    return [
        path
        for path in sorted(folder.iterdir())
        if not path.name.startswith(".")
        and path.name.lower() not in _LITTER
        and (path.suffix.lower() in _SUFFIXES or path.is_dir())
    ]


def image_files(path: Path, parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """`path` itself, or the images anywhere below it."""
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in parents:  # A link may lead back up the tree.
        for entry in entries(path):
            yield from image_files(entry, parents | {real})


def labelled_files(folder: Path) -> list[tuple[Path, str]]:
    """Each image with its class: the name of its subfolder, or of the file if it lies loose."""
    if not folder.is_dir():
        raise FewshotError(f"{folder} is not a folder.")
    files = []
    for entry in entries(folder):
        name = normal_name(entry.name if entry.is_dir() else entry.stem)
        found = [(file, name) for file in image_files(entry)]
        if not found:
            raise FewshotError(f"{entry} holds no images. Add one to it, or remove it.")
        files += found
    if not files:
        raise FewshotError(f"{folder} holds no images. It needs a subfolder or a file a class.")
    return files


@contextlib.contextmanager
def _without_pillows_limit() -> Iterator[None]:
    """Pillow's pixel limit is below a phone camera's, and can only be set for the whole process."""
    with _PILLOW_SETTINGS, warnings.catch_warnings(action="ignore"):
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _open(path: str | os.PathLike[str], size: int) -> Image.Image:
    if Path(path).stat().st_size == 0:
        raise FewshotError("the file is empty")
    with _without_pillows_limit(), Image.open(path, formats=_FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise FewshotError(
                f"it has {image.width} × {image.height} pixels; the limit is {MAX_PIXELS:,}"
            )
        image.draft(None, (size, size))
        image.load()
        return image


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep images where it should scale them."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    top = next((top for top in (1, 255, 4095, 65535) if values.max() <= top), values.max())
    return Image.fromarray(np.round(values.clip(0) * (255 / top)).astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    image = image.convert("RGBA")
    alpha = image.getchannel("A")
    levels = np.array(image.convert("L").histogram(alpha))
    drawn = np.searchsorted(levels.cumsum(), levels.sum() / 2)
    # Mostly clear: what is drawn is ink, and needs paper that contrasts. Otherwise it is the paper.
    clear = levels.sum() < 0.6 * image.width * image.height
    paper = Image.new("RGB", image.size, (255 * int(drawn < 200) if clear else int(drawn),) * 3)
    paper.paste(image, mask=alpha)
    return paper


def decode(source: ImageLike, size: int = _DECODED_SIDE) -> Image.Image:
    """An upright 8-bit grey or RGB image, cheaply reduced where it is far above `size` pixels."""
    try:
        if isinstance(source, np.ndarray):
            image = Image.fromarray(source[..., 0] if source.shape[2:] == (1,) else source)
        else:
            image = source if isinstance(source, Image.Image) else _open(source, size)
            if image.getexif():
                image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):
            image = _eight_bit(image)
        if image.mode == "LAB":
            image = image.getchannel("L")
        if image.has_transparency_data:
            image = _opaque(image)
        image = image.convert("L" if image.mode in ("1", "L") else "RGB")
    except Image.UnidentifiedImageError:
        raise FewshotError("it is not a PNG, JPEG, BMP, TIFF, WebP, GIF or PPM image") from None
    except FewshotError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        cause = getattr(error, "strerror", None) or error
        raise FewshotError(f"it cannot be read ({cause})") from error
    return image.reduce(factor) if (factor := min(image.size) // size) > 1 else image


def ink_in_grey(image: Image.Image) -> np.ndarray:
    """Brightness; or one colour channel, where ink and paper differ in little but colour."""
    if image.mode == "L":
        return np.asarray(image)
    bands = [np.asarray(band) for band in (image.convert("L"), *image.split())]
    return bands[np.argmax([np.ptp(band) for band in bands] * np.array([3, 1, 1, 1]))]


def prepare_one(source: ImageLike, preprocessing: Preprocessing) -> np.ndarray:
    """(size, size, channels) uint8. The error, if any, gives the cause without the name."""
    size, framing = preprocessing.size, preprocessing.framing
    if framing == "pixels":
        image = decode(source, 4 * size).convert("L" if preprocessing.channels == 1 else "RGB")
        image = image.resize((size, size), Image.Resampling.BILINEAR)
        return np.asarray(image).reshape(size, size, -1)
    grey = ink_in_grey(decode(source))
    if framing == "strokes":
        return ink.as_strokes(grey, size)[..., None]
    if grey.shape == (size, size):
        for candidate in (grey, 255 - grey):
            if ink.in_digit_style(candidate[None])[0]:
                return candidate[..., None]
    return ink.as_digit(grey, size)[..., None]


def as_sequence(images: Any) -> Sequence[ImageLike] | np.ndarray:
    """Check a caller's images: a uint8 array (n, h, w[, c]), or paths, images or such arrays."""
    if isinstance(images, str | os.PathLike):
        return list(image_files(Path(images)))
    if isinstance(images, Image.Image):
        return [images]
    if hasattr(images, "shape") and images.dtype.kind not in "OU":
        return _checked_array(np.asarray(images), "(n, height, width[, channels])", 1)
    return [
        item
        if isinstance(item, str | os.PathLike | Image.Image)
        else _checked_array(np.asarray(item), "(height, width[, channels])", 0)
        for item in images
    ]


def _checked_array(array: np.ndarray, expected: str, batch_axes: int) -> np.ndarray:
    shape = array.shape[batch_axes:]
    # A last axis this short is channels: one colour image given where a batch is due.
    shaped = len(shape) in (2, 3) and min(shape[:2]) > 4 - 4 * (len(shape) == 3)
    if array.dtype != np.uint8 or not shaped or shape[2:] not in ((), (1,), (2,), (3,), (4,)):
        raise FewshotError(
            f"Images must be uint8 of shape {expected}, not {array.dtype} of shape {array.shape}."
        )
    return array


@contextlib.contextmanager
def naming(source: ImageLike, number: object = "") -> Iterator[None]:
    """Put the file's name, or the image's number, before the cause of an error."""
    try:
        yield
    except FewshotError as error:
        name = source if isinstance(source, str | os.PathLike) else f"Image {number}"
        raise FewshotError(f"{name}: {error}.") from error


def prepare(images: Any, preprocessing: Preprocessing, numbers: Any = None) -> np.ndarray:
    """(n, size, size, channels) uint8. Errors name the file, or the image's entry in `numbers`."""
    images = as_sequence(images)
    shape = (len(images), preprocessing.size, preprocessing.size, preprocessing.channels)
    prepared, todo = np.empty(shape, np.uint8), np.arange(len(images))
    if isinstance(images, np.ndarray) and np.atleast_3d(images[:1].sum(0)).shape == shape[1:]:
        if preprocessing.framing == "pixels":
            return images.reshape(shape)
        if preprocessing.framing == "digits":
            prepared[:] = images.reshape(shape)
            todo = np.flatnonzero(~ink.in_digit_style(prepared[..., 0]))
    for index in todo:
        with naming(images[index], index if numbers is None else numbers[index]):
            prepared[index] = prepare_one(images[index], preprocessing)
    return prepared
