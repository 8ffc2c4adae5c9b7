"""How a gallery compares two embeddings: a cosine, after whitening by its own examples."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fewshot_jax._runtime.arrays import namespace
from fewshot_jax.open_set.views import Views

_MAX_ROWS, _RUN, _MAX_DIRECTIONS = 5000, 16, 192
# The ridge, in mean variances; and how much the spread between classes counts beside that within.
_RIDGE, _BETWEEN = 1.5, 0.3
# Either of these halves the strength of centring and whitening.
_FEW_CLASSES, _FEW_EXAMPLES = 2, 10
# With several views of the examples: the same two, and how much the spread among views counts.
_VIEW_RIDGE, _VIEW_BETWEEN, _VIEW_WEIGHT = 1.0, 0.1, 3.0
_ROWS_AT_ONCE = 4096


class Whitened(NamedTuple):
    """The cosine under the inner product I − DDᵀ, about `centre`.

    That is MCR's Σ⁻¹ with a ridge. In this form the examples need no whitened copy: a query is
    mapped twice instead, and only their lengths are kept.
    """

    centre: np.ndarray  # (width,)
    directions: np.ndarray  # D: (width, rank)

    def lengths(self, x: np.ndarray) -> np.ndarray:
        def of(part: np.ndarray) -> np.ndarray:
            part = part - self.centre
            along = part @ self.directions
            return np.sqrt(np.maximum(np.vecdot(part, part) - np.vecdot(along, along), 1e-12))

        return np.concatenate(
            [of(x[i : i + _ROWS_AT_ONCE]) for i in range(0, len(x), _ROWS_AT_ONCE)]
        )

    def similarities(self, queries: np.ndarray, x: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """(..., m, n) between queries (..., m, width) and `x` (..., n, width) of such lengths."""
        centred = queries.reshape(-1, len(self.centre)) - self.centre
        mapped = centred - centred @ self.directions @ self.directions.T
        mapped /= namespace(queries).vecdot(mapped, centred).clip(1e-12)[:, None] ** 0.5
        mapped = mapped.reshape(queries.shape)
        found = mapped @ x.mT
        found -= (mapped @ self.centre)[..., None]
        found /= lengths[..., None, :]
        return found


class Learned(NamedTuple):
    """A model's pair head in the cosine's place: 1 for equal images, about 0 for strangers."""

    compare: Callable[[np.ndarray, np.ndarray], np.ndarray]

    def lengths(self, x: np.ndarray) -> np.ndarray:
        return np.ones(len(x), np.float32)

    def similarities(self, queries: np.ndarray, x: np.ndarray, _: np.ndarray) -> np.ndarray:
        found = self.compare(*(each[None] if each.ndim == 2 else each for each in (queries, x)))
        return found.clip(max=1).reshape(*queries.shape[:-1], x.shape[-2])


Metric = Whitened | Learned


def whitened(
    x: np.ndarray, classes: np.ndarray, rows: np.ndarray, views: Views | None = None
) -> Whitened:
    """Fitted to these rows of `x`, given class by class. With no rows, the plain cosine."""
    rng, width = np.random.default_rng(0), x.shape[1]
    plain = Whitened(np.zeros(width, np.float32), np.zeros((width, 0), np.float32))
    if len(rows) < 2 - bool(views):
        return plain
    # The strength follows the whole gallery's size, so that a fit to part of it scores alike.
    count, whole = int(classes.max()) + 1, min(len(x), _MAX_ROWS)
    strength = count / (count + _FEW_CLASSES) * whole / (whole + _FEW_EXAMPLES)
    if len(x) > whole:  # Runs of neighbours, so that classmates stay together.
        runs = rng.permutation(len(x) // _RUN + 1) < whole / _RUN
        rows = rows[runs[np.arange(len(rows)) // _RUN]]
    _, starts, counts = np.unique(classes[rows], return_index=True, return_counts=True)
    spread = x[rows]
    means = np.stack([part.mean(0) for part in np.split(spread, starts[1:])])
    centre = means.mean(0)
    ridge, between = (_VIEW_RIDGE, _VIEW_BETWEEN) if views else (_RIDGE, _BETWEEN)
    spread -= np.repeat(means - between**0.5 * (means - centre), counts, 0)
    if views:
        spread = np.concatenate([spread, _VIEW_WEIGHT**0.5 * views.spread(rows)])
        whole += views.rows * whole // len(x)
    ridge *= float(np.vdot(spread, spread)) / strength / min(whole - 1, width)
    if ridge < 1e-10:
        return plain

    # The leading directions, by a randomised SVD: the ridge swamps the others.
    if len(spread) > _MAX_DIRECTIONS:
        probe = rng.standard_normal((min(_MAX_DIRECTIONS, width), len(spread)), np.float32)
        spread = np.linalg.qr(spread @ (probe @ spread).T).Q.T @ spread
    variances, mixing = np.linalg.eigh((spread @ spread.T).astype(np.float64))
    directions = spread.T @ (mixing / np.sqrt(variances.clip(0) + ridge)).astype(np.float32)
    return Whitened(strength * centre, directions)
