"""Labelled images, in memory or read on demand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

_CHUNK = 256


@dataclass(frozen=True)
class LazyImages:
    """Images that stay on disk. Indexing reads them, as it would from an (n, h, w, c) array."""

    load: Callable[[np.ndarray], np.ndarray]
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: np.ndarray | slice) -> np.ndarray:
        return self.load(self.rows[index])

    def in_memory(self) -> np.ndarray:
        images = np.empty((len(self), *self[:1].shape[1:]), np.uint8)
        for start in range(0, len(self), _CHUNK):
            images[start : start + _CHUNK] = self[start : start + _CHUNK]
        return images


Images = np.ndarray | LazyImages


@dataclass(frozen=True)
class Dataset:
    """uint8 images with a label each. Omniglot adds an alphabet a class and a drawer an image.

    Users' data sets add `identities`: a number an image, which is the same for copies.
    """

    images: Images
    labels: np.ndarray
    class_names: tuple[str, ...]
    alphabets: tuple[str, ...] | None = None
    drawers: np.ndarray | None = None
    identities: np.ndarray | None = None

    @classmethod
    def named(cls, images: Images, names: Sequence[Any] | np.ndarray, **rest: Any) -> Self:
        """From each image's class name; classes are numbered in sorted order."""
        classes, labels = np.unique(np.asarray(names), return_inverse=True)
        return cls(images, labels.astype(np.int32), tuple(map(str, classes)), **rest)

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.labels, minlength=len(self.class_names))

    @cached_property
    def _by_class(self) -> tuple[np.ndarray, np.ndarray]:
        return np.argsort(self.labels, kind="stable"), np.cumsum(self.counts) - self.counts

    def row(self, classes: np.ndarray, members: np.ndarray) -> np.ndarray:
        """The row of the `members`-th image of each of `classes`."""
        order, starts = self._by_class
        return order[starts[classes] + members]

    @cached_property
    def alphabet_classes(self) -> dict[str, np.ndarray]:
        names = np.array(self.alphabets or ())
        return {str(name): np.flatnonzero(names == name) for name in np.unique(names)}

    def take(self, rows: np.ndarray) -> Self:
        """These rows, with the classes numbered as they were."""
        images = self.images
        lazy = isinstance(images, LazyImages)
        return replace(
            self,
            images=LazyImages(images.load, images.rows[rows]) if lazy else images[rows],  # type: ignore[union-attr]
            labels=self.labels[rows],
            drawers=None if self.drawers is None else self.drawers[rows],
            identities=None if self.identities is None else self.identities[rows],
        )

    def where(self, wanted: np.ndarray) -> Self:
        """The rows where `wanted` is true."""
        return self if wanted.all() else self.take(np.flatnonzero(wanted))

    def originals(self) -> np.ndarray:
        """For each row, the first row that holds the same image."""
        if self.identities is None:
            return np.arange(len(self))
        _, first, group = np.unique(self.identities, return_index=True, return_inverse=True)
        return first[group]

    def distinct(self) -> Self:
        """Each image once."""
        return self.where(self.originals() == np.arange(len(self)))

    def apart_from(self, other: Dataset) -> Self:
        """Without copies of `other`'s images."""
        if self.identities is None or other.identities is None:
            return self
        return self.where(~np.isin(self.identities, other.identities))

    def in_memory(self) -> Self:
        lazy = self.images
        return replace(self, images=lazy.in_memory()) if isinstance(lazy, LazyImages) else self

    def only(self, wanted: np.ndarray) -> Self:
        """The classes where `wanted` is true, numbered afresh."""
        if wanted.all():
            return self
        kept = np.flatnonzero(wanted)
        part = self.take(np.flatnonzero(wanted[self.labels]))
        return replace(
            part,
            labels=np.searchsorted(kept, part.labels).astype(np.int32),
            class_names=tuple(self.class_names[i] for i in kept),
            alphabets=self.alphabets and tuple(self.alphabets[i] for i in kept),
        )
