"""From an image file's bytes to upright pixels, with Pillow's settings and registry left alone."""

import contextlib
import io
import os
import pickle
import subprocess
import sys
import threading
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from fewshot_jax.errors import FewshotError

MAX_PIXELS = 250_000_000  # Phone cameras reach 200 million.
# Only decoders that parse: Pillow hands some other formats, such as EPS, to outside programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jfif", ".jpe", ".bmp", ".tif", ".tiff", ".webp", ".gif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif", ".hif", ".avif"),
}
_PNG, _JPEG, _JPEG_END = b"\x89PNG\r\n\x1a\n", b"\xff\xd8", b"\xff\xd9"
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WARNING_FILTERS = threading.Lock()

Encoded = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]


def is_encoded(source: object) -> bool:
    """Whether this is a path, a file's content or an open file."""
    kinds = str | os.PathLike | bytes | bytearray | memoryview
    return isinstance(source, kinds) or hasattr(source, "read")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Pillow warns of metadata that we ignore. This is held for headers, never for pixels."""
    with _WARNING_FILTERS, warnings.catch_warnings(action="ignore"):
        yield


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """Decoders fail on damaged files with errors of every type."""
    try:
        yield
    except FewshotError:
        raise
    except Image.UnidentifiedImageError:
        raise FewshotError(
            "it is not a PNG, JPEG, HEIC, AVIF, BMP, TIFF, WebP, GIF or PPM image"
        ) from None
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        raise FewshotError(f"it cannot be read ({cause})") from error


def _stream(source: Any) -> IO[bytes]:
    """Pillow never gets a name: it would map the file, and scramble a TIFF that is turned."""
    if isinstance(source, str | os.PathLike):
        file = Path(source).open("rb")  # noqa: SIM115  (the caller closes it)
        if file.seekable():
            return file
        with file:
            return io.BytesIO(file.read())
    if isinstance(source, io.TextIOBase):
        raise FewshotError('it is open as text: open it with "rb"')
    if not hasattr(source, "read"):
        return io.BytesIO(source)
    if not (hasattr(source, "seekable") and source.seekable()):
        return io.BytesIO(source.read())
    position = source.tell()
    source.seek(0)
    content = source.read()
    source.seek(position)
    return io.BytesIO(content)


def _header(file: IO[bytes]) -> Image.Image:
    start = file.read(64)
    file.seek(0)
    if not start:
        raise FewshotError("the file is empty")
    image: Image.Image
    if start[4:8] == b"ftyp" and b"avif" not in start and b"avis" not in start:
        from pi_heif import HeifImageFile

        image = HeifImageFile(file)
    else:
        with _quietly():
            image = Image.open(file, formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise FewshotError(
            f"it has {image.width} × {image.height} pixels; the limit is {MAX_PIXELS:,}"
        )
    return image


def _without_png_extras(content: bytes) -> bytes:
    """Only the chunks that change the picture. Pillow refuses others that are large or damaged."""
    kept, start = [_PNG], len(_PNG)
    while start < len(content):
        end = start + 12 + int.from_bytes(content[start : start + 4])
        chunk, start = content[start:end], end
        sound = zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if chunk[4:5].isupper() or (chunk[4:8] in (b"tRNS", b"eXIf") and sound):
            kept.append(chunk)
    return b"".join(kept)


def _upright(image: Image.Image) -> Image.Image:
    image.load()  # This turns a TIFF, and takes its tag away.
    turn = None
    with contextlib.suppress(Exception), _quietly():  # Damaged EXIF leaves the pixels good.
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if image.format == "PPM" and image.mode == "I":  # These are 16 bits, held in 32.
        return image.convert("I;16")
    return image if turn is None else image.transpose(turn)


def _load(file: IO[bytes], size: int | None) -> Image.Image:
    image = _header(file)
    limit = Image.MAX_IMAGE_PIXELS
    if image.format == "AVIF" and limit and image.width * image.height > limit // 2:
        raise Image.DecompressionBombError  # Its decoder has a lower limit, and no such error.
    if size:
        image.draft(None, (size, size))
    return _upright(image)


def _without_end_marker(content: bytes, size: int | None) -> Image.Image | None:
    """A JPEG that stops short, as some phones' panoramas do, if all its pixels are there.

    They are, if it decodes to the same picture whatever is put after it.
    """
    # Given the marker, the decoder would paint missing rows grey. A progressive file needs it.
    end = _JPEG_END if _header(io.BytesIO(content)).info.get("progressive") else b""
    first, second = (_load(io.BytesIO(content + 64 * byte + end), size) for byte in (b"\0", b"Z"))
    return first if first.tobytes() == second.tobytes() else None


def _load_file(file: IO[bytes], size: int | None) -> Image.Image:
    """`_load`, also for files whose pixels are sound, but which Pillow refuses."""
    try:
        return _load(file, size)
    except FewshotError:
        raise
    except Exception as error:
        file.seek(0)
        content = file.read()
        if isinstance(error, Image.DecompressionBombError):
            return _in_another_process(content, size)
        if content.startswith(_PNG) and (bare := _without_png_extras(content)) != content:
            return _load_file(io.BytesIO(bare), size)
        if content.startswith(_JPEG):
            with contextlib.suppress(OSError):
                if image := _without_end_marker(content, size):
                    return image
        raise


def _in_another_process(content: bytes, size: int | None) -> Image.Image:
    """Pillow's pixel limit is below a phone camera's, and can only be set for a whole process.

    The JPEG, TIFF and AVIF plugins check it themselves, so calling them directly is no way round.
    """
    done = subprocess.run(
        [sys.executable, "-P", "-c", f"import {__name__} as it; it._decode_stdin({size})"],
        input=content,
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUTF8": "1"},
    )
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise FewshotError(last_line or f"its decoder stopped with status {done.returncode}")
    return pickle.loads(done.stdout)


def _decode_stdin(size: int | None) -> None:
    Image.MAX_IMAGE_PIXELS = None
    try:
        pickle.dump(read(sys.stdin.buffer.read(), size), sys.stdout.buffer)
    except FewshotError as error:
        sys.exit(str(error))


def _opaque(image: Image.Image) -> Image.Image:
    """The image on a plain grey background, chosen by the median grey of what is drawn."""
    image = image.convert("RGBA")
    alpha = image.getchannel("A")
    levels = np.array(image.convert("L").histogram(alpha))
    drawn = np.searchsorted(levels.cumsum(), levels.sum() / 2)
    # Mostly clear: what is drawn is ink, and needs paper that contrasts. Otherwise it is the paper.
    clear = levels.sum() < 0.6 * image.width * image.height
    contrasting = 255 if drawn < 200 else 0
    paper = Image.new("RGB", image.size, (contrasting if clear else int(drawn),) * 3)
    paper.paste(image, mask=alpha)
    return paper


def flattened(image: Image.Image) -> Image.Image:
    """Opaque 8-bit grey or RGB; deeper grey stays as it is."""
    if image.mode.startswith(("I", "F")):
        return image
    if image.mode == "LAB":
        image = image.getchannel("L")
    if image.has_transparency_data:
        image = _opaque(image)
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


def read(source: Encoded | Image.Image, size: int | None = None) -> Image.Image:
    """Upright and `flattened`. Given `size`, a JPEG may come reduced, but not below that."""
    with _explained():
        if isinstance(source, Image.Image):
            # Pillow would scramble a turned TIFF that it has yet to load, so we read the file.
            name, unloaded = getattr(source, "filename", ""), getattr(source, "tile", ())
            if not (source.format == "TIFF" and name and unloaded and source.tell() == 0):
                return flattened(_upright(source))
            source = name
        with _stream(source) as file:
            return flattened(_load_file(file, size))


def jpeg_scans(path: Path) -> tuple[int, bytes] | None:
    """A JPEG's pixel count, and what follows its metadata, without decoding. Otherwise None."""
    with _explained(), _stream(path) as file:
        if file.read(2) != _JPEG:
            return None
        file.seek(0)
        with contextlib.suppress(Image.DecompressionBombError):
            image = _header(file)  # This leaves the file at the first scan.
            return image.width * image.height, file.read()
    return None
