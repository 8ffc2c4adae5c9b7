"""Embeddings of crops of a gallery's photographs, which give even one example a spread."""

from typing import NamedTuple, Self

import numpy as np

EXAMPLES_WITH_CROPS = 5  # Of each class. More gain nothing.
_WEIGHT_IN_MEAN = 0.25  # The whole picture counts as much as its four crops together.
# A crop is dropped if another class is nearer than this share of its distance to its own picture.
_NEAR = 0.8
# All of a picture's are, if another class is nearer to it than this share of its crops' distance.
_TWIN = 0.3


class Crops(NamedTuple):
    whole: np.ndarray  # (n, width): each example, framed as a query is
    parts: np.ndarray  # (n, crops, width); zero where an example has none
    kept: np.ndarray  # (n, crops)

    @classmethod
    def of(cls, whole: np.ndarray, parts: np.ndarray | None, classes: np.ndarray) -> Self | None:
        """Without crops that would blur a class into another, as a mirrored arrow would."""
        if parts is None or not parts.any():
            return None
        kept = np.asarray(parts.any(2))
        for rows in np.array_split(np.flatnonzero(kept[:, 0]), len(whole) ** 2 // 2**22 + 1):
            alike = np.concatenate([whole[rows, None], parts[rows]], 1) @ whole.T
            to_own = 1 - alike[np.arange(len(rows)), 1:, rows]
            to_other = 1 - alike.max(2, where=classes[rows, None, None] != classes, initial=-1)
            has_twin = to_other[:, :1] < _TWIN * np.median(to_own, 1, keepdims=True)
            kept[rows] &= (to_other[:, 1:] > _NEAR * to_own) & ~has_twin
        return cls(whole, parts, kept)

    @property
    def rows(self) -> int:
        """How many rows the `spread` of all examples has."""
        return int(self.kept.sum() + self.kept.any(1).sum())

    def merged(self) -> np.ndarray:
        """Each example averaged with its crops, and scaled to unit length."""
        crops = self.parts.sum(1, np.float32, where=self.kept[..., None])
        total = self.whole + _WEIGHT_IN_MEAN * crops
        return total / np.sqrt(np.vecdot(total, total))[:, None]

    def spread(self, rows: np.ndarray) -> np.ndarray:
        """These examples and their crops about their means, weighted to count as a row each."""
        rows = rows[self.kept[rows].any(1)]
        every = np.concatenate([self.whole[rows, None], self.parts[rows]], 1)
        kept = np.pad(self.kept[rows], ((0, 0), (1, 0)), constant_values=True)
        shares = (kept / kept.sum(1, keepdims=True)).astype(np.float32)[..., None]
        return ((every - (every * shares).sum(1, keepdims=True)) * np.sqrt(shares))[kept]
