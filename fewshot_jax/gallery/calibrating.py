"""Reading the examples that a gallery is calibrated on, but does not enrol."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from fewshot_jax.data.images import folders
from fewshot_jax.errors import FewshotError
from fewshot_jax.gallery import reading
from fewshot_jax.gallery.contents import Contents
from fewshot_jax.gallery.examples import NO_CLASS, Enrolment, Examples, checked_labels

_MIN_CLASSES = 5


def _require_classes(labels: Any, source: object) -> None:
    usable = sum(count >= 2 for count in Counter(map(str, labels)).values())
    if usable < _MIN_CLASSES:
        raise FewshotError(
            f"Calibration needs {_MIN_CLASSES} classes of two or more images; {source} has "
            f"{usable}. Images of no class need no labels, and no subfolders."
        )


def _in_folder(folder: Path, enrolled: set[str]) -> tuple[list[Path], list[str]]:
    """Where all files lie loose, they are strangers, unless named for an `enrolled` class."""
    files, labels = zip(*folders.labelled_files(folder), strict=True)
    if all(file.parent == folder for file in files):
        return list(files), [label if label in enrolled else NO_CLASS for label in labels]
    _require_classes(labels, folder)
    return list(files), list(labels)


def extended(contents: Contents, given: Any, labels: Any) -> Examples:
    """The gallery's calibration examples, with these too. Without labels, they are strangers."""
    from_folder = labels is None and isinstance(given, str | os.PathLike)
    if from_folder:
        given, labels = _in_folder(Path(given), set(map(str, contents.examples.classes)))
    items = reading.listed(contents.model, given)
    found = reading.examples(contents.model, items, NO_CLASS, contents.width)
    if labels is not None and not from_folder:
        labels = checked_labels(labels, len(found))
        _require_classes(labels, "the data")
    enrolment = Enrolment(contents.calibration)
    enrolment.add(found if labels is None else replace(found, labels=labels))
    return enrolment.examples()
