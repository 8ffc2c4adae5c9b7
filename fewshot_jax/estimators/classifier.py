"""Maximal correlation regression as a scikit-learn classifier.

The closed form is least squares on one-hot labels. That hides classes that lie between others, and
its scores are no probabilities, so the classifier goes on from it to minimise the cross-entropy.
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn import base
from sklearn.utils import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from fewshot_jax import mcr
from fewshot_jax.estimators.network import BATCH_SIZE, Network, Scaler, Trainer, require_count
from fewshot_jax.evaluation.calibration import best_sharpness
from fewshot_jax.mcr import ridge, rows
from fewshot_jax.mcr.canonical import LinearMap, Spectrum, quick_spectra
from fewshot_jax.mcr.groups import checked_groups, find_groups

_WEIGHT_DECAY, _ITERATIONS = 0.1, 100
_TYPICAL_ROWS = 300  # With this many, the ridge is in proportion to the columns' redundancy.
_CURVATURE = 0.02  # of the cross-entropy near its minimum, as a share of that at zero


def _calibrated(data: rows.Labelled, model: mcr.LabelModel) -> LinearMap:
    """The closed form's scores, times the factor that makes their softmax fit the labels best."""
    slopes = model.g.T * model.prior
    scores = data.centred @ slopes[data.varying] + model.prior
    # Labels are smoothed, since a few rows that are all right do not show that all will be.
    doubt = 1 / (data.count + 2)

    def cross_entropy(factor: float) -> float:
        logs = log_softmax(factor * scores, 1)
        own = logs[np.arange(len(logs)), data.classes]
        return -data.shares @ ((1 - doubt) * own + doubt * logs.mean(1))

    factor = best_sharpness(cross_entropy, data.shares @ np.ptp(scores, axis=1))
    return LinearMap(model.mean, factor * slopes, factor * model.prior)


def _penalty(data: rows.Labelled, spectrum: Spectrum) -> float:
    """The ridge on the logits: a prior that weights are of size 1 in units of the noise."""
    variances, directions = spectrum
    if not len(variances):
        return 0.0
    count, columns = data.count, len(data.spread)
    means = np.sqrt(data.prior)[:, None] * data.class_means @ directions
    # The covariance within classes. The total covariance counts as one more observation of it.
    freedom = max(count - len(data.prior), 0) + 1
    within = ((count + 1) * np.diag(variances) - count * means.T @ means) / freedom
    noise = min(np.trace(within), variances.sum()) / columns
    # Columns that move together, as pixels do, are fewer in effect: (tr Σ)² / tr Σ², once the part
    # that sampling adds is taken off. They need a larger ridge, and more so with more rows.
    redundancy = columns * (np.sum(within**2) / np.trace(within) ** 2 - 1 / freedom)
    growth = np.sqrt(count / _TYPICAL_ROWS)
    return noise * (1 + max(redundancy - 1, 0) * growth) / count


def _refined(data: rows.Labelled, spectrum: Spectrum) -> LinearMap:
    """The logits that minimise the cross-entropy under a ridge, along the spectrum's directions."""
    variances, classes = spectrum.variances, len(data.prior)
    penalty = _penalty(data, spectrum)
    # In these coordinates the loss is nearly round, so L-BFGS needs few steps.
    whitening = spectrum.whitening(penalty * classes / _CURVATURE)
    white = np.c_[data.centred @ whitening, np.ones(len(data.centred))]
    penalties = np.r_[penalty / (variances + penalty * classes / _CURVATURE), 0][:, None]
    start = np.r_[(data.class_means @ whitening).T, np.log(data.prior)[None]]
    own = np.arange(len(white)), data.classes

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        table = flat.reshape(start.shape)
        logits = white @ table
        logits -= logits.max(1, keepdims=True)
        own_logits = logits[own]
        errors = np.exp(logits, out=logits)
        totals = errors.sum(1)
        errors *= (data.shares / totals)[:, None]
        errors[own] -= data.shares
        value = data.shares @ (np.log(totals) - own_logits) + np.sum(penalties * table**2) / 2
        return value, (white.T @ errors + penalties * table).ravel()

    options = {"maxiter": _ITERATIONS, "ftol": 1e-5, "gtol": 1e-7}
    found = minimize(loss, start.ravel(), jac=True, method="L-BFGS-B", options=options)
    table = found.x.reshape(start.shape)
    return LinearMap(data.mean, data.widened(whitening @ table[:-1]), table[-1])


def _trained_network(
    trainer: Trainer, x: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> Network:
    from fewshot_jax.models import LabelHScore

    # Rows are drawn in an order that depends only on their values. A repeated row and a heavier
    # one then give the same batches.
    order = np.lexsort((labels, np.sum(x * trainer.rng.normal(size=x.shape[1]), 1)))
    ends, seed = np.cumsum(weights[order]), trainer.rng.randint(2**31)

    def sample(step: int) -> np.ndarray:
        draws = np.random.default_rng([seed, step]).uniform(0, ends[-1], BATCH_SIZE)
        return order[np.searchsorted(ends, draws)]

    classes = int(labels.max()) + 1
    f, loss = trainer.mlp(classes), LabelHScore(classes)
    trained = trainer.train(f, loss, x, labels, batch_size=BATCH_SIZE, sampler=sample)
    return Network.of(trained.variables["params"])


class MCRClassifier(
    base.ClassNamePrefixFeaturesOutMixin,
    base.ClassifierMixin,
    base.TransformerMixin,
    base.BaseEstimator,
):
    """Maximal correlation regression (Xu and Huang, 2020) on any feature matrix.

    Args:
        n_components: how many of the ordered features to keep; by default all, at most classes − 1.
        shrinkage: "auto" regularises as the rows suggest, and refines the closed form's scores on
            the cross-entropy. A number from 0 to 1, or "ledoit-wolf", predicts with the closed form
            itself; 0 is the paper's formula.
        class_weight: a dict from label to weight, or "balanced" to weigh all classes alike.
        hidden_layer_sizes: empty for a linear f. Otherwise f is a network of this width or
            these widths, trained on the H-score; the rest is then applied to its outputs.
        max_steps, learning_rate, random_state: for that training.

    Attributes:
        classes_: the labels, in the order of `predict_proba`'s columns.
        correlations_: the maximal correlations, one for each column of `transform`.

    >>> MCRClassifier().fit([[0.0], [1.0], [4.0], [5.0]], list("aabb")).predict([[4.5]]).tolist()
    ['b']
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        shrinkage: mcr.Shrinkage = "auto",
        class_weight: dict[Any, float] | str | None = None,
        hidden_layer_sizes: int | Sequence[int] = (),
        max_steps: int = 500,
        learning_rate: float = 1e-2,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.shrinkage = shrinkage
        self.class_weight = class_weight
        self.hidden_layer_sizes = hidden_layer_sizes
        self.max_steps = max_steps
        self.learning_rate = learning_rate
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """A `sample_weight` of 0 drops a row, and 2 repeats it. `groups` are left out whole."""
        trainer = Trainer.of(self, _WEIGHT_DECAY)
        ridge.require_shrinkage(self.shrinkage, "auto", "ledoit-wolf")
        if self.n_components is not None:
            require_count("n_components", self.n_components)
        X, y = validate_data(self, X, y, dtype=(np.float64, np.float32, np.float16))
        check_classification_targets(y)
        counts = rows.checked_weights(sample_weight, len(X))
        weights = counts * self._class_weights(y, counts)
        kept = slice(None) if weights.all() else weights > 0
        if groups is not None:
            groups = checked_groups(groups, len(X))[kept]
        X, y, counts, weights = X[kept], y[kept], counts[kept], weights[kept]
        self.classes_, labels = np.unique(y, return_inverse=True)
        groups = find_groups(X, labels, groups, counts)
        self.network_: Network | None = None
        if trainer.hidden:
            self.scaler_ = Scaler.fit(rows.centred(X, groups, weights))
            self.network_ = _trained_network(trainer, self.scaler_(X), labels, weights)
        features = rows.centred(self._features(X), groups, weights)
        data = rows.Labelled(**vars(features), classes=labels)
        choice = ridge.choose(data, self.shrinkage)
        self.solution_ = mcr.solve(data, choice).first(self.n_components)
        self.correlations_ = self.solution_.correlations
        self._n_features_out = len(self.correlations_)
        self.logits_ = self._fit_logits(data, choice.spectrum)
        return self

    def _class_weights(self, y: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """For each row, the weight of its class."""
        classes, labels = np.unique(y, return_inverse=True)
        if self.class_weight == "balanced":
            totals = np.bincount(labels, counts)[labels]
            return np.divide(counts.sum(), totals, out=np.zeros(len(y)), where=totals > 0)
        weights = compute_class_weight(self.class_weight, classes=classes, y=y)[labels]
        return rows.checked_weights(weights, len(y), "class_weight")

    def _fit_logits(self, data: rows.Labelled, spectrum: Spectrum) -> LinearMap:
        if self.shrinkage != "auto":
            return _calibrated(data, self.solution_.label_model())
        if self.n_components is not None:
            kept = self.solution_.projection[data.varying]
            [inner] = quick_spectra(data.centred @ kept, data.shares, np.ones(kept.shape[1]))
            spectrum = inner._replace(directions=kept @ inner.directions)
        return _refined(data, spectrum)

    def _features(self, X: np.ndarray) -> np.ndarray:
        return X if self.network_ is None else self.network_(self.scaler_(X))

    def _checked_features(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "logits_")
        return self._features(validate_data(self, X, dtype=np.float64, reset=False))

    def _logits(self, X: Any) -> np.ndarray:
        features = self._checked_features(X)
        return self.logits_(features)

    def transform(self, X: Any) -> np.ndarray:
        """The maximally correlated features, most correlated first."""
        return (self._checked_features(X) - self.solution_.mean) @ self.solution_.projection

    def decision_function(self, X: Any) -> np.ndarray:
        """(n, classes) logits; for two classes, the (n,) log-odds of the second."""
        logits = self._logits(X)
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: Any) -> np.ndarray:
        """(n, classes) distributions, with columns in the order of `classes_`. No entry is 0."""
        return np.maximum(softmax(self._logits(X), 1), np.finfo(float).tiny)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row."""
        best = self._logits(X).argmax(1)
        return self.classes_[best]
