"""Maximal correlation regression as a scikit-learn classifier."""

import itertools
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import jax
import numpy as np
import optax
from sklearn import base
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from fewshot_jax import losses, mcr

_BATCH_SIZE = 256
_ADAM = optax.scale_by_adam()


def _hidden(layers: Sequence[Any], x: Any) -> Any:
    """Runs in JAX to train, and in float64 NumPy to predict."""
    for kernel, bias in layers:
        x = x @ kernel + bias
        x = x * (x > 0)
    return x


@jax.jit
def _ascend(params: Any, state: Any, x: Any, labels: Any, rate: float) -> tuple[Any, Any]:
    def score(params: Any) -> jax.Array:
        layers, output, table = params
        return losses.label_hscore(_hidden(layers, x) @ output, labels, table, center=True)

    updates, state = _ADAM.update(jax.grad(score)(params), state)
    return optax.tree.add_scale(params, rate, updates), state


class MCRClassifier(
    base.ClassNamePrefixFeaturesOutMixin,
    base.ClassifierMixin,
    base.TransformerMixin,
    base.BaseEstimator,
):
    """Maximal correlation regression (Xu and Huang, 2020) on any feature matrix.

    Args:
        n_components: how many of the ordered features to keep; by default all, at most classes − 1.
        shrinkage: from 0 to 1, or "auto". Use "auto" where rows are few beside the columns.
        hidden_layer_sizes: empty for the closed form. Otherwise f is a ReLU network of these
            widths, trained on the H-score; the closed form is then applied to its outputs.
        max_steps, learning_rate, random_state: for that training.

    Attributes:
        classes_: the labels, in the order of `predict_proba`'s columns.
        correlations_: the maximal correlations, one for each column of `transform`.

    >>> MCRClassifier().fit([[0.0], [1.0], [4.0], [5.0]], list("aabb")).predict([[4.5]]).tolist()
    ['b']
    """

    _parameter_constraints: ClassVar = {
        "n_components": [Interval(Integral, 1, None, closed="left"), None],
        "shrinkage": [Interval(Real, 0, 1, closed="both"), StrOptions({"auto"})],
        "hidden_layer_sizes": ["array-like"],
        "max_steps": [Interval(Integral, 1, None, closed="left")],
        "learning_rate": [Interval(Real, 0, None, closed="neither")],
        "random_state": ["random_state"],
    }

    def __init__(
        self,
        n_components: int | None = None,
        *,
        shrinkage: mcr.Shrinkage = 0.0,
        hidden_layer_sizes: Sequence[int] = (),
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

    def fit(self, X: Any, y: Any) -> Self:
        self._validate_params()
        X, y = validate_data(self, X, y, dtype=(np.float64, np.float32))
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        self.layers_ = self._learn(X, labels) if len(self.hidden_layer_sizes) else []
        found = mcr.maximal_correlations(self._features(X), labels, shrinkage=self.shrinkage)
        self.solution_ = found.first(self.n_components)
        self.correlations_ = self.solution_.correlations
        self._n_features_out = len(self.correlations_)
        return self

    def _learn(self, X: np.ndarray, labels: np.ndarray) -> list[Any]:
        rng, classes = check_random_state(self.random_state), len(self.classes_)
        self.scaler_ = StandardScaler().set_output(transform="default").fit(X)
        x = self.scaler_.transform(X)

        def dense(inputs: int, outputs: int) -> np.ndarray:
            return rng.normal(0, inputs**-0.5, (inputs, outputs))

        widths = [X.shape[1], *self.hidden_layer_sizes]
        layers = [(dense(a, b), np.zeros(b)) for a, b in itertools.pairwise(widths)]
        params = (layers, dense(widths[-1], classes), dense(classes, classes))
        state = _ADAM.init(params)
        for rate in np.linspace(self.learning_rate, 0, self.max_steps, endpoint=False):
            rows = rng.randint(0, len(x), _BATCH_SIZE)
            params, state = _ascend(params, state, x[rows], labels[rows], rate)
        layers, output, _ = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), params)
        return [*layers, output]

    def _features(self, X: np.ndarray) -> np.ndarray:
        if not self.layers_:
            return X
        return _hidden(self.layers_[:-1], self.scaler_.transform(X)) @ self.layers_[-1]

    def _checked_features(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._features(validate_data(self, X, dtype=np.float64, reset=False))

    def transform(self, X: Any) -> np.ndarray:
        """The maximally correlated features, most correlated first."""
        return (self._checked_features(X) - self.solution_.mean) @ self.solution_.projection

    def predict_proba(self, X: Any) -> np.ndarray:
        return mcr.probabilities(self._checked_features(X), self.solution_.label_model())

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]
