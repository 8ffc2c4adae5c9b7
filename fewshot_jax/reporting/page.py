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
from fewshot_jax.data.images import photos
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
    if isinstance(picture, np.ndarray):
        buffer = io.BytesIO()
        Image.fromarray(photos.shown(picture).squeeze()).save(buffer, "PNG")
        picture = buffer.getvalue()
    return "data:image/png;base64," + base64.b64encode(picture).decode()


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


def write_page(path: Path, title: str, notes: Sequence[str], sections: Sequence[Section]) -> None:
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
    storage.write_atomically(path, page.encode())
