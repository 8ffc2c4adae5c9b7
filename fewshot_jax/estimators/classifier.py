"""Maximal correlation regression as a scikit-learn classifier."""

import functools
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import optax
from sklearn import base
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from fewshot_jax import mcr
from fewshot_jax.estimators import learned
from fewshot_jax.mcr import canonical, readout, ridge, rows

_BATCH_SIZE = 256


@functools.lru_cache(4)
def _adam(rate: float, steps: int) -> optax.GradientTransformation:
    """One object for equal settings, so that fitting again does not compile again."""
    return optax.adam(optax.linear_schedule(rate, 0, steps))


class MCRClassifier(
    base.ClassNamePrefixFeaturesOutMixin,
    base.ClassifierMixin,
    base.TransformerMixin,
    base.BaseEstimator,
):
    """Maximal correlation regression (Xu and Huang, 2020) on any feature matrix.

    Args:
        n_components: how many of the ordered features to keep; by default all, at most classes − 1.
        shrinkage: "auto" regularises as the rows suggest, and refines the closed form's scores for
            their projection onto probabilities. A number from 0 to 1, or "ledoit-wolf", predicts
            with the closed form itself; 0 is the paper's formula.
        hidden_layer_sizes: empty for a linear f. Otherwise f is a ReLU network of this width or
            these widths, trained on the H-score; the rest is then applied to its outputs.
        max_steps, learning_rate, random_state: for that training.

    Attributes:
        classes_: the labels, in the order of `predict_proba`'s columns.
        correlations_: the maximal correlations, one for each column of `transform`.

    >>> MCRClassifier().fit([[0.0], [1.0], [4.0], [5.0]], list("aabb")).predict([[4.5]]).tolist()
    ['b']
    """

    _parameter_constraints: ClassVar = learned.SETTINGS | {
        "n_components": [Interval(Integral, 1, None, closed="left"), None],
        "shrinkage": [Interval(Real, 0, 1, closed="both"), StrOptions({"auto", "ledoit-wolf"})],
    }

    def __init__(
        self,
        n_components: int | None = None,
        *,
        shrinkage: mcr.Shrinkage = "auto",
        hidden_layer_sizes: int | Sequence[int] = (),
        max_steps: int = 500,
        learning_rate: float = 1e-2,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.shrinkage = shrinkage
        self.hidden_layer_sizes = hidden_layer_sizes
        self.max_steps = max_steps
        self.learning_rate = learning_rate
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """A `sample_weight` of 0 drops a row, and one of 2 repeats it."""
        self._validate_params()
        hidden = learned.widths(self.hidden_layer_sizes)
        X, y = validate_data(self, X, y, dtype=(np.float64, np.float32, np.float16))
        check_classification_targets(y)
        weights = rows.checked_weights(sample_weight, len(X))
        if not weights.all():
            X, y, weights = (each[weights > 0] for each in (X, y, weights))
        self.classes_, labels = np.unique(y, return_inverse=True)
        self.layers_ = self._learn(X.astype(float), labels, weights, hidden) if hidden else []
        data = rows.checked(self._features(X), labels, weights)
        choice = ridge.choose(data, self.shrinkage)
        self.solution_ = mcr.solve(data, choice).first(self.n_components)
        self.correlations_ = self.solution_.correlations
        self._n_features_out = len(self.correlations_)
        self.readout_ = self._readout(data, choice.spectrum)
        return self

    def _readout(self, data: rows.Labelled, spectrum: canonical.Spectrum) -> readout.Readout:
        if self.shrinkage != "auto":
            mean, g, prior = self.solution_.label_model()
            return readout.Readout(mean, g.T * prior, prior)
        if self.n_components is not None:
            kept = self.solution_.projection[data.varying]
            [inner] = canonical.quick_spectra(
                data.centred @ kept, data.shares, np.ones(len(kept.T))
            )
            spectrum = inner._replace(directions=kept @ inner.directions)
        return readout.refined(data, spectrum)

    def _learn(
        self, X: np.ndarray, labels: np.ndarray, weights: np.ndarray, hidden: tuple[int, ...]
    ) -> learned.Layers:
        from fewshot_jax.models import MLP, LabelHScore
        from fewshot_jax.training.api import train

        rng, classes = check_random_state(self.random_state), len(self.classes_)
        self.scaler_ = StandardScaler().set_output(transform="default")
        self.scaler_.fit(X, sample_weight=weights)
        x = self.scaler_.transform(X)

        # Drawn in an order of their own, a repeated row and a heavier one give the same batches.
        order = np.lexsort((labels, np.sum(X * rng.normal(size=X.shape[1]), 1)))
        ends, seed = np.cumsum(weights[order]), int(rng.randint(2**31))

        def sample(step: int) -> np.ndarray:
            draws = np.random.default_rng([seed, step]).uniform(0, ends[-1], _BATCH_SIZE)
            return order[np.searchsorted(ends, draws)]

        trained = train(
            MLP(hidden, classes),
            LabelHScore(classes),
            x.astype(np.float32),
            labels,
            steps=self.max_steps,
            batch_size=_BATCH_SIZE,
            optimizer=_adam(self.learning_rate, self.max_steps),
            sampler=sample,
            seed=seed,
            progress=False,
        )
        return learned.layers_of(trained.variables["params"])

    def _features(self, X: np.ndarray) -> np.ndarray:
        for number, layer in enumerate(self.layers_):
            X = np.maximum(X, 0) if number else self.scaler_.transform(X.astype(float))
            X = X @ layer["kernel"] + layer["bias"]
        return X

    def _checked_features(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._features(validate_data(self, X, dtype=np.float64, reset=False))

    def transform(self, X: Any) -> np.ndarray:
        """The maximally correlated features, most correlated first."""
        return (self._checked_features(X) - self.solution_.mean) @ self.solution_.projection

    def predict_proba(self, X: Any) -> np.ndarray:
        """(n, classes) distributions, with columns in the order of `classes_`."""
        features = self._checked_features(X)
        return self.readout_.probabilities(features)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]
