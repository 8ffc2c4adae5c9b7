"""What the commands on a gallery share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import Positional, arg

from fewshot_jax._runtime import terminal
from fewshot_jax.errors import FewshotError


@dataclass(frozen=True)
class OnGallery:
    gallery: Annotated[Positional[Path], arg(metavar="GALLERY")]
    """The gallery file."""


def describe(path: object, gallery: Any) -> str:
    counts = f"{len(gallery.classes):,} classes, {len(gallery.labels):,} examples"
    return f"{path}: {counts}; made with {gallery.model_name}"


def update(given: OnGallery, change: Callable[[Any], object]) -> None:
    from fewshot_jax.inference.galleries.gallery import Gallery

    if not given.gallery.exists():
        raise FewshotError(f"There is no gallery file at {given.gallery}.")
    with Gallery.updating(given.gallery) as gallery:
        change(gallery)
    terminal.note(describe(given.gallery, gallery))
