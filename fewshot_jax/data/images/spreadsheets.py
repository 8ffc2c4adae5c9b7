"""A table of image paths and labels, as spreadsheets save it and people type it."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter
from pathlib import Path

from fewshot_jax._runtime.terminal import log
from fewshot_jax.data.images.decoding import SUFFIXES
from fewshot_jax.errors import FewshotError

_MAX_BYTES = 1 << 28
_DELIMITERS, _SAMPLE_CHARACTERS = ",;\t|", 1 << 16
_IMAGE_ENDINGS = tuple(SUFFIXES)
# Headings, of which an earlier one is preferred.
_PATH = "path", "filepath", "imagepath", "file", "filename", "image"
_LABEL = "label", "labels", "classname", "class", "category"
_SPLIT = ("split",)
_NO_VALUE = {"#N/A", "N/A", "n/a", "NULL", "NaN"}
_GUARD = re.compile(r"^'(?=[-=+@])")
Rows = dict[int, list[str]]  # by line number
Entry = tuple[int, str, str, str]  # a line number, a path, a label and a split


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".txt") and path.is_file()


def _names_an_image(cell: str) -> bool:
    return cell.lower().endswith(_IMAGE_ENDINGS)


def _text(table: Path) -> str:
    from bs4 import UnicodeDammit

    if table.stat().st_size > _MAX_BYTES:
        raise FewshotError(f"{table} is larger than {_MAX_BYTES >> 20} MB, the limit for a table.")
    decoded = UnicodeDammit(table.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    if decoded.original_encoding == "windows-1252":
        log.warning(f"{table} is read as Western European. If it is not, save it as CSV UTF-8.")
    return (decoded.unicode_markup or "").replace("\0", "")


def _rows(text: str, delimiter: str) -> Rows:
    """Without blank rows, or the apostrophe that keeps a cell from running as a formula."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [_GUARD.sub("", x.strip()) for x in cells]) for cells in reader)
    return {line: cells for line, cells in rows if any(cells)}


def _delimiter(text: str) -> str:
    """The one that sets the most image names apart from other cells."""

    def named_images(delimiter: str) -> int:
        rows = _rows(text[:_SAMPLE_CHARACTERS], delimiter).values()
        return sum(len(cells) > 1 and any(map(_names_an_image, cells)) for cells in rows)

    return max(_DELIMITERS, key=named_images)


def _headed(header: list[str], headings: tuple[str, ...]) -> list[int]:
    """The columns under the first of these headings that the table has."""
    plain = [re.sub(r"[\W_]", "", cell).casefold() for cell in header]
    heading = next((each for each in headings if each in plain), None)
    return [column for column, each in enumerate(plain) if each == heading]


def _one(table: Path, columns: list[int], heading: str) -> int:
    if len(columns) != 1:
        raise FewshotError(
            f"{table} has {len(columns) or 'no'} columns that could hold each image's {heading}. "
            f"It needs exactly one, with `{heading}` above it."
        )
    return columns[0]


def _found(folder: Path, name: str) -> Path | None:
    """A table may come from a system with other slashes, or another spelling of accents."""
    spellings = (unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))
    files = (folder / os.path.expanduser(each) for each in (name, *spellings))  # noqa: PTH111
    return next(filter(os.path.isfile, files), None)


def _entries(table: Path, text: str) -> list[Entry]:
    """The rows below the header. Paths are told by their endings, and labels by their heading."""
    rows = _rows(text, _delimiter(text))
    starts = (n for n, cells in rows.items() if len(cells) > 1 and any(map(_names_an_image, cells)))
    if (first := next(starts, None)) is None:
        raise FewshotError(f"{table} has no row with an image's path and a label: `cat/1.jpg,cat`.")
    above = [cells for line, cells in rows.items() if line < first]
    header = next((cells for cells in above[::-1] if _headed(cells, _LABEL)), [])
    body = {line: cells for line, cells in rows.items() if line >= first}
    filled = {column for cells in body.values() for column, cell in enumerate(cells) if cell}
    images = Counter(c for row in body.values() for c, x in enumerate(row) if _names_an_image(x))
    paths = [c for c in _headed(header, _PATH) if c in images] or [images.most_common(1)[0][0]]
    columns = [_one(table, paths, "path")]
    columns += [_one(table, _headed(header, _LABEL) or sorted(filled - set(paths)), "label")]
    entries, splits = [], _headed(header, _SPLIT)
    for line, cells in body.items():
        padded = dict(enumerate(cells))
        path, label = (padded.get(column, "") for column in columns)
        if "\n" in path + label or (header and any(cells[len(header) :])):
            raise FewshotError(
                f"{table}, line {line}: the cells do not fit the columns. Put quotes round a name "
                "that holds the separator, and close every quote."
            )
        label = "" if label in _NO_VALUE else unicodedata.normalize("NFC", label)
        entries.append((line, path, label, padded.get(splits[0], "") if splits else "train"))
    return entries


def _require_one_spelling(table: Path, entries: list[Entry]) -> None:
    """`Cat`, `cat` and `cat.` are likelier a slip than three classes. Single letters are not."""
    spellings: dict[str, tuple[int, str]] = {}
    for line, _, label, _ in entries:
        plain = re.sub(r"\.0*$", "", unicodedata.normalize("NFKC", label))
        first, other = spellings.setdefault(plain.casefold(), (line, label))
        if max(len(label), len(other)) > 1 and other != label:
            raise FewshotError(
                f"{table} has the labels {other!r} on line {first} and {label!r} on line {line}. "
                "Spell one class in one way, or give two classes names that differ more."
            )


def read(table: Path) -> list[tuple[Path, str, str]]:
    """Each image once, with its label and the name of its split.

    Paths start from the table's folder, or from the current one if the first image is only there.
    """
    try:
        entries = _entries(table, _text(table))
    except csv.Error as error:
        raise FewshotError(f"{table} cannot be read as CSV ({error}).") from error
    _require_one_spelling(table, entries)
    folder = next((each for each in (table.parent, Path()) if _found(each, entries[0][1])), None)
    images, left_out = dict[Path, tuple[int, str, str]](), []
    for line, name, label, split in entries:
        file = _found(folder or table.parent, name)
        if not label or not (file or _names_an_image(name)):
            left_out.append(line)
        elif not file:
            raise FewshotError(f"{table}, line {line}: there is no file {table.parent / name}.")
        elif (earlier := images.setdefault(file, (line, label, split)))[1] != label:
            raise FewshotError(
                f"{table} calls {name} {earlier[1]!r} on line {earlier[0]}, and {label!r} on line "
                f"{line}. An image has one class."
            )
    if left_out:
        log.warning(
            f"{table}: {len(left_out):,} rows with no image or no label are left out, such as line "
            f"{left_out[0]}."
        )
    return [(file, label, split) for file, (_, label, split) in images.items()]
