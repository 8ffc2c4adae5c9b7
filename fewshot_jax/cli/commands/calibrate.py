"""`fewshot calibrate`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from fewshot_jax.cli import galleries
from fewshot_jax.cli.galleries import OnGallery
from fewshot_jax.cli.parsing import parse
from fewshot_jax.errors import FewshotError


@dataclass(frozen=True)
class Calibrate(OnGallery):
    """Show a gallery more labelled images, to refine its confidence and `known` threshold."""

    folder: Annotated[Positional[Path | None], arg(metavar="FOLDER")] = None
    """A subfolder a class: at least five, of two or more images. They need not be enrolled."""
    reset: bool = False
    """Forget all earlier calibration first."""


def run(arguments: list[str]) -> None:
    given = parse(Calibrate, "calibrate", arguments)
    if not given.folder and not given.reset:
        raise FewshotError("Name a folder to calibrate on, or pass --reset.")
    steps = [None] * given.reset + [given.folder] * bool(given.folder)
    galleries.update(given, lambda gallery: [gallery.calibrate(step) for step in steps])
