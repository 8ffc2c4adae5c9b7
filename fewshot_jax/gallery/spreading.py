"""Spreading a few labels over a pile's embeddings, and choosing the rows to label next."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fewshot_jax import diffusion
from fewshot_jax.open_set import metric
from fewshot_jax.open_set.class_scores import Layout, best_classes
from fewshot_jax.open_set.metric import Whitened
from fewshot_jax.open_set.rule import Matches

# A graph is dense. So a large pile is cut into random parts, each of which meets the examples.
MAX_PART, MAX_EXAMPLES = 3000, 2000
UNLABELLED = -1
_CLASSMATES = 3  # So many neighbours of a row show how a class may vary.


class Settings(NamedTuple):
    """`experiments.photos.piles` chooses these."""

    ridge: float = 0.02  # of the whitening, as a share of all the variance between neighbours
    least_spread: float = 0.02  # A label that reaches a row more faintly says nothing of it.
    least_share: float = 0.6  # of a typical row's score, below which a row is of no class
    sharpness: float = 6.0  # of the confidences


DEFAULTS = Settings()


def _nearest(cosines: np.ndarray, count: int) -> np.ndarray:
    """Marks each row's nearest others."""
    others, place = cosines - 3 * np.eye(len(cosines), dtype=cosines.dtype), -count
    place = max(place, 1 - len(cosines))
    return others >= np.partition(others, place)[:, place, None]


class _Graph(NamedTuple):
    plain: np.ndarray  # the cosines between centred rows
    cosines: np.ndarray  # the same, where what differs between neighbours counts less
    kernel: np.ndarray


def _graph(x: np.ndarray, ridge: float) -> _Graph:
    centred = Whitened(x.mean(0), np.ones_like(x[0]), x[:0].T)
    plain = centred.similarities(x, x, centred.lengths(x))
    near = _nearest(plain, _CLASSMATES).astype(np.float32)
    spread = x - near @ x / near.sum(1, keepdims=True)
    directions = metric.directions(spread, ridge * float(np.vdot(spread, spread)) + 1e-12)
    whitened = centred._replace(directions=directions)
    cosines = whitened.similarities(x, x, whitened.lengths(x)).clip(-1, 1)
    kernel = diffusion.kernel(cosines, _nearest(cosines, diffusion.NEIGHBOURS))
    return _Graph(plain, cosines, kernel)


def _examples(classes: np.ndarray) -> np.ndarray:
    """The labelled rows. Where there are too many, the largest classes lose some."""
    rows = np.flatnonzero(classes != UNLABELLED)
    if len(rows) > MAX_EXAMPLES:
        rows = rows[np.argsort(Layout(classes[rows]).places, kind="stable")[:MAX_EXAMPLES]]
    return rows


def _parts(classes: np.ndarray) -> list[np.ndarray]:
    """The unlabelled rows, cut afresh as labels are added."""
    rows = np.flatnonzero(classes == UNLABELLED)
    rows = np.random.default_rng(len(rows)).permutation(rows)
    return [np.sort(part) for part in np.array_split(rows, -(-len(rows) // MAX_PART) or 1)]


def suggestions(x: np.ndarray, classes: np.ndarray, settings: Settings = DEFAULTS) -> Iterator[int]:
    """Unlabelled rows, each the one whose label would most lower the variance that remains.

    That is a Gaussian process's variance, which is highest in large groups. As in k-means++, the
    squared distance to the labelled rows counts too, so that small groups have their turn.
    """
    asked = _examples(classes)
    for part in filter(len, _parts(classes)):
        count = len(asked)
        _, cosines, kernel = _graph(x[np.concatenate([asked, part])], settings.ridge)
        closest = cosines[count:, :count].max(1, initial=0)
        noisy = kernel[:count, :count] + diffusion.RIDGE * np.eye(count, dtype=kernel.dtype)
        across = kernel[:count, count:]
        left = kernel[count:, count:] - across.T @ np.linalg.solve(noisy, across)
        chosen: list[int] = []
        for _ in part:
            variances = left.diagonal() + diffusion.RIDGE
            gains = np.vecdot(left, left) / variances * (1 - closest) ** 2
            gains[chosen] = -np.inf
            chosen.append(best := int(gains.argmax()))
            yield int(part[best])
            left -= np.outer(left[best], left[best] / variances[best])
            closest = np.maximum(closest, cosines[count + best, count:])
        asked = np.concatenate([asked, part[chosen]])[:MAX_EXAMPLES]


def _scores(
    graph: _Graph, classes: np.ndarray, ways: int, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's class scores, as shares of a typical best one; and its score for no class.

    The first rows are the examples of `classes`. A score is the label that has spread to a row,
    plus the cosine to the mean of the other rows that the class has won.
    """
    count, kernel = len(classes), graph.kernel
    one_hot = np.eye(classes.max() + 1, dtype=kernel.dtype)[classes]
    noisy = kernel[:count, :count] + diffusion.RIDGE * np.eye(count, dtype=kernel.dtype)
    spread = kernel[:, :count] @ np.linalg.solve(noisy, one_hot)
    reached = spread > settings.least_spread
    total, members = diffusion.with_class_means(spread, graph.cosines, one_hot, eligible=reached)
    is_reached = reached.any(1)
    is_reached[:count] = True
    # Whitening hides what sets a lone stranger apart, so the plain cosine has an equal say in that.
    # It is to the class's mean or, for a class of several kinds, to its nearest example.
    best = total[:, :ways].argmax(1)[:, None]
    to_mean = np.take_along_axis(diffusion.to_means(graph.plain, members), best, 1)[:, 0]
    plain = np.maximum(to_mean, graph.plain[:, :count].max(1, where=classes == best, initial=-1))
    plain /= max(np.median(plain[is_reached]), 1e-6)
    shares = total / max(np.median(total.max(1)[is_reached]), 1e-6)
    no_class = np.maximum(shares[:, ways:].max(1, initial=0), 2 * settings.least_share - plain)
    return shares[:, :ways], np.where(is_reached, no_class, np.maximum(no_class, shares.max(1)))


def matches(
    x: np.ndarray, classes: np.ndarray, ways: int, count: int, settings: Settings = DEFAULTS
) -> Matches:
    """Each unlabelled row's `count` best classes. Rows of the class `ways` are strangers."""
    examples, shape = _examples(classes), (len(x), min(count, ways))
    found = Matches(
        np.zeros(shape, int), np.zeros(shape), np.zeros(shape, int), np.zeros(len(x), bool)
    )
    for part in filter(len, _parts(classes)):
        graph = _graph(x[np.concatenate([examples, part])], settings.ridge)
        scores = _scores(graph, classes[examples], ways, settings)
        shares, no_class = (each[len(examples) :] for each in scores)
        chances = diffusion.softmax(settings.sharpness * np.column_stack([shares, no_class]))
        best, top = best_classes(shares, shape[1])
        found.classes[part], found.known[part] = best, top[:, 0] > no_class
        found.confidences[part] = np.take_along_axis(chances, best, 1)
        to_examples = graph.cosines[len(examples) :, : len(examples)]
        for rank, column in enumerate(best.T):
            own = np.where(classes[examples] == column[:, None], to_examples, -np.inf)
            found.nearest[part, rank] = examples[own.argmax(1)]
    return found
