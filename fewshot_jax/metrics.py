"""Retrieval, verification and open-set measures of embeddings, by their cosine.

They work through the rows in blocks, so memory does not grow with the number of pairs. Tied rows
get what they would get on average over all their orders.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fewshot_jax.errors import FewshotError
from fewshot_jax.mcr.groups import first_equal

__all__ = ["Retrieval", "Roc", "open_set", "retrieval", "roc", "verification"]
_COSINES_AT_ONCE = 1 << 24
_COSINE_LEVELS = 1 << 23  # in each unit: as fine as float32's own rounding
_GROUP = 32  # columns
_WORTH_COMPILING = 10**11  # multiplications


class Retrieval(NamedTuple):
    """Means over the queries that have a classmate to find."""

    recall_at: dict[int, float]  # by K: the share with a classmate among their K nearest
    r_precision: float  # the share of classmates among the R nearest, for R classmates
    map_at_r: float  # the mean average precision over those R (Musgrave et al., 2020)
    queries: int


class Roc(NamedTuple):
    """A curve from (0, 0) to (1, 1), as the threshold falls."""

    false_accepts: np.ndarray
    true_accepts: np.ndarray

    @property
    def auroc(self) -> float:
        return float(np.trapezoid(self.true_accepts, self.false_accepts))

    @property
    def equal_error_rate(self) -> float:
        return float(np.interp(1, self.false_accepts + self.true_accepts, self.false_accepts))

    def true_accept_rate(self, false_accept_rate: float) -> float:
        """At the lowest threshold that lets in no more than this share of the negatives."""
        if not 0 <= false_accept_rate <= 1:
            raise FewshotError(
                f"The false-accept rate must be from 0 to 1, not {false_accept_rate}."
            )
        return float(self.true_accepts[self.false_accepts <= false_accept_rate][-1])

    def __repr__(self) -> str:
        return f"<AUROC {self.auroc:.4f}, equal error rate {self.equal_error_rate:.4f}>"


def _curve(counts: np.ndarray) -> Roc:
    """From the counts (2, levels) of negatives and of positives, at ascending scores."""
    if not counts.any(1).all():
        raise FewshotError("A ROC curve needs both positives and negatives.")
    passed = np.pad(counts[:, counts.any(0)][:, ::-1].cumsum(1), ((0, 0), (1, 0)))
    return Roc(*(passed / passed[:, -1:]))


def roc(positives: Any, negatives: Any) -> Roc:
    """The curve of any scores, which should be higher for `positives` than for `negatives`.

    >>> roc([0.9, 0.5], [0.5, 0.1]).auroc
    0.875
    """
    scores = np.concatenate([np.ravel(negatives), np.ravel(positives)])
    if np.isnan(scores).any():
        raise FewshotError("The scores hold NaN.")
    values, levels = np.unique(scores, return_inverse=True)
    sides = np.split(levels, [np.size(negatives)])
    return _curve(np.stack([np.bincount(side, minlength=len(values)) for side in sides]))


def _directions(name: str, embeddings: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    x, labels = np.asarray(embeddings), np.asarray(labels)
    if x.ndim != 2 or not x.size or labels.shape != x.shape[:1]:
        raise FewshotError(
            f"`{name}` has shape {x.shape} and its labels {labels.shape}; they need shapes "
            "(n, width) and (n,)."
        )
    lengths = np.sqrt(np.einsum("nk,nk->n", x, x, dtype=np.float64, casting="unsafe"))
    if not np.isfinite(lengths).all():
        raise FewshotError(f"`{name}` holds NaN or infinity.")
    units = np.empty(x.shape, np.float32)
    return np.divide(x, lengths.clip(1e-300)[:, None], units, casting="unsafe"), labels


def _both_sets(
    embeddings: Any, labels: Any, reference: Any, reference_labels: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Unit rows and class numbers of the queries, then of the reference; by default the same."""
    x, labels = _directions("embeddings", embeddings, labels)
    y, others = x, labels
    if reference is not None or reference_labels is not None:
        y, others = _directions("reference", reference, reference_labels)
    if x.shape[1] != y.shape[1]:
        raise FewshotError(f"`embeddings` has width {x.shape[1]}, and `reference` {y.shape[1]}.")
    classes = np.unique(np.concatenate([labels, others]), return_inverse=True)[1]
    return x, classes[: len(x)], y, classes[len(x) :]


def _product_with(y: np.ndarray, rows: int) -> Callable[[np.ndarray], np.ndarray]:
    """JAX multiplies faster than NumPy, but takes a second to start."""
    if rows * y.size < _WORTH_COMPILING:
        return lambda x: x @ y.T
    import jax.numpy as jnp

    on_device = jnp.asarray(y)
    return lambda x: np.asarray(jnp.inner(x, on_device, precision="highest"))


def _cosines(x: np.ndarray, y: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Blocks of rows of `x`, by number, with their cosines to `y`."""
    # A product rounds differently by a column's place, so copies share one column and tie exactly.
    originals = first_equal(y)
    copies = np.flatnonzero(originals != np.arange(len(y)))
    size, product = max(_COSINES_AT_ONCE // len(y), 256), _product_with(y, len(x))
    for start in range(0, len(x), size):
        cosines = product(x[start : start + size])
        if len(copies):  # JAX's results are read-only, and copying one takes time.
            cosines = np.require(cosines, requirements="W")
            cosines[:, copies] = cosines[:, originals[copies]]
        yield start + np.arange(len(cosines)), cosines


def _highest(cosines: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The places of some entries, among them each row's `count` highest and all their ties."""
    # At least `count` entries reach the `count`-th highest maximum over groups of columns.
    height, width = cosines.shape
    size = int(np.clip((width / count / 8) ** 0.5 * 2, 1, _GROUP))
    groups = width // size
    maxima = cosines[:, : size * groups].reshape(height, size, groups).max(1)
    rest = np.s_[:, : width - size * groups]
    np.maximum(maxima[rest], cosines[:, size * groups :], out=maxima[rest])
    floors = np.partition(maxima, -count, 1)[:, -count, None]
    # Only the groups that reach it are read again.
    rows, firsts = np.divmod(np.flatnonzero(maxima >= floors), groups)
    columns = firsts[:, None] + groups * np.arange(size + 1)
    scores = cosines.take(rows[:, None] * width + columns, mode="clip")
    kept = np.flatnonzero((columns < width) & (scores >= floors[rows]))
    return rows[kept // (size + 1)], columns.take(kept)


def _rank_statistics(
    rows: np.ndarray, scores: np.ndarray, relevant: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Three (rows, count) expectations for each rank, over the orders of tied entries.

    They are: that it holds a classmate; that times the precision there; and that none came so far.
    """
    order = np.argsort(4.0 * rows - scores)  # By row, and then from the highest cosine down.
    rows, scores, found = rows[order], scores[order], np.r_[0, np.cumsum(relevant[order])]
    ties = np.flatnonzero(np.r_[True, (rows[1:] != rows[:-1]) | (scores[1:] != scores[:-1]), True])
    firsts = np.flatnonzero(np.diff(rows, prepend=-1))[:, None]
    places = firsts + np.arange(count)
    tie = np.searchsorted(ties, places, "right") - 1
    start, size = ties[tie], ties[tie + 1] - ties[tie]
    classmates, earlier_in_tie = found[start + size] - found[start], places - start
    hits = classmates / size
    before = (
        found[start] - found[firsts] + earlier_in_tie * (classmates - 1) / np.maximum(size - 1, 1)
    )
    misses = (1 - classmates / (size - earlier_in_tie)).clip(0).cumprod(1)
    return hits, hits * (before + 1) / np.arange(1, count + 1), misses


def retrieval(
    embeddings: Any,
    labels: Any,
    reference: Any = None,
    reference_labels: Any = None,
    *,
    ks: Sequence[int] = (1, 2, 4, 8, 10, 100),
) -> Retrieval:
    """Recall@K, R-precision and MAP@R of each row among the `reference`, or among the other rows.

    >>> found = retrieval([[1, 0], [1, 1], [0, 1], [-1, 9]], list("abab"), ks=[2])
    >>> found.recall_at, found.map_at_r
    ({2: 0.5}, 0.0)
    """
    x, classes, y, their_classes = _both_sets(embeddings, labels, reference, reference_labels)
    if not len(ks) or min(ks) < 1:
        raise FewshotError(f"`ks` must be whole numbers, at least 1, not {ks}.")
    itself = int(x is y)
    wanted = np.bincount(their_classes, minlength=classes.max() + 1)[classes] - itself
    if not (queries := int(np.count_nonzero(wanted))):
        raise FewshotError("No row has a classmate to find.")
    totals = np.zeros(len(ks) + 2)
    for rows, cosines in _cosines(x, y):
        count = min(max(*ks, wanted[rows].max()), len(y) - itself)
        row, column = _highest(cosines, count + itself)
        if itself:
            others = column != rows[row]
            row, column = row[others], column[others]
        relevant = classes[rows][row] == their_classes[column]
        hits, precisions, misses = _rank_statistics(row, cosines[row, column], relevant, count)
        shares = (np.arange(count) < wanted[rows, None]) / np.maximum(wanted[rows, None], 1)
        recalled = 1 - misses[wanted[rows] > 0][:, np.minimum(ks, count) - 1]
        totals += [*recalled.sum(0), np.sum(hits * shares), np.sum(precisions * shares)]
    *recalls, r_precision, map_at_r = (totals / queries).tolist()
    return Retrieval(dict(zip(ks, recalls, strict=True)), r_precision, map_at_r, queries)


def verification(
    embeddings: Any, labels: Any, reference: Any = None, reference_labels: Any = None
) -> Roc:
    """Same class or not, over all pairs of different rows, or of a row and a `reference` row.

    It has `auroc`, `equal_error_rate` and `true_accept_rate(false_accept_rate)`.

    >>> verification([[1, 0], [1, 0.1], [0, 1]], list("aab")).auroc
    1.0
    """
    x, classes, y, their_classes = _both_sets(embeddings, labels, reference, reference_labels)
    counts = np.zeros((2, 2 * _COSINE_LEVELS + 1), np.int64)
    for rows, cosines in _cosines(x, y):
        levels = np.rint(cosines.clip(-1, 1) * _COSINE_LEVELS).astype(np.int32) + _COSINE_LEVELS
        levels += (classes[rows, None] == their_classes) * np.int32(counts.shape[1])
        later = np.arange(len(y)) > rows[:, None]
        np.add.at(counts.ravel(), levels[later] if x is y else levels.ravel(), 1)
    return _curve(counts)


def open_set(embeddings: Any, labels: Any, reference: Any, reference_labels: Any) -> Roc:
    """How well a row's best cosine to the `reference` tells whether its class is among those.

    For a score of your own, such as a gallery's confidence, use `roc`.
    """
    x, classes, y, their_classes = _both_sets(embeddings, labels, reference, reference_labels)
    best = np.concatenate([cosines.max(1) for _, cosines in _cosines(x, y)])
    enrolled = np.isin(classes, their_classes)
    return roc(best[enrolled], best[~enrolled])
