"""What the commands on a gallery share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import Positional, arg

from fewshot_jax._runtime import terminal
from fewshot_jax.errors import FewshotError

if TYPE_CHECKING:
    from fewshot_jax.embedding.model import Model
    from fewshot_jax.gallery.gallery import Gallery


@dataclass(frozen=True)
class OnGallery:
    gallery: Annotated[Positional[Path], arg(metavar="GALLERY")]
    """The gallery file."""


def describe(path: object, gallery: Any) -> str:
    counts = f"{len(gallery.classes):,} classes, {len(gallery.labels):,} examples"
    return f"{path}: {counts}; made with {gallery.model_name}"


def update(given: OnGallery, change: Callable[[Any], object]) -> None:
    from fewshot_jax.gallery.gallery import Gallery

    if not given.gallery.exists():
        raise FewshotError(f"There is no gallery file at {given.gallery}.")
    with Gallery.updating(given.gallery) as gallery:
        change(gallery)
    terminal.note(describe(given.gallery, gallery))


def open_for_answers(path: Path, encoder: Path | None, precision: str) -> "Gallery | Model":
    """With `encoder`, refuse a gallery that another made."""
    from fewshot_jax._runtime import storage
    from fewshot_jax.embedding.model_file import for_galleries, load_model
    from fewshot_jax.gallery.gallery import Gallery

    if not path.is_dir() and storage.metadata(path).get("kind") != "model":
        return Gallery.load(path, encoder, precision=precision)
    model = load_model(path)
    if not model.is_classifier:
        raise FewshotError(
            f"{path} is a one-shot encoder, and has no classes. Give it some first: "
            f"fewshot enroll FOLDER --model {path} --out GALLERY"
        )
    if encoder:
        raise FewshotError(f"--model is for galleries; {path} is a classifier.")
    return for_galleries(model, precision)
