"""A class's score from all its examples, on the scale of one pair's similarity.

Under the kernel exp(similarity − 1), a class's examples explain some share of a query. Near
examples explain most, so a class may have several looks. The share is divided by what that many
typical classmates would explain, so that a class gains nothing by its size alone. With one
example, the score is the similarity itself.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from fewshot_jax._runtime.arrays import namespace
from fewshot_jax.open_set.metric import ROWS_AT_ONCE, Metric

_RIDGE = 0.5  # on the kernel's diagonal of ones
# A larger class is cut into parts and scores as its best, which keeps the work linear.
_MAX_PART = 256
_ELEMENTS_AT_ONCE = 1 << 24


class Parts(NamedTuple):
    """All the parts of classes that have one size."""

    numbers: np.ndarray  # (parts,)
    rows: np.ndarray  # (parts, size)


class Layout:
    """Where each class's examples lie, given each example's class number."""

    def __init__(self, classes: np.ndarray) -> None:
        self.classes, self.counts = classes, np.bincount(classes)
        self.order = np.argsort(classes, kind="stable")
        self.starts = np.cumsum(self.counts) - self.counts
        self.places = np.argsort(self.order) - self.starts[classes]  # within the class
        pieces = -(-self.counts // _MAX_PART)
        self.first_parts = np.cumsum(pieces) - pieces
        self.parts = (
            self.first_parts[classes] + self.places * pieces[classes] // self.counts[classes]
        )
        self.sizes = np.bincount(self.parts)
        first_rows = np.cumsum(self.sizes) - self.sizes
        numbers = {int(size): np.flatnonzero(self.sizes == size) for size in np.unique(self.sizes)}
        self.by_size = {
            size: Parts(each, self.order[first_rows[each, None] + np.arange(size)])
            for size, each in numbers.items()
        }

    def rows(self, number: int) -> np.ndarray:
        return self.order[self.starts[number] : self.starts[number] + self.counts[number]]


class Solved(NamedTuple):
    """What scoring needs besides the examples."""

    lengths: np.ndarray  # (examples,) under the metric
    inverses: np.ndarray  # of each part's kernel matrix, flat, in the order of `Layout.by_size`
    typical: np.ndarray  # the mean kernel between classmates


def _score(explained: np.ndarray, size: np.ndarray, typical: np.ndarray) -> np.ndarray:
    scale = ((1 + _RIDGE + (size - 1) * typical) / size).astype(np.float32)
    return 1 + namespace(explained).log((explained * scale).clip(1e-30)) / 2


def chunks(count: int, width: int) -> Iterator[slice]:
    """Slices of `count` rows, each of bounded memory at this width."""
    step = max(_ELEMENTS_AT_ONCE // width, 1)
    return (slice(start, start + step) for start in range(0, count, step))


def _solve(metric: Metric, x: np.ndarray, layout: Layout) -> Solved:
    lengths, inverses, total = np.empty(len(x), np.float32), [], 0.0
    for size, (_, all_rows) in layout.by_size.items():
        for rows in np.array_split(all_rows, -(-all_rows.size // ROWS_AT_ONCE)):
            similarities, lengths[rows] = metric.among(x[rows])
            kernel = np.exp(similarities - 1)
            total += float(kernel.sum()) / size - len(rows)
            inverse = np.linalg.inv(kernel + np.float32(_RIDGE) * np.eye(size, dtype=np.float32))
            inverses.append(inverse.ravel())
    typical = np.array(total / max(len(x) - len(layout.sizes), 1))
    return Solved(lengths, np.concatenate(inverses), typical)


class Scorer(NamedTuple):
    """A gallery's examples under one metric."""

    metric: Metric
    x: np.ndarray
    layout: Layout
    solved: Solved

    @classmethod
    def under(cls, metric: Metric, x: np.ndarray, layout: Layout) -> Self:
        return cls(metric, x, layout, _solve(metric, x, layout))

    def similarities(self, queries: np.ndarray) -> np.ndarray:
        return self.metric.similarities(queries, self.x, self.solved.lengths)

    def log_lengths(self, queries: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
        """Of the queries; and of them and the examples `rows`, less that of a typical example."""
        xp, examples = namespace(queries), np.log(self.solved.lengths)
        # A vector's similarity to itself, taken to be of unit length, is its length.
        own = self.metric.similarities(queries[:, None], queries[:, None], np.ones(1, np.float32))
        own = xp.log(own[:, 0, 0].clip(1e-6))
        return [own, own - examples.mean(), xp.take(examples, rows) - examples.mean()]

    def class_scores(
        self, similarities: np.ndarray, own_rows: np.ndarray | None = None
    ) -> np.ndarray:
        """(queries, classes) from (queries, examples).

        Where the queries are the examples `own_rows`, each is left out of its class, which scores
        −∞ if that empties it.
        """
        layout, solved = self.layout, self.solved
        xp, blocks, offset = namespace(similarities), [], 0
        own_rows = np.arange(0) if own_rows is None else own_rows
        own_parts = layout.parts[own_rows]
        for size, (numbers, rows) in layout.by_size.items():
            inverse = solved.inverses[offset : offset + rows.size * size].reshape(-1, size, size)
            offset += inverse.size
            asking = np.flatnonzero(layout.sizes[own_parts] == size)
            part = np.searchsorted(numbers, own_parts[asking])
            if size == 1:
                blocks.append(similarities[:, rows[:, 0]])
                if len(asking):
                    blocks[-1][asking, part] = -np.inf
                continue
            kernel = xp.exp(similarities.T[rows] - 1)
            weights = inverse @ kernel
            explained = xp.einsum("psq,psq->qp", weights, kernel)
            blocks.append(_score(explained, np.array(size), solved.typical))
            if len(asking):
                place = (rows[part] == own_rows[asking, None]).argmax(1)
                own = weights[part, place, asking] ** 2 / inverse[part, place, place]
                without = explained[asking, part] - own
                blocks[-1][asking, part] = _score(without, np.array(size - 1), solved.typical)
        scores = xp.concatenate(blocks, 1)
        columns = np.argsort(np.concatenate([parts.numbers for parts in layout.by_size.values()]))
        pieces = np.diff(layout.first_parts, append=len(columns))
        # A class scores as its best part. One of fewer parts than another repeats its last.
        nth = columns[layout.first_parts + np.minimum(np.arange(pieces.max())[:, None], pieces - 1)]
        return functools.reduce(xp.maximum, (xp.take(scores, each, axis=1) for each in nth))

    def nearest(self, similarities: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """The row of each query's nearest example in each of its (queries, n) classes."""
        xp, layout = namespace(similarities), self.layout
        last = xp.take(layout.counts, classes)[..., None] - 1
        places = xp.minimum(np.arange(layout.counts.max()), last)
        rows = xp.take(layout.order, xp.take(layout.starts, classes)[..., None] + places)
        closest = xp.take_along_axis(similarities[:, None], rows, 2).argmax(2)
        return xp.take_along_axis(rows, closest[..., None], 2)[..., 0]


def best_classes(scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's `count` best columns and their scores, best first; −∞ where there are too few."""
    xp, kept = namespace(scores), min(count, scores.shape[1])
    best = xp.sort(xp.argpartition(-scores, kept - 1, axis=1)[:, :kept])
    order = xp.argsort(-xp.take_along_axis(scores, best, 1), stable=True)
    best, padding = xp.take_along_axis(best, order, 1), ((0, 0), (0, count - kept))
    values = xp.pad(xp.take_along_axis(scores, best, 1), padding, constant_values=-np.inf)
    return xp.pad(best, padding), values
