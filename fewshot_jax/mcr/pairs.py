"""The closed form for two views of numbers, with its ridge and correlations from held-out rows."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from fewshot_jax.mcr import ridge
from fewshot_jax.mcr.canonical import canonical_pairs, quick_spectra
from fewshot_jax.mcr.ridge import Choice
from fewshot_jax.mcr.rows import Rows, centred

Shrinkage = float | Literal["auto"]
_RIDGES = (1e-8, 1e-4, 1e-3, 1e-2, 1e-1, 1, 10)  # in mean eigenvalues
_STANDARD_ERRORS = 2.0


class Side(NamedTuple):
    mean: np.ndarray  # (k,)
    projection: np.ndarray  # (k, r)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return (features - self.mean) @ self.projection


class Fold(NamedTuple):
    """Both views of all rows, and the rows that had no part in making them."""

    x: np.ndarray
    y: np.ndarray
    held_out: np.ndarray  # (n,) bool


def _choices(rows: Rows, shrinkage: Shrinkage, longest: int) -> list[Choice]:
    if shrinkage != "auto" or not rows.varying.any():
        return [ridge.choose(rows, shrinkage)] * (1 + len(_RIDGES) * (shrinkage == "auto"))
    [spectrum] = quick_spectra(rows.centred, rows.shares, ridge.likely_scales(rows)[0])
    # The first stands unless the rows overrule it. It vanishes as they outnumber the columns.
    ridges = np.array([min(longest / rows.count, 1) ** 2, *_RIDGES]) * spectrum.variances.mean()
    return [Choice(spectrum, each / (1 + each)) for each in ridges]


def _white_in_order(rows: Rows, choice: Choice, projection: np.ndarray) -> Side:
    """A ridge leaves the components correlated. Gram-Schmidt mends that, and keeps the first."""
    variances, directions = choice.spectrum
    scores = np.sqrt(variances)[:, None] * projection
    triangle = np.linalg.qr(scores, mode="r")
    triangle *= np.sign(np.diag(triangle))[:, None]
    return Side(rows.mean, rows.widened(directions @ projection @ np.linalg.inv(triangle)))


def _solutions(
    x: np.ndarray, y: np.ndarray, count: int, shrinkage: Shrinkage, only: slice = slice(None)
) -> Iterator[tuple[Side, Side]]:
    """One for each ridge in question. There are fewer components if a view lacks directions."""
    views = centred(x), centred(y)
    longest = max(rows.centred.shape[1] for rows in views)
    first, second = (_choices(rows, shrinkage, longest) for rows in views)
    cross = views[1].centred.T @ views[0].centred / len(x)
    cross = second[0].spectrum.directions.T @ cross @ first[0].spectrum.directions
    for own, other in zip(first[only], second[only], strict=True):
        weights = other.weights[:, None]
        left, _, right = canonical_pairs(weights * cross, np.diag(own.weights), count)
        yield (
            _white_in_order(views[0], own, right),
            _white_in_order(views[1], other, weights * left),
        )


def _held_out_components(folds: Iterable[Fold], count: int, shrinkage: Shrinkage) -> np.ndarray:
    """(view, ridge, held-out row, component), scaled to a mean square of one."""
    parts = []
    for x, y, held in folds:
        solutions = _solutions(x[~held], y[~held], count, shrinkage)
        found = np.array([(f(x[held]), g(y[held])) for f, g in solutions]).swapaxes(0, 1)
        parts.append(np.pad(found, [(0, 0)] * 3 + [(0, count - found.shape[-1])]))
    both = np.concatenate(parts, 2)
    return both / np.sqrt(np.maximum(np.mean(both**2, 2, keepdims=True), 1e-30))


def solve(
    x: np.ndarray, y: np.ndarray, folds: Iterable[Fold], count: int, shrinkage: Shrinkage
) -> tuple[Side, Side, np.ndarray]:
    """The maps of `x` and `y`, fitted to all rows; and their correlations as `folds` show them."""
    from scipy.optimize import isotonic_regression

    u, v = _held_out_components(folds, count, shrinkage)
    correlations = np.mean(u * v, 1)
    best = int(correlations.sum(1).argmax())
    # Each row's influence on the sum of the correlations.
    influence = np.sum(u * v - correlations[:, None] * (u**2 + v**2) / 2, 2)
    doubt = np.std(influence[best] - influence[0]) / np.sqrt(influence.shape[1])
    best *= bool(np.sum(correlations[best] - correlations[0]) > _STANDARD_ERRORS * doubt)
    [(f, g)] = _solutions(x, y, count, shrinkage, slice(best, best + 1))
    # The true ones descend, so neighbours that chance has put out of order share their mean.
    return f, g, isotonic_regression(correlations[best], increasing=False).x.clip(0, 1)
