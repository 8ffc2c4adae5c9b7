"""Maximal correlation regression of a number, as a scikit-learn regressor with quantiles."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn import base
from sklearn.utils.validation import check_is_fitted, validate_data

from fewshot_jax.estimators import learned
from fewshot_jax.estimators.columns import Columns
from fewshot_jax.mcr import expectation
from fewshot_jax.mcr.expectation import Distribution

_HELD_OUT, _DECAY = 4000, 1.0
_WEIGHTS = np.array([1, 0.4, 0.4, 0.4])  # of the functions of y: its mean matters most
_NORMAL_ENOUGH = 0.9  # Ranks are rough, so only columns with long tails gain from them.
_MAX_BENT_COLUMNS = 64
_SMALLEST_ERROR = 0.15  # of the median one, so that the logarithm has no long tail


def _functions_of(y: np.ndarray) -> np.ndarray:
    """Uncorrelated ones: y itself, then smooth functions of its rank, which tell of its spread."""
    g = np.c_[(y - y.mean()) / y.std(), expectation.waves(y, len(_WEIGHTS))[:, 1:]]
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

    _parameter_constraints: ClassVar = learned.SETTINGS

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

    def fit(self, X: Any, y: Any) -> Self:
        """`X` is (n, k), and `y` (n,)."""
        self._validate_params()
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True, ensure_min_samples=3)
        y, training = y.astype(np.float64), learned.Training.of(self, _DECAY)
        self.linear_, errors = expectation.fit(X, y[:, None])
        self.columns_ = Columns.fit(X, _NORMAL_ENOUGH)
        # Errors are always those on unseen rows. But `f` is the plain fit: beside the columns, a
        # left-out prediction would give its row's error away.
        x, f = self.columns_(X), self.linear_(X)
        self.networks_: list[learned.Network] = []
        if training.hidden and np.ptp(y):
            masks, g = learned.folds(len(X), _HELD_OUT, training.rng), _functions_of(y)
            self.networks_ = [training.networks(x, g, held)[0] for held in masks]
            said = [each(x[held]) for each, held in zip(self.networks_, masks, strict=True)]
            rows = np.concatenate([np.flatnonzero(held) for held in masks])
            x, y, f = x[rows], y[rows, None], np.c_[f[rows], np.concatenate(said)]
            self.blend_, errors = expectation.fit(np.c_[y - errors[rows], f[:, 1]], y)
        self._fit_noise(x, f, errors[:, 0])
        return self

    def _fit_noise(self, x: np.ndarray, f: np.ndarray, errors: np.ndarray) -> None:
        """The size of the errors given x, then the distribution of what that leaves."""
        self.summaries_ = Columns.fit(f)
        cues, sizes = self._cues(x, f), np.abs(errors)
        floor = _SMALLEST_ERROR * (np.median(sizes) or sizes.mean()) + 1e-300
        logs = np.log(sizes + floor)[:, None]
        self.log_scale_, unexplained = expectation.fit(cues, logs)
        self.log_range_ = (logs - unexplained).min(), (logs - unexplained).max()
        self.noise_ = Distribution.fit(cues, errors / np.exp(logs - unexplained)[:, 0])

    def _cues(self, x: np.ndarray, f: np.ndarray) -> np.ndarray:
        """What the noise may depend on: the columns and the predictions, straight and bent."""
        both = np.c_[self.summaries_(f), x].clip(-4, 4)
        bent = both[:, : f.shape[1]] if x.shape[1] > _MAX_BENT_COLUMNS else both
        return np.c_[both, np.abs(bent), np.maximum(bent - 1, 0), np.maximum(-bent - 1, 0)]

    def _predict(self, X: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mean, with the scaled columns and all that the linear fit and the networks say."""
        check_is_fitted(self, "noise_")
        X = validate_data(self, X, dtype=np.float64, reset=False)
        x, f = self.columns_(X), self.linear_(X)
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
            raise ValueError(f"`quantiles` must lie between 0 and 1, but are {quantiles!r}")
        cues = self._cues(x, f)
        scale = np.exp(self.log_scale_(cues).clip(*self.log_range_))
        found = mean + scale * self.noise_.quantiles(cues, chances.ravel())
        return found.reshape(len(found), *chances.shape)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """(rows, 2) bounds that hold y with this chance, and leave equal chances on either side."""
        if not 0 < coverage < 1:
            raise ValueError(f"`coverage` must lie between 0 and 1, but is {coverage!r}")
        return self.predict_quantiles(X, [(1 - coverage) / 2, (1 + coverage) / 2])
