"""Which of a gallery's examples a name means: a class, one example, or the file that it was."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fewshot_jax._runtime.terminal import printable
from fewshot_jax.data.images import folders
from fewshot_jax.errors import FewshotError
from fewshot_jax.gallery import reading
from fewshot_jax.gallery.examples import Examples


def _rows_by(keys: Sequence[Any]) -> dict[Any, set[int]]:
    rows = defaultdict(set)
    for row, key in enumerate(keys):
        rows[key].add(row)
    return dict(rows)


def _rows_by_name(names: Sequence[Any]) -> dict[str, set[int]]:
    """Under each name as it is, and as a table prints it."""
    return _rows_by([printable(name).strip() for name in names]) | _rows_by(list(map(str, names)))


def rows_named(examples: Examples, model: Any, names: Sequence[Any]) -> set[int]:
    """The rows that these names mean. A name that means none, or is ambiguous, is an error."""
    classes, singles = _rows_by_name(examples.labels), _rows_by_name(examples.names)
    sources = _rows_by([bytes(source) for source in examples.columns["sources"]])

    def enrolled_from(file: Path) -> set[int]:
        """By its path. Its content decides where the path is new, or was used more than once."""
        rows = sources.get(reading.source_of(file), set())
        if len(rows) != 1 and model and file.is_file():
            with contextlib.suppress(FewshotError):  # It is no image that this model could enrol.
                [content] = reading.examples(model, [file], "any").contents
                alike = {row for row, each in enumerate(examples.contents) if each == content}
                return (alike & rows) or alike or rows
        return rows

    def meant(name: str, path: Path) -> set[int]:
        if whole_class := classes.get(name) or classes.get(name.rstrip("/")):
            return whole_class
        if path.is_dir() and name.strip("./"):
            files = map(reading.source_of, folders.image_files(path))
            return {row for source in files for row in sources.get(source, ())}
        rows = singles.get(name, set()) | enrolled_from(path)
        if len(rows) > 1:
            choices = ", ".join(repr(examples.names[row]) for row in sorted(rows))
            raise FewshotError(
                f"{name!r} could mean {choices}. Give one of these names from another folder, "
                "or the full path of a file that is still as it was enrolled."
            )
        return rows

    found: set[int] = set()
    for name in map(str, names):
        if not (rows := meant(folders.normal_name(name), Path(name))):
            raise FewshotError(f"The gallery has no class named {name!r}, and no such example.")
        found |= rows
    return found
