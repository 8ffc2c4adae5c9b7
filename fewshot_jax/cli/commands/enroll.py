"""`fewshot enroll`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from fewshot_jax._runtime import terminal
from fewshot_jax.cli import galleries
from fewshot_jax.cli.parsing import parse


@dataclass(frozen=True)
class Enroll:
    """Start a gallery, or add classes and examples to one."""

    folder: Annotated[Positional[Path], arg(metavar="FOLDER")]
    """A subfolder a class, or loose files named for their class."""
    out: Annotated[Path, arg(metavar="GALLERY")]
    """The gallery file."""
    model: Path | None = None
    """A model file, a run's folder, a hub id or `shipped`; by default chosen from the images."""


def run(arguments: list[str]) -> None:
    given = parse(Enroll, "enroll", arguments)
    from fewshot_jax.gallery.gallery import Gallery

    with Gallery.updating(given.out, given.model) as gallery:
        gallery.add_folder(given.folder)
    terminal.note(galleries.describe(given.out, gallery))
