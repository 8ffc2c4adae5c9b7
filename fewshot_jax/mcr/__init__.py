"""Maximal correlation in closed form: the best g for given features, and what follows from it.

The solves run on the host in float64, because whether a direction of the features is real or is
rounding decides the answer.
"""

from typing import Any, NamedTuple

import numpy as np

from fewshot_jax._runtime.arrays import namespace
from fewshot_jax.errors import FewshotError
from fewshot_jax.mcr.canonical import canonical_pairs
from fewshot_jax.mcr.ridge import Choice, Shrinkage, choose
from fewshot_jax.mcr.rows import Labelled, checked

__all__ = [
    "LabelModel",
    "MaximalCorrelations",
    "best_g",
    "maximal_correlations",
    "posterior",
    "probabilities",
    "transferability",
    "within_class_whitening",
]


class LabelModel(NamedTuple):
    """All that prediction needs besides f. Classes are in the order of `np.unique(labels)`."""

    mean: np.ndarray  # (k,) of the training features
    g: np.ndarray  # (classes, k), centred under the prior
    prior: np.ndarray  # (classes,)


class MaximalCorrelations(NamedTuple):
    """`(features - mean) @ projection` and `g[label]` correlate column by column.

    The second is white; so is the first, without shrinkage.
    """

    correlations: np.ndarray  # (r,), descending; r ≤ min(k, classes − 1)
    mean: np.ndarray  # (k,)
    projection: np.ndarray  # (k, r)
    g: np.ndarray  # (classes, r)
    prior: np.ndarray  # (classes,)
    shrinkage: float
    slopes: np.ndarray  # (r,) of g on those features; without shrinkage, the correlations

    def label_model(self) -> LabelModel:
        """The best g, in the coordinates of the original features."""
        return LabelModel(self.mean, (self.g * self.slopes) @ self.projection.T, self.prior)


def _adjusted(squared: np.ndarray, explained: float, dimensions: int) -> np.ndarray:
    """Shrink squared correlations, as an adjusted R² does, to what left-out rows confirm."""
    growth = dimensions * (1 - explained) / max(dimensions - squared.sum(), 1e-12)
    adjusted = np.clip(1 - growth * (1 - squared), 0, 1)
    # Clipping has added to the sum.
    return adjusted * min(1, dimensions * explained / max(adjusted.sum(), 1e-12))


def solve(rows: Labelled, choice: Choice, count: int | None = None) -> MaximalCorrelations:
    """The first `count` of `maximal_correlations`, for a caller that has the rows and spectrum."""
    spectrum, amount, explained = choice
    cross = spectrum.along(rows.cross) * choice.weights
    left, slopes, right = canonical_pairs(cross, rows.dimensions)
    # Shrinking the covariance shrinks its between-class part by the same factor.
    squared = np.minimum((1 - amount) * slopes**2, 1)
    if explained is not None:
        squared = _adjusted(squared, explained, rows.dimensions)
    g = left[:, :count] / np.sqrt(rows.prior)[:, None]
    projection = rows.widened(spectrum.of_columns(choice.weights[:, None] * right[:, :count]))
    correlations, slopes = np.sqrt(squared[:count]), slopes[:count]
    return MaximalCorrelations(correlations, rows.mean, projection, g, rows.prior, amount, slopes)


def maximal_correlations(
    features: Any, labels: Any, *, shrinkage: Shrinkage = "auto", sample_weight: Any = None
) -> MaximalCorrelations:
    """The correlations between linear maps of `features` (n, k) and functions of `labels` (n,).

    Args:
        shrinkage: "auto" chooses a ridge, and whether to standardise, by leaving each row out
            with its copies, and gives the correlations to expect on new rows. A number in [0, 1]
            moves the covariance of the standardised columns that far toward the identity, so 0 is
            the exact formula. "ledoit-wolf" picks such a number by Ledoit and Wolf's formula.
        sample_weight: (n,) non-negative. A 0 drops a row, and a 2 repeats it.

    >>> x = [[0.0], [1.0], [1.0], [2.0]]
    >>> maximal_correlations(x, list("aabb"), shrinkage=0).correlations.round(4)
    array([0.7071])
    """
    rows = checked(features, labels, sample_weight)
    return solve(rows, choose(rows, shrinkage))


def best_g(
    features: Any, labels: Any, *, shrinkage: Shrinkage = "auto", sample_weight: Any = None
) -> LabelModel:
    """The g that maximises the centred H-score: Σ⁺(E[f | y] − E f), with Σ under `shrinkage`.

    >>> best_g([[-1.0], [1.0]], [0, 1], shrinkage=0).g.round(4).tolist()
    [[-1.0], [1.0]]
    """
    found = maximal_correlations(features, labels, shrinkage=shrinkage, sample_weight=sample_weight)
    return found.label_model()


def transferability(
    features: Any, labels: Any, *, shrinkage: Shrinkage = "auto", sample_weight: Any = None
) -> float:
    """Twice the best H-score, from 0 to classes − 1. Higher transfers better.

    By default it is measured on rows left out of the fit, so noise of any width scores near 0.
    `shrinkage=0` gives tr(Σ⁺ cov E[f | Y]) (Bao et al., 2019), which grows with the width alone,
    and "ledoit-wolf" the score of Ibrahim et al. (2022).

    >>> round(transferability(np.eye(3)[[0, 0, 1, 1, 2, 2]], [0, 0, 1, 1, 2, 2]), 4)
    2.0
    """
    rows = checked(features, labels, sample_weight)
    choice = choose(rows, shrinkage)
    if shrinkage != "auto":
        return float(np.sum(solve(rows, choice).correlations ** 2))
    if choice.explained is None:
        raise FewshotError(
            "Copies aside, there is one row of each class, so any features fit alike"
        )
    return float(rows.dimensions * choice.explained)


def posterior(features: Any, model: LabelModel) -> np.ndarray:
    """P(y) · (1 + f̃(x) · g̃(y)) as (n, classes). Rows sum to one, but entries can be negative.

    It is plain array arithmetic, so JAX can trace it too.

    >>> posterior(np.array([[0.5]]), best_g([[-1.0], [1.0]], [0, 1], shrinkage=0)).round(4).tolist()
    [[0.25, 0.75]]
    """
    if np.ndim(features) != 2 or np.shape(features)[1:] != model.g.shape[1:]:
        raise FewshotError(
            f"`features` has shape {np.shape(features)} and `model.g` has shape {model.g.shape}, "
            "but they must have shapes (n, k) and (classes, k)"
        )
    return model.prior * (1 + (features - model.mean) @ model.g.T)


def onto_simplex(scores: np.ndarray) -> np.ndarray:
    """The distribution nearest to each row."""
    # Optax's projection would compile for every new number of rows, and in float32.
    excess = namespace(scores).sort(scores)[:, ::-1].cumsum(1) - 1
    level = (excess / np.arange(1, scores.shape[1] + 1)).max(1, keepdims=True)
    return (scores - level).clip(0)


def probabilities(features: Any, model: LabelModel) -> np.ndarray:
    """The distribution nearest to each row of the `posterior`. The best class stays the best.

    >>> probabilities(np.array([[3.0]]), best_g([[-1.0], [1.0]], [0, 1])).round(4).tolist()
    [[0.0, 1.0]]
    """
    return onto_simplex(np.asarray(posterior(features, model)))


def within_class_whitening(features: Any, labels: Any, amount: float) -> np.ndarray:
    """A (k, k) map that evens out the variance within classes, wholly as `amount` nears 1.

    After it, directions count by their correlation with the class, not by their size.
    """
    rows = checked(features, labels)
    residuals = rows.widened((rows.centred - rows.class_means[rows.classes]).T).T
    variances, directions = np.linalg.eigh(residuals.T @ residuals)
    relative = variances.clip(0) / max(variances.mean(), 1e-30)
    return directions / np.sqrt(amount * relative + 1 - amount)
