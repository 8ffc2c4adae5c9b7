"""A self-contained HTML page from a list of sections. Every text is escaped."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from fewshot_jax._runtime import storage
from fewshot_jax._runtime.terminal import printable
from fewshot_jax.errors import FewshotError
from fewshot_jax.reporting.tables import Table


class Plot(NamedTuple):
    title: str
    png: bytes


class Tile(NamedTuple):
    image: np.ndarray  # uint8 (height, width, channels)
    caption: str
    mark: str = ""  # "query", "right" or "wrong"


class Pictures(NamedTuple):
    title: str
    groups: list[list[Tile]]
    note: str = ""


class Confusion(NamedTuple):
    title: str
    names: list[str]
    counts: list[list[int]]
    note: str


Section = Table | Plot | Pictures | Confusion


def _data_url(picture: bytes | np.ndarray) -> str:
    """Of a PNG file, of pixels, or of a `photos.thumbnail`, which is a padded JPEG file."""
    kind = "png"
    if isinstance(picture, np.ndarray) and picture.ndim == 1:
        kind, picture = "jpeg", picture.tobytes().rstrip(b"\0")
    elif isinstance(picture, np.ndarray):
        Image.fromarray(picture.squeeze()).save(buffer := io.BytesIO(), "PNG")
        picture = buffer.getvalue()
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"


def require_free(path: Path, title: str) -> None:
    """Refuse to write over anything but an earlier page whose title starts so."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise FewshotError(f"--sheet writes a web page: name it .html, not {path.name}.")
    if path.exists():
        with path.open("rb") as file:
            if f"<title>{title}".encode() not in file.read(300):
                raise FewshotError(
                    f"{path} exists, and is no earlier sheet. Choose another --sheet."
                )


def rendered(title: str, notes: Sequence[str], sections: Sequence[Section]) -> bytes:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fewshot_jax", "reporting"),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"data_url": _data_url, "text": printable}
    kinds = [(type(section).__name__, section) for section in sections]
    page = environment.get_template("page.html").render(title=title, notes=notes, sections=kinds)
    return page.encode()


def write_page(path: Path, title: str, notes: Sequence[str], sections: Sequence[Section]) -> None:
    storage.write_atomically(path, rendered(title, notes, sections))
