"""`fewshot list`"""

from dataclasses import dataclass

from fewshot_jax.cli import galleries
from fewshot_jax.cli.galleries import OnGallery
from fewshot_jax.cli.parsing import parse
from fewshot_jax.reporting import tables


@dataclass(frozen=True)
class List(OnGallery):
    """Show a gallery's classes."""

    examples: bool = False
    """Show each example's name instead."""


def run(arguments: list[str]) -> None:
    given = parse(List, "list", arguments)
    from fewshot_jax.gallery.gallery import Gallery

    gallery = Gallery.load(given.gallery)
    header, rows = ["class", "examples"], [list(map(str, row)) for row in gallery.classes.items()]
    if given.examples:
        header, rows = ["example"], [[name] for name in sorted(gallery.names)]
    tables.Table(galleries.describe(given.gallery, gallery), header, rows).print()
