"""`fewshot export`"""

from dataclasses import dataclass
from pathlib import Path

from fewshot_jax._runtime import terminal
from fewshot_jax.cli.parsing import parse
from fewshot_jax.errors import FewshotError


@dataclass(frozen=True)
class Export:
    """Write an encoder as a jax.export file, which runs without this package."""

    out: Path
    """The file to write."""
    model: Path | None = None
    """A model file or a run's folder; by default the shipped encoder."""


def run(arguments: list[str]) -> None:
    given = parse(Export, "export", arguments)
    if given.out.exists():
        raise FewshotError(f"{given.out} exists already. Choose another --out.")
    from fewshot_jax.inference.loading import load_model

    load_model(given.model).export(given.out)
    terminal.note(f"Wrote {given.out}")
