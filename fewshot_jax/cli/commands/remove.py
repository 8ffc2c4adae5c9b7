"""`fewshot remove`"""

from dataclasses import dataclass
from typing import Annotated

from tyro.conf import Positional, arg

from fewshot_jax.cli import galleries
from fewshot_jax.cli.galleries import OnGallery
from fewshot_jax.cli.parsing import parse
from fewshot_jax.errors import FewshotError


@dataclass(frozen=True)
class Remove(OnGallery):
    """Remove classes or single examples from a gallery."""

    names: Annotated[Positional[list[str]], arg(metavar="NAME...")]
    """Of classes or examples, as `fewshot list` and `fewshot audit` show them."""


def run(arguments: list[str]) -> None:
    given = parse(Remove, "remove", arguments)
    if not given.names:
        raise FewshotError("Name at least one class or example to remove.")
    galleries.update(given, lambda gallery: gallery.remove(*given.names))
