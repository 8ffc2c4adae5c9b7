"""`fewshot compare`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from fewshot_jax._runtime import terminal
from fewshot_jax.cli.console import parse, print_tables
from fewshot_jax.errors import FewshotError

_TITLE = "Comparison of runs"


@dataclass(frozen=True)
class Compare:
    """Show the settings in which runs differ, their means over seeds, and their curves."""

    runs: Annotated[Positional[list[Path]], arg(metavar="RUN...")]
    """Runs' folders, or folders of them."""
    sheet: Path = Path("runs/compare.html")
    """The page to write, with the curves. It replaces only an earlier comparison."""


def run_compare(arguments: list[str]) -> None:
    given = parse(Compare, "compare", arguments)
    if not given.runs:
        raise FewshotError("Name at least one run's folder.")
    from fewshot_jax.reporting import comparison, page

    page.require_free(given.sheet, _TITLE)
    groups = comparison.grouped(given.runs)
    tables = [
        each(groups) for each in (comparison.members, comparison.differences, comparison.results)
    ]
    print_tables(tables)
    page.write_page(given.sheet, _TITLE, [], [*tables, *comparison.curves(groups)])
    terminal.note(f"The curves are in {given.sheet}")
