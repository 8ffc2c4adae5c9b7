"""Labelled examples as a value, and how new ones join them."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np

from fewshot_jax.data.images.folders import normal_name
from fewshot_jax.embedding.answers import Label
from fewshot_jax.errors import FewshotError

Columns = dict[str, np.ndarray]
NO_CLASS = ""  # the label of a calibration image that is only known to be a stranger
DIGEST_BYTES = 16


def digest(content: Any) -> bytes:
    return hashlib.sha256(content).digest()[:DIGEST_BYTES]


def checked_label(label: Any) -> Label:
    label = label.item() if getattr(label, "shape", None) == () else label
    if isinstance(label, str) and label:
        return normal_name(label)
    if isinstance(label, Real) and label % 1 == 0:
        return int(label)  # type: ignore[call-overload]
    raise FewshotError(f"A class needs a name or a whole number, not {label!r}.")


def checked_labels(labels: Any, count: int) -> list[Label]:
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    if isinstance(labels, str) or np.shape(labels) != (count,):
        raise FewshotError(f"There are {count:,} examples, and labels of shape {np.shape(labels)}.")
    return [checked_label(label) for label in labels]


@dataclass(frozen=True, eq=False)
class Examples:
    """Rows in the order of enrolment. Nothing changes them once they are made.

    The columns are "embeddings", and "sources": a digest of the path that a row came from, or
    zeros. A model of images adds "images", and a pretrained backbone adds its crops as "views".
    """

    labels: list[Label]
    names: list[str]
    columns: Columns

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def contents(self) -> list[bytes]:
        """A digest of each example as the model sees it, whatever its label."""
        return list(map(self.content, range(len(self))))

    def content(self, row: int) -> bytes:
        seen = self.columns.get("images", self.columns["embeddings"])
        return digest(np.ascontiguousarray(seen[row]))

    @property
    def held(self) -> set[tuple[str, bytes]]:
        return set(zip(map(str, self.labels), self.contents, strict=True))

    @cached_property
    def classes(self) -> dict[Label, int]:
        """The number of examples of each class: numbered classes in order, then named ones."""
        counts = Counter(self.labels).items()
        return dict(sorted(counts, key=lambda item: (isinstance(item[0], str), item[0])))

    @cached_property
    def class_numbers(self) -> np.ndarray:
        """Each row's place in `classes`."""
        numbers = {label: number for number, label in enumerate(self.classes)}
        return np.array([numbers[label] for label in self.labels], int)

    def renamed(self, classes: Mapping[Label, Label]) -> Self:
        """With new names for some classes, in the examples' names too."""
        by_text = {str(old): new for old, new in classes.items()}
        labels = [by_text.get(str(label), label) for label in self.labels]
        rows = zip(labels, self.names, self.labels, strict=True)
        names = [f"{new}{name.removeprefix(str(old))}" for new, name, old in rows]
        return replace(self, labels=labels, names=names)

    def take(self, rows: Iterable[int]) -> Self:
        rows = list(rows)
        if rows == list(range(len(self))):
            return self
        labels, names = [self.labels[row] for row in rows], [self.names[row] for row in rows]
        return type(self)(labels, names, {key: each[rows] for key, each in self.columns.items()})


class Enrolment:
    """Collects examples beside earlier ones, in time that depends only on the new ones."""

    def __init__(self, earlier: Examples) -> None:
        self._parts, self._names = [earlier], set(earlier.names)
        self._spellings = {str(label): label for label in earlier.classes}
        self._holders: dict[bytes, dict[str, str]] = {}  # by content: each class's example's name
        self.counts = Counter(map(str, earlier.labels))
        self._unread: dict[str, list[int]] = {}  # by class: the rows that `_holders` lacks
        for row, label in enumerate(map(str, earlier.labels)):
            self._unread.setdefault(label, []).append(row)

    def _read(self, classes: Iterable[str]) -> None:
        """Earlier examples are digested only when needed, which is slow in a large gallery."""
        earlier = self._parts[0]
        for label in classes:
            for row in self._unread.pop(label, ()):
                self._holders.setdefault(earlier.content(row), {})[label] = earlier.names[row]

    def require_one_class_each(self, new: Examples) -> None:
        """Refuse an image that another class holds, since every query like it would tie."""
        self._read(list(self._unread))
        arriving: dict[bytes, dict[str, str]] = {}
        for label, file, content in zip(map(str, new.labels), new.names, new.contents, strict=True):
            name = f"{label}/{file or '(new image)'}"
            holders = self._holders.get(content) or arriving.setdefault(content, {label: name})
            if label not in holders:
                other, its_name = next(iter(holders.items()))
                raise FewshotError(
                    f"{name} is, to this model, the same image as {its_name}, and cannot be in "
                    f"both {label!r} and {other!r}. If it has moved, or its class has a new name, "
                    "enrol with --sync. The gallery is unchanged."
                )

    def add(self, new: Examples) -> None:
        """Add those that their class lacks. Their `names` are file names, or empty."""
        self._read(map(str, new.labels))
        rows, labels, names = [], [], []
        for row, content in enumerate(new.contents):
            # 3 and "3" are one class, which keeps the form that it was first given in.
            text, holders = str(new.labels[row]), self._holders.setdefault(content, {})
            if text not in holders:
                holders[text] = self._free_name(text, new.names[row])
                self._names.add(holders[text])
                self.counts[text] += 1
                rows.append(row)
                labels.append(self._spellings.setdefault(text, new.labels[row]))
                names.append(holders[text])
        self._parts.append(replace(new.take(rows), labels=labels, names=names))

    def _free_name(self, label: str, file: str) -> str:
        if file and f"{label}/{file}" not in self._names:
            return f"{label}/{file}"
        numbers = itertools.count(len(self._names))
        names = (f"{label}/{file} ({n})" if file else f"{label}/{n}" for n in numbers)
        return next(name for name in names if name not in self._names)

    def examples(self) -> Examples:
        return _joined([part for part in self._parts if len(part)] or self._parts[:1])


def _joined(parts: Sequence[Examples]) -> Examples:
    if len(parts) == 1:
        return parts[0]
    return Examples(
        [label for part in parts for label in part.labels],
        [name for part in parts for name in part.names],
        {key: np.concatenate([part.columns[key] for part in parts]) for key in parts[0].columns},
    )
