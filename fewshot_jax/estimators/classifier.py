"""Maximal correlation regression as a scikit-learn classifier.

The closed form is least squares on one-hot labels. That hides classes that lie between others, and
its scores are no probabilities, so the classifier goes on from it to minimise the cross-entropy.
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy.special import log_softmax, softmax
from sklearn import base
from sklearn.utils import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from fewshot_jax import mcr
from fewshot_jax.estimators import logistic
from fewshot_jax.estimators.network import TYPES, Network, Scaler, Trainer, require_count
from fewshot_jax.evaluation.calibration import best_sharpness
from fewshot_jax.mcr import ridge, rows
from fewshot_jax.mcr.canonical import LinearMap, Spectrum, quick_spectrum
from fewshot_jax.mcr.groups import checked_groups, find_groups

_WEIGHT_DECAY = 0.1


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


def _trained_network(
    trainer: Trainer, x: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> Network:
    # Rows are drawn in an order that depends only on their values. A repeated row and a heavier
    # one then give the same batches.
    order = np.lexsort((labels, np.sum(x * trainer.rng.normal(size=x.shape[1]), 1)))
    classes, weights = int(labels.max()) + 1, weights[order]
    sides = x[order], labels[order, None] == np.arange(classes)
    [(f, _)] = trainer.train(sides, [(*trainer.hidden, classes), (classes,)], [(weights, weights)])
    return f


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
        X, y = validate_data(self, X, y, dtype=TYPES)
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
        self.solution_ = mcr.solve(data, choice, self.n_components)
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
            inner = quick_spectrum(data.centred @ kept, data.shares, np.ones(kept.shape[1]))
            spectrum = inner._replace(factors=[kept, *inner.factors])
        # A network has seen every row, and a group's rows give each other away.
        return logistic.fit(data, spectrum, self.network_ is None and not data.groups.given)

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
