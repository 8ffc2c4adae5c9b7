"""The most correlated functions of two views, as a scikit-learn transformer."""

from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import base
from sklearn.utils import check_array
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted, validate_data

from fewshot_jax.estimators import learned
from fewshot_jax.estimators.columns import Columns
from fewshot_jax.mcr import pairs
from fewshot_jax.mcr.pairs import Fold

# Each further fold to measure on costs a solve or a training, so wide problems hold out fewer rows.
_HELD_OUT, _NARROW, _MIN_HELD_OUT = 50_000, 64, 2000
_DECAY = 0.1
_TYPES = (np.float64, np.float32, np.float16)


class MaximalCorrelation(
    base.ClassNamePrefixFeaturesOutMixin, base.TransformerMixin, base.BaseEstimator
):
    """The most correlated functions of paired rows: two views, or inputs and a numeric target.

    On the training rows, each side's components have mean zero and the identity as covariance.

    Args:
        n_components: how many pairs of functions to find.
        hidden_layer_sizes: empty for linear functions, which is regularised CCA. Otherwise each
            side is a network of these widths, trained on the H-score.
        shrinkage: "auto" chooses a ridge on held-out rows. A number from 0 to 1 moves the
            covariance of the standardised columns that far toward the identity; 0 is plain CCA.
        max_steps, learning_rate: for the networks.
        random_state: for the networks, and for which rows are held out.

    Attributes:
        correlations_: one for each component, descending, and measured on held-out rows.

    >>> x = np.random.default_rng(0).normal(size=(5000, 2))
    >>> MaximalCorrelation(1).fit(x[:, :1], x @ [3, 4]).correlations_.round(1)
    array([0.6])
    """

    _parameter_constraints: ClassVar = learned.SETTINGS | {
        "n_components": [Interval(Integral, 1, None, closed="left")],
        "shrinkage": [Interval(Real, 0, 1, closed="both"), StrOptions({"auto"})],
    }

    def __init__(
        self,
        n_components: int = 1,
        *,
        hidden_layer_sizes: Any = (),
        shrinkage: pairs.Shrinkage = "auto",
        max_steps: int = 1000,
        learning_rate: float = 1e-2,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.hidden_layer_sizes = hidden_layer_sizes
        self.shrinkage = shrinkage
        self.max_steps = max_steps
        self.learning_rate = learning_rate
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        return tags

    def _second_view(self, Y: Any, count: int) -> np.ndarray:
        if Y is None:
            raise ValueError("MaximalCorrelation requires y to be passed, but the target y is None")
        Y = check_array(Y, input_name="Y", dtype=_TYPES, ensure_2d=False)
        if len(Y) != count:
            raise ValueError(f"X has {count} rows and Y has {len(Y)}, but they must be paired")
        return Y.reshape(count, -1)

    def _require_directions(self, count: int, where: str) -> None:
        if count < self.n_components:
            raise ValueError(f"`n_components` is {self.n_components}, but {where} only {count}")

    def fit(self, X: Any, Y: Any) -> Self:
        """`X` (n, k) and `Y` (n, m) or (n,) hold a row for each pair."""
        self._validate_params()
        X = validate_data(self, X, dtype=_TYPES)
        views, training = (X, self._second_view(Y, len(X))), learned.Training.of(self, _DECAY)
        width = max(*(view.shape[1] for view in views), *training.hidden, _NARROW)
        wanted = max(_HELD_OUT * _NARROW**2 // width**2, _MIN_HELD_OUT)
        masks = learned.folds(len(X), wanted, training.rng)
        for name, view in zip("XY", views, strict=True):
            if not np.ptp(view, axis=0).any():
                raise ValueError(f"{name} is the same in every row, so nothing correlates with it")
        self.networks_: list[tuple[Columns, learned.Network]] = []
        if training.hidden:
            self._require_directions(training.hidden[-1], "the last hidden layer's width is")
            columns = [Columns.fit(view) for view in views]
            x, y = (scale(view) for scale, view in zip(columns, views, strict=True))
            found = [training.networks(x, y, held, self.n_components) for held in masks]
            self.networks_ = list(zip(columns, found[0], strict=True))
            folds = [
                Fold(f.hidden(x), g.hidden(y), held)
                for (f, g), held in zip(found, masks, strict=True)
            ]
        else:
            narrower = min(view.shape[1] for view in views)
            self._require_directions(narrower, "without hidden layers, the narrower view gives")
            folds = [Fold(*views, held) for held in masks]
        *sides, correlations = pairs.solve(*folds[0][:2], folds, self.n_components, self.shrinkage)
        self._require_directions(sides[0].projection.shape[1], "the directions that vary number")
        self.sides_, self.correlations_ = sides, correlations
        self.n_targets_, self._n_features_out = views[1].shape[1], self.n_components
        return self

    def _components(self, side: int, view: np.ndarray) -> np.ndarray:
        if self.networks_:
            columns, network = self.networks_[side]
            view = network.hidden(columns(view))
        return self.sides_[side](view)

    def transform(self, X: Any, Y: Any = None) -> Any:
        """The components of `X`, most correlated first; with `Y`, those of both."""
        check_is_fitted(self, "sides_")
        X = validate_data(self, X, dtype=np.float64, reset=False)
        if Y is None:
            return self._components(0, X)
        if (Y := self._second_view(Y, len(X))).shape[1] != self.n_targets_:
            raise ValueError(f"Y has {Y.shape[1]} columns, but had {self.n_targets_} in `fit`")
        return self._components(0, X), self._components(1, Y)

    def score(self, X: Any, y: Any) -> float:
        """The sum of the components' correlations on these rows."""
        u, v = (np.asarray(each) for each in self.transform(X, self._second_view(y, len(X))))
        u, v = u - u.mean(0), v - v.mean(0)
        lengths = np.linalg.norm(u, axis=0) * np.linalg.norm(v, axis=0)
        return float(np.sum(np.sum(u * v, 0) / np.maximum(lengths, 1e-30)))
