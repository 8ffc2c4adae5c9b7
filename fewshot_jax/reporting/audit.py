"""A gallery's audit, as tables and as pictures."""

from pathlib import Path

from fewshot_jax.gallery.audit import Audit
from fewshot_jax.reporting.page import Pictures, Section, Tile, write_page
from fewshot_jax.reporting.tables import Table

TITLE = "Audit of"
_MAX_ON_A_PAGE = 200


def summary(audit: Audit) -> str:
    if audit.accuracy is None:
        return "No class has two examples, so none can be left out and tested."
    return f"Leave-one-out accuracy: {audit.accuracy:.1%} of {audit.tested:,} examples."


def tables(audit: Audit, most: int) -> list[Table]:
    def table(title: str, header: list[str], rows: list[list[object]], note: str) -> list[Table]:
        if len(rows) > most:
            note += f" These are the first {most:,} of {len(rows):,}."
        shown = [list(map(str, row)) for row in rows[:most]]
        return [Table(title, header, shown, note)] if rows else []

    return [
        *table(
            "Examples that look mislabelled",
            ["example", "looks like", "margin"],
            [[each.name, each.looks_like, f"{each.margin:.2f}"] for each in audit.suspects],
            "That class outscores the example's own by this margin.",
        ),
        *table(
            "Confused classes",
            ["class", "and", "mistakes"],
            [[*each.classes, each.mistakes] for each in audit.confused],
            "Mistakes in either direction.",
        ),
        *table(
            "Duplicates",
            ["example", "and", "similarity"],
            [[*each.names, f"{each.similarity:.3f}"] for each in audit.duplicates],
            "A copy adds nothing, and flatters the accuracy.",
        ),
        *table(
            "Classes that need more examples",
            ["class", "examples", "recognised"],
            [
                [label, count, "" if accuracy is None else f"{accuracy:.0%}"]
                for label, count, accuracy in audit.needs_examples
            ],
            "They have very few, or often fail to recognise their own.",
        ),
    ]


def _pictures(audit: Audit, names: list[str], most: int) -> list[Section]:
    if (images := audit.images) is None:
        return []

    def pair(first: int, second: int, mark: str) -> list[Tile]:
        return [Tile(images[first], names[first], mark), Tile(images[second], names[second])]

    groups = {
        "Each suspect, beside the example that it resembles": [
            pair(each.row, each.nearest, "wrong") for each in audit.suspects[:most]
        ],
        "Duplicates, side by side": [pair(*each.rows, "") for each in audit.duplicates[:most]],
    }
    return [Pictures(title, shown) for title, shown in groups.items() if shown]


def write(path: Path, gallery: str, audit: Audit, names: list[str]) -> None:
    sections = [*_pictures(audit, names, _MAX_ON_A_PAGE), *tables(audit, _MAX_ON_A_PAGE)]
    write_page(path, f"{TITLE} {gallery}", [summary(audit)], sections)
