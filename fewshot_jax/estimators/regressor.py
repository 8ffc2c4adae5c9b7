"""Maximal correlation regression of a number, as a scikit-learn regressor with quantiles."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.optimize import nnls
from scipy.stats import rankdata
from sklearn import base
from sklearn.utils.validation import check_is_fitted, validate_data

from fewshot_jax import mcr
from fewshot_jax.errors import FewshotError
from fewshot_jax.estimators.network import BATCH_SIZE, Network, Scaler, Trainer, held_out_folds
from fewshot_jax.mcr import ridge
from fewshot_jax.mcr.canonical import LinearMap
from fewshot_jax.mcr.groups import Groups, find_groups
from fewshot_jax.mcr.rows import Measured, centred

_HELD_OUT_ROWS, _BATCHES_AN_EPOCH, _WEIGHT_DECAY = 4000, 16, 0.5
_WEIGHTS = np.array([1, 0.4, 0.4, 0.4])  # of the functions of y: its mean matters most
_NORMAL_ENOUGH = 0.9  # Ranks are rough, so only columns with long tails gain from them.
_MAX_HINGED_COLUMNS = 64
_SMALLEST_ERROR = 0.15  # of the median one, so that the logarithm has no long tail
_COSINES, _MAX_LEVELS, _CALIBRATION_ROWS, _ROWS_AT_ONCE = 6, 999, 10_000, 1024


def _ridge_regression(
    features: np.ndarray, targets: np.ndarray, groups: Groups
) -> tuple[LinearMap, np.ndarray]:
    """The map from (n, k) to (n, m), and each row's residual had its group been left out."""
    intercepts = targets.mean(0)
    rows = Measured(**vars(centred(features, groups)), values=targets - intercepts)
    spectrum, shrinkage, _ = ridge.choose(rows, "auto")
    amount = shrinkage / (1 - shrinkage)
    slopes = spectrum.of_columns((spectrum.along(rows.cross) / (spectrum.variances + amount)).T)
    [residuals] = ridge.left_out_residuals(rows, spectrum, [amount], rows.predictable)
    return LinearMap(rows.mean, rows.widened(slopes), intercepts), residuals


def _blend(predictions: np.ndarray, y: np.ndarray) -> LinearMap:
    """The best sum of left-out predictions, with no negative weight.

    A mean that leaves a row out falls as that row rises, so a negative weight could recover y.
    """
    mean = predictions.mean(0)
    weights, _ = nnls(predictions - mean, y[:, 0] - y.mean())
    return LinearMap(mean, weights[:, None], y.mean())


def _cosines(values: np.ndarray, count: int) -> np.ndarray:
    """(n, count) white functions of the values' ranks, from the smoothest on. Ties are alike."""
    shares = (rankdata(values) - 0.5) / len(values)
    return np.sqrt(2) * np.cos(np.pi * np.outer(shares, np.arange(1, count + 1)))


def _chances_below(expected_cosines: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """For each row, the chance of lying below each of `count` equally likely levels."""
    g = _cosines(np.arange(count + 1), _COSINES)  # of the gaps between the levels
    for start in range(0, len(expected_cosines), _ROWS_AT_ONCE):
        posterior = (1 + expected_cosines[start : start + _ROWS_AT_ONCE] @ g.T) / len(g)
        # No gap is ruled out, so that every chance has one level.
        yield from np.cumsum(0.99 * mcr.onto_simplex(posterior) + 0.01 / len(g), 1)[:, :-1]


def _levels(values: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """Quantiles under which a new value is equally likely to fall in any of the n + 1 gaps."""
    return np.quantile(values, chances, method="weibull")


class Distribution(NamedTuple):
    """MCR's P(u | x) = P(u)(1 + E[g | x] · g(u)) for a white g, calibrated on left-out rows."""

    levels: np.ndarray  # equally likely values of u, ascending
    expected_cosines: LinearMap
    left_out: np.ndarray  # for some rows, the chance that was given to a lower u than theirs

    @classmethod
    def fit(cls, features: np.ndarray, u: np.ndarray, groups: Groups) -> Self:
        count, g = min(len(u), _MAX_LEVELS), _cosines(u, _COSINES)
        levels = _levels(u, np.arange(1, count + 1) / (count + 1))
        expected, residuals = _ridge_regression(features, g, groups)
        some = np.random.default_rng(0).permutation(len(u))[:_CALIBRATION_ROWS]
        below = _chances_below((g - residuals)[some], count)
        left_out = [np.interp(own, levels, row) for own, row in zip(u[some], below, strict=True)]
        return cls(levels, expected, np.array(left_out))

    def quantiles(self, features: np.ndarray, chances: np.ndarray) -> np.ndarray:
        """The values of u below which each row lies with these chances, as (n, chances)."""
        tail = np.minimum(chances, 1 - chances).min(initial=0.5)
        needed = int(np.ceil(1 / tail - 1 - 1e-6))
        if needed > len(self.levels):
            raise FewshotError(
                f"A tail of {tail:.3g} takes {needed:,} training rows to tell, and this fit can "
                f"use {len(self.levels):,}"
            )
        asked = _levels(self.left_out, chances)
        below = _chances_below(self.expected_cosines(features), len(self.levels))
        return np.array([np.interp(asked, row, self.levels) for row in below])


def _functions_of(y: np.ndarray) -> np.ndarray:
    """The networks' uncorrelated targets: y itself, then smooth functions of its rank."""
    g = np.c_[(y - y.mean()) / y.std(), _cosines(y, len(_WEIGHTS))[:, 1:]]
    basis, triangle = np.linalg.qr(g - g.mean(0))
    lengths = np.diag(triangle) / np.sqrt(len(y))
    return basis * np.sqrt(len(y)) * np.sign(lengths) * (np.abs(lengths) > 1e-6) * _WEIGHTS


class MCRRegressor(base.RegressorMixin, base.BaseEstimator):
    """E[y | x] by maximal correlation regression, and from the same fit the quantiles of y.

    Args:
        hidden_layer_sizes: empty for a linear mean, under a ridge chosen by leaving each row out.
            Otherwise f is also learned on the H-score, by a network of these widths.
        max_steps, learning_rate, random_state: for that training.

    >>> rng = np.random.default_rng(0)
    >>> x = rng.uniform(-1, 1, (5000, 1))
    >>> fitted = MCRRegressor().fit(x, 2 * x[:, 0] + rng.uniform(-1, 1, 5000))
    >>> fitted.predict([[0.5]]).round(1), fitted.predict_interval([[0.5]], 0.8).round(1)
    (array([1.]), array([[0.2, 1.8]]))
    """

    def __init__(
        self,
        *,
        hidden_layer_sizes: Any = (),
        max_steps: int = 2000,
        learning_rate: float = 1e-2,
        random_state: Any = 0,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.max_steps = max_steps
        self.learning_rate = learning_rate
        self.random_state = random_state

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """`X` is (n, k), and `y` (n,). The rows of each of `groups` are held out together."""
        trainer = Trainer.of(self, _WEIGHT_DECAY)
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True, ensure_min_samples=3)
        y = y.astype(np.float64)[:, None]
        groups = find_groups(X, y, groups)
        self.linear_, errors = _ridge_regression(X, y, groups)
        self.scaler_ = Scaler.fit(centred(X, groups)).with_ranks(X, _NORMAL_ENOUGH)
        # The errors are those of left-out rows, but `f` is the fit to all rows. Beside the columns,
        # a left-out prediction would give its row's error away.
        x, f = self.scaler_(X), self.linear_(X)
        self.networks_: list[Network] = []
        if trainer.hidden and np.ptp(y):
            masks, g = held_out_folds(groups, _HELD_OUT_ROWS, trainer.rng), _functions_of(y[:, 0])
            # Few rows are soon learned, and gain from the noise of small batches.
            size = int(np.clip(len(x) // _BATCHES_AN_EPOCH, BATCH_SIZE // 8, BATCH_SIZE))
            layers, folds = [(*trainer.hidden, g.shape[1])], [(~held, held) for held in masks]
            self.networks_ = [f for [f] in trainer.train((x, g), layers, folds, size)]
            outputs = [each(x[held]) for each, held in zip(self.networks_, masks, strict=True)]
            rows = np.concatenate([np.flatnonzero(held) for held in masks])
            x, y, groups = x[rows], y[rows], groups.take(rows)
            f = np.c_[f[rows], np.concatenate(outputs)]
            self.blend_ = _blend(left_out := np.c_[y - errors[rows], f[:, 1]], y)
            errors = y - self.blend_(left_out)
        self._fit_noise(x, f, errors[:, 0], groups)
        return self

    def _fit_noise(self, x: np.ndarray, f: np.ndarray, errors: np.ndarray, groups: Groups) -> None:
        """Fit the size of the errors given x, and then the distribution of the errors over it."""
        self.output_scaler_ = Scaler.fit(centred(f, groups)).with_ranks(f)
        features, sizes = self._noise_features(x, f), np.abs(errors)
        floor = _SMALLEST_ERROR * (np.median(sizes) or sizes.mean()) + 1e-300
        logs = np.log(sizes + floor)[:, None]
        self.log_scale_, unexplained = _ridge_regression(features, logs, groups)
        expected = (logs - unexplained)[:, 0]
        self.log_range_ = expected.min(), expected.max()
        self.noise_ = Distribution.fit(features, errors / np.exp(expected), groups)

    def _noise_features(self, x: np.ndarray, f: np.ndarray) -> np.ndarray:
        """What the noise may depend on: the predictions, the columns, and hinges of them."""
        both = np.c_[self.output_scaler_(f), x].clip(-4, 4)
        hinged = both[:, : f.shape[1]] if x.shape[1] > _MAX_HINGED_COLUMNS else both
        return np.c_[both, np.abs(hinged), np.maximum(hinged - 1, 0), np.maximum(-hinged - 1, 0)]

    def _predict(self, X: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mean, the scaled columns, and the outputs of the linear fit and the networks."""
        check_is_fitted(self, "noise_")
        X = validate_data(self, X, dtype=np.float64, reset=False)
        x, f = self.scaler_(X), self.linear_(X)
        if not self.networks_:
            return f, x, f
        f = np.c_[f, np.mean([each(x) for each in self.networks_], 0)]
        return self.blend_(f[:, :2]), x, f

    def predict(self, X: Any) -> np.ndarray:
        """E[y | x] for each row."""
        return self._predict(X)[0][:, 0]

    def predict_quantiles(self, X: Any, quantiles: Any) -> np.ndarray:
        """(rows, quantiles) values of y, or (rows,) for one number. They never cross."""
        mean, x, f = self._predict(X)
        chances = np.asarray(quantiles, np.float64)
        if chances.ndim > 1 or not ((chances > 0) & (chances < 1)).all():
            raise FewshotError(f"`quantiles` must lie between 0 and 1, but are {quantiles!r}")
        features = self._noise_features(x, f)
        scale = np.exp(self.log_scale_(features).clip(*self.log_range_))
        found = mean + scale * self.noise_.quantiles(features, chances.ravel())
        return found.reshape(len(found), *chances.shape)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """(rows, 2) bounds that hold y with this chance, and leave equal chances on either side."""
        if not 0 < coverage < 1:
            raise FewshotError(f"`coverage` must lie between 0 and 1, but is {coverage!r}")
        return self.predict_quantiles(X, [(1 - coverage) / 2, (1 + coverage) / 2])
