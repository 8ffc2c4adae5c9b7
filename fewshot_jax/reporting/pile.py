"""A sorted pile as a table and as a page: class by class, with the doubtful first."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewshot_jax.embedding.answers import Label, Prediction
from fewshot_jax.reporting import answers
from fewshot_jax.reporting.page import Pictures, Section, Tile, rendered
from fewshot_jax.reporting.tables import Table

_DOUBTFUL = 0.7  # a confidence below this
_MAX_TILES = 5000


class Sorted(NamedTuple):
    file: Path
    copy: Path  # within the sorted folder
    answer: Prediction
    picture: np.ndarray


Groups = Mapping[Label, Sequence[Sorted]]


def doubt(image: Sorted) -> float:
    """Among images of no class, the doubtful are those that nearly have one."""
    answer = image.answer
    if answer.known:
        return 1 - answer.confidence
    return answer.confidence if answer.confidence < 1 else 0


def _is_doubtful(image: Sorted) -> bool:
    return doubt(image) > 1 - _DOUBTFUL


def summary(title: str, groups: Groups) -> Table:
    rows = [
        [str(label), f"{len(images):,}", f"{sum(map(_is_doubtful, images)):,}"]
        for label, images in groups.items()
    ]
    return Table(title, ["class", "images", "doubtful"], rows)


def table(groups: Groups, unusable: Mapping[Path, Prediction]) -> bytes:
    """`predict`'s CSV and two more columns. Without the mark of UTF-8, Excel garbles accents."""
    lines = [f"{answers.CSV.header},copy,problem"]
    for image in (image for images in groups.values() for image in images):
        lines.append(answers.csv_line(str(image.file), image.answer, str(image.copy), ""))
    lines += [answers.csv_line(str(file), x, "", x.reason) for file, x in unusable.items()]
    return "".join(f"{line}\n" for line in lines).encode("utf-8-sig")


def _tile(image: Sorted) -> Tile:
    answer = image.answer
    verdict = f"{answer.confidence:.0%}" if answer.known else f"{answer.label}?"
    if not answer.runners_up and answer.confidence == 1:
        return Tile(image.picture, f"your label: {image.copy.name}", "query")
    if answer.known and answer.runners_up and _is_doubtful(image):
        verdict += f", or {answer.runners_up[0][0]}"
    return Tile(image.picture, f"{verdict}: {image.copy.name}", "wrong" * _is_doubtful(image))


def page(title: str, groups: Groups, unusable: Mapping[Path, Prediction]) -> bytes:
    most = _MAX_TILES // len(groups) if sum(map(len, groups.values())) > _MAX_TILES else _MAX_TILES
    sections: list[Section] = [summary("Classes", groups)]
    for label, images in groups.items():
        note = f"These are the first {most:,} of {len(images):,}." * (len(images) > most)
        sections.append(Pictures(str(label), [list(map(_tile, images[:most]))], note))
    if unusable:
        rows = [[answer.reason] for answer in unusable.values()]
        sections.append(Table("Not sorted", ["problem"], rows))
    note = (
        "The doubtful come first, in dashed frames. To correct an image, move its copy to the "
        "right folder and sort again: it stays there, and teaches the rest."
    )
    return rendered(title, [note], sections)
