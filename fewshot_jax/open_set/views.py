"""Further views of a gallery's examples: crops and turns, which give even one example a spread."""

from typing import NamedTuple, Self

import numpy as np

EXAMPLES_WITH_VIEWS = 5  # of each class; more gain nothing
_TWIN = 0.3


class Views(NamedTuple):
    whole: np.ndarray  # (n, width): each example, framed as a query is
    parts: np.ndarray  # (n, views, width); zero where an example has none
    kept: np.ndarray  # (n, views)

    @classmethod
    def of(cls, whole: np.ndarray, parts: np.ndarray | None, classes: np.ndarray) -> Self | None:
        """Without views that would blur a class into another, as a mirrored arrow would.

        Those are views that lie nearer to another class, and all views of an example that differs
        from another class by much less than its views do.
        """
        if parts is None or not parts.any():
            return None
        kept = np.asarray(parts.any(2))
        for rows in np.array_split(np.flatnonzero(kept[:, 0]), len(whole) ** 2 // 2**22 + 1):
            alike = np.concatenate([whole[rows, None], parts[rows]], 1) @ whole.T
            to_own = 1 - alike[np.arange(len(rows)), 1:, rows]
            to_other = 1 - alike.max(2, where=classes[rows, None, None] != classes, initial=-1)
            has_twin = to_other[:, :1] < _TWIN * np.median(to_own, 1, keepdims=True)
            kept[rows] &= (to_other[:, 1:] > 0.8 * to_own) & ~has_twin
        return cls(whole, parts, kept)

    @property
    def rows(self) -> int:
        return int(self.kept.sum() + self.kept.any(1).sum())

    def merged(self) -> np.ndarray:
        """Each example's mean view, of unit length."""
        total = self.whole + self.parts.sum(1, np.float32, where=self.kept[..., None])
        return total / np.sqrt(np.vecdot(total, total))[:, None]

    def spread(self, rows: np.ndarray) -> np.ndarray:
        """These examples' views about their means, weighted to count as one row an example."""
        rows = rows[self.kept[rows].any(1)]
        every = np.concatenate([self.whole[rows, None], self.parts[rows]], 1)
        kept = np.pad(self.kept[rows], ((0, 0), (1, 0)), constant_values=True)
        shares = (kept / kept.sum(1, keepdims=True)).astype(np.float32)[..., None]
        return ((every - (every * shares).sum(1, keepdims=True)) * np.sqrt(shares))[kept]
