"""`fewshot audit`"""

from dataclasses import dataclass
from pathlib import Path

from fewshot_jax.cli.galleries import OnGallery
from fewshot_jax.cli.parsing import parse


@dataclass(frozen=True)
class Audit(OnGallery):
    """Test each example against the others, and list what looks wrong."""

    sheet: Path | None = None
    """Also write an .html page, with the pictures."""
    rows: int = 20
    """The most rows in each printed table."""


def run(arguments: list[str]) -> None:
    given = parse(Audit, "audit", arguments)
    from fewshot_jax.gallery.gallery import Gallery
    from fewshot_jax.reporting import audit as report
    from fewshot_jax.reporting import page

    if given.sheet:
        page.require_free(given.sheet, report.TITLE)
    gallery = Gallery.load(given.gallery)
    found = gallery.audit()
    print(report.summary(found), end="\n\n", flush=True)
    for table in report.tables(found, max(given.rows, 0)):
        table.print()
    if given.sheet:
        report.write(given.sheet, given.gallery.name, found, gallery.names)
