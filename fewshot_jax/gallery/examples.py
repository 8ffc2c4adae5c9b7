"""Labelled examples, in the order that they came, each with a name and none held twice."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from fewshot_jax.open_set.views import EXAMPLES_WITH_VIEWS

Label = str | int
Columns = dict[str, np.ndarray]


class Examples:
    """Columns are "embeddings" and, unless the examples are plain vectors, "images"."""

    def __init__(self, labels: list[Label], names: list[str], columns: Columns) -> None:
        self.labels, self.names, self._counts = labels, names, Counter(labels)
        self._pieces = {name: [column] for name, column in columns.items()}

    def __len__(self) -> int:
        return len(self.labels)

    def __contains__(self, column: str) -> bool:
        return column in self._pieces

    def __getitem__(self, column: str) -> np.ndarray:
        # Joined only when read, so that adding in a loop stays linear.
        if len(pieces := self._pieces[column]) > 1:
            filled = [piece for piece in pieces if len(piece)] or pieces[:1]
            pieces[:] = [np.concatenate(filled) if len(filled) > 1 else filled[0]]
        return pieces[0]

    @property
    def columns(self) -> Columns:
        return {name: self[name] for name in self._pieces}

    @property
    def width(self) -> int:
        return self._pieces["embeddings"][0].shape[1]

    @cached_property
    def contents(self) -> list[bytes]:
        """A digest of each example, whatever its label."""
        return _digests(self.columns)

    @cached_property
    def held(self) -> set[tuple[Label, bytes]]:
        return set(zip(self.labels, self.contents, strict=True))

    @cached_property
    def _taken(self) -> set[str]:
        return set(self.names)

    def extend(self, labels: Sequence[Label], names: Sequence[Any], columns: Columns) -> list[int]:
        """Add those that their class lacks, and say which. One whose name is None gets a number."""
        rows = []
        held, taken, contents = self.held, self._taken, self.contents
        for row, example in enumerate(zip(labels, _digests(columns), strict=True)):
            if example in held:
                continue
            label, given = example[0], names[row]
            others = (
                f"{label}/{given} ({n})" if given else f"{label}/{n}"
                for n in itertools.count(len(self))
            )
            choices = itertools.chain([f"{label}/{given}"] * bool(given), others)
            name = next(name for name in choices if name not in taken)
            held.add(example)
            taken.add(name)
            contents.append(example[1])
            self.labels.append(label)
            self.names.append(name)
            rows.append(row)
        for name, column in columns.items():
            self._pieces[name].append(column if len(rows) == len(column) else column[rows])
        self._counts.update(labels[row] for row in rows)
        return rows

    def want_views(self, labels: Sequence[Label]) -> list[bool]:
        """For new examples of these classes, whether each is among the first of its class."""
        places = {label: itertools.count(self._counts[label]) for label in set(labels)}
        return [next(places[label]) < EXAMPLES_WITH_VIEWS for label in labels]

    def take(self, rows: Iterable[int]) -> Self:
        rows = list(rows)
        labels, names = [self.labels[row] for row in rows], [self.names[row] for row in rows]
        return type(self)(labels, names, {name: each[rows] for name, each in self.columns.items()})


def _digests(columns: Columns) -> list[bytes]:
    rows = np.ascontiguousarray(columns.get("images", columns["embeddings"]))
    return [hashlib.sha256(row).digest()[:16] for row in rows]
