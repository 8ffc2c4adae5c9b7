"""Maximal correlation in closed form: the best g for given features, and what follows from it.

The solves run on the host in float64, because whether a direction of the features is real or is
rounding decides the answer.
"""

from typing import Any, Literal, NamedTuple

import numpy as np

Shrinkage = float | Literal["auto"]


class LabelModel(NamedTuple):
    """All that prediction needs besides f. Classes are in the order of `np.unique(labels)`."""

    mean: np.ndarray  # (k,) of the training features
    g: np.ndarray  # (classes, k), centred under the prior
    prior: np.ndarray  # (classes,)


class MaximalCorrelations(NamedTuple):
    """`(features - mean) @ projection` and `g[label]` are white, and correlate column by column."""

    correlations: np.ndarray  # (r,), descending; r ≤ min(k, classes − 1)
    mean: np.ndarray  # (k,)
    projection: np.ndarray  # (k, r)
    g: np.ndarray  # (classes, r)
    prior: np.ndarray  # (classes,)
    shrinkage: float

    def first(self, count: int | None) -> "MaximalCorrelations":
        """Only the `count` most correlated features."""
        return self._replace(
            correlations=self.correlations[:count],
            projection=self.projection[:, :count],
            g=self.g[:, :count],
        )

    def label_model(self) -> LabelModel:
        """The best g, in the coordinates of the original features."""
        return LabelModel(self.mean, (self.g * self.correlations) @ self.projection.T, self.prior)


def _checked(features: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    x, labels = np.asarray(features), np.asarray(labels)
    if x.ndim != 2 or 0 in x.shape or labels.shape != x.shape[:1]:
        raise ValueError(
            f"`features` has shape {x.shape} and `labels` has shape {labels.shape}, "
            "but they must have shapes (n, k) and (n,)"
        )
    if not np.isfinite(x).all():
        raise ValueError("`features` holds NaN or infinity")
    return x, np.unique(labels, return_inverse=True)[1]


def _class_means(x: np.ndarray, classes: np.ndarray) -> np.ndarray:
    counts = np.bincount(classes)
    return np.add.reduceat(x[np.argsort(classes)], np.cumsum(counts) - counts) / counts[:, None]


def _ledoit_wolf(centred: np.ndarray, variances: np.ndarray) -> float:
    """Ledoit and Wolf's shrinkage from the spectrum: scikit-learn's would cost k² a row."""
    n, k = centred.shape
    distance = np.sum(variances**2) - variances.sum() ** 2 / max(k, 1)
    noise = (np.mean(np.sum(centred**2, 1) ** 2) - np.sum(variances**2)) / n
    return float(np.clip(noise / distance, 0, 1)) if distance > 0 else 0.0


def maximal_correlations(
    features: Any, labels: Any, *, shrinkage: Shrinkage = 0.0
) -> MaximalCorrelations:
    """The correlations between linear maps of `features` (n, k) and functions of `labels` (n,).

    Columns are standardised, so their units never matter; constant and repeated ones add nothing.
    `shrinkage` in [0, 1] moves their covariance toward the identity, and "auto" picks the amount
    by Ledoit and Wolf's formula.

    >>> maximal_correlations([[0.0], [1.0], [1.0], [2.0]], list("aabb")).correlations.round(4)
    array([0.7071])
    """
    if shrinkage != "auto" and (isinstance(shrinkage, str) or not 0 <= shrinkage <= 1):
        raise ValueError(f"`shrinkage` must be 'auto' or between 0 and 1, but is {shrinkage!r}")
    given, classes = _checked(features, labels)
    x = given.astype(np.float64)
    n, mean, varying = len(x), x.mean(0), np.ptp(x, axis=0) > 0
    x = (x - mean)[:, varying]
    spread = x.std(0)
    x /= spread

    _, singular, directions = np.linalg.svd(
        np.linalg.qr(x, mode="r") if n > x.shape[1] else x, full_matrices=False
    )
    variances = singular**2 / n
    # A direction no larger than the rounding of the input's own type is not information.
    single = given.dtype.itemsize < 8 and not np.issubdtype(given.dtype, np.integer)
    rounding = (1e-7 if single else 1e-13) ** 2 * (1 + (mean[varying] / spread) ** 2)
    real = variances > directions**2 @ rounding + 1e-24 * variances.sum()
    amount = _ledoit_wolf(x, variances) if shrinkage == "auto" else shrinkage
    whitening = directions[real].T / np.sqrt((1 - amount) * variances[real] + amount)

    prior = np.bincount(classes) / n
    root = np.sqrt(prior)[:, None]
    dependence = root * _class_means(x, classes) @ whitening
    left, correlations, right = np.linalg.svd(dependence, full_matrices=False)
    rank = min(len(correlations), len(prior) - 1)
    projection = np.zeros((len(mean), rank))
    projection[varying] = whitening @ right[:rank].T / spread[:, None]
    g = left[:, :rank] / root
    return MaximalCorrelations(correlations[:rank], mean, projection, g, prior, amount)


def best_g(features: Any, labels: Any, *, shrinkage: Shrinkage = 0.0) -> LabelModel:
    """The g that maximises the centred H-score for these features: Σ⁺(E[f | y] − E f).

    >>> best_g([[-1.0], [1.0]], [0, 1]).g.round(4).tolist()
    [[-1.0], [1.0]]
    """
    return maximal_correlations(features, labels, shrinkage=shrinkage).label_model()


def transferability(features: Any, labels: Any, *, shrinkage: Shrinkage = 0.0) -> float:
    """tr(Σ⁺ cov E[f | Y]) (Bao et al., 2019): twice the best H-score. Higher transfers better.

    With as many independent columns as rows, any features reach the ceiling of classes − 1. Use
    `shrinkage="auto"` there, which gives the score of Ibrahim et al. (2022).

    >>> round(transferability(np.eye(3)[[0, 1, 2, 2]], [0, 1, 2, 2]), 4)
    2.0
    """
    found = maximal_correlations(features, labels, shrinkage=shrinkage)
    # Shrinking the covariance shrinks its between-class part by the same factor.
    return float((1 - found.shrinkage) * np.sum(found.correlations**2))


def posterior(features: Any, model: LabelModel) -> np.ndarray:
    """P(y) · (1 + f̃(x) · g̃(y)) as (n, classes). Rows sum to one, but entries can be negative.

    It is plain array arithmetic, so JAX can trace it too.

    >>> posterior(np.array([[0.5]]), best_g([[-1.0], [1.0]], [0, 1])).round(4).tolist()
    [[0.25, 0.75]]
    """
    if np.ndim(features) != 2 or np.shape(features)[1:] != model.g.shape[1:]:
        raise ValueError(
            f"`features` has shape {np.shape(features)} and `model.g` has shape {model.g.shape}, "
            "but they must have shapes (n, k) and (classes, k)"
        )
    return model.prior * (1 + (features - model.mean) @ model.g.T)


def probabilities(features: Any, model: LabelModel) -> np.ndarray:
    """The distribution nearest to each row of the `posterior`. The best class stays the best.

    >>> probabilities(np.array([[3.0]]), best_g([[-1.0], [1.0]], [0, 1])).round(4).tolist()
    [[0.0, 1.0]]
    """
    # Optax's simplex projection would compile for every new number of rows, and in float32.
    values = np.asarray(posterior(features, model))
    excess = np.cumsum(np.sort(values)[:, ::-1], 1) - 1
    level = np.max(excess / np.arange(1, values.shape[1] + 1), 1, keepdims=True)
    return np.maximum(values - level, 0)


def within_class_whitening(features: Any, labels: Any, amount: float) -> np.ndarray:
    """A (k, k) map that evens out the variance within classes, wholly as `amount` nears 1.

    After it, directions count by their correlation with the class, not by their size.
    """
    given, classes = _checked(features, labels)
    x = given.astype(np.float64)
    residuals = x - _class_means(x, classes)[classes]
    variances, directions = np.linalg.eigh(residuals.T @ residuals)
    relative = variances.clip(0) / max(variances.mean(), 1e-30)
    return directions / np.sqrt(amount * relative + 1 - amount)
