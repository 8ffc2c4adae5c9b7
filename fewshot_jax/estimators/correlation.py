"""The most correlated functions of the two sides of paired data, as a scikit-learn transformer."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.optimize import isotonic_regression
from sklearn import base
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from fewshot_jax._runtime.arrays import unit_rows
from fewshot_jax.errors import FewshotError
from fewshot_jax.estimators import network
from fewshot_jax.estimators.network import NARROW, TYPES, Network, Scaler, Trainer
from fewshot_jax.mcr import ridge
from fewshot_jax.mcr.canonical import LinearMap, canonical_pairs, quick_spectrum
from fewshot_jax.mcr.groups import Groups, find_groups
from fewshot_jax.mcr.ridge import Choice, Shrinkage
from fewshot_jax.mcr.rows import Rows, centred

_RIDGES = (1e-8, 1e-4, 1e-3, 1e-2, 1e-1, 1, 10)  # in mean eigenvalues
# Each further fold to measure on costs a solve or a training, so wide problems hold out fewer rows.
_HELD_OUT_IF_NARROW, _MIN_HELD_OUT = 50_000, 2000
_WEIGHT_DECAY = 0.1


class Fold(NamedTuple):
    """The features of both sides for all rows, and the rows that had no part in learning them."""

    x: np.ndarray
    y: np.ndarray
    held_out: np.ndarray  # (n,) bool


def _candidates(rows: Rows, shrinkage: Shrinkage, widest: int) -> list[Choice]:
    """The ridges to compare on held-out rows. The first is the default."""
    if shrinkage != "auto":
        return [ridge.choose(rows, shrinkage)]
    if not rows.varying.any():
        return [ridge.choose(rows, 0)] * (1 + len(_RIDGES))
    spectrum = quick_spectrum(rows.centred, rows.shares, ridge.likely_scales(rows)[0])
    # The default vanishes as the rows outnumber the columns.
    return [Choice.ridge(spectrum, each) for each in (min(widest / rows.count, 1) ** 2, *_RIDGES)]


def _whitened(rows: Rows, choice: Choice, pairs: np.ndarray) -> LinearMap:
    """A ridge leaves the components correlated. Gram-Schmidt mends that, and keeps the first."""
    spectrum, projection = choice.spectrum, choice.weights[:, None] * pairs
    triangle = np.linalg.qr(np.sqrt(spectrum.variances)[:, None] * projection, mode="r")
    triangle *= np.sign(np.diag(triangle))[:, None]
    matrix = spectrum.of_columns(projection @ np.linalg.inv(triangle))
    return LinearMap(rows.mean, rows.widened(matrix))


def _solutions(
    x: Rows, y: Rows, count: int, shrinkage: Shrinkage, only: slice = slice(None)
) -> Iterator[tuple[LinearMap, LinearMap]]:
    """The two maps for each candidate. They have fewer components if a side lacks directions."""
    widest = max(x.centred.shape[1], y.centred.shape[1])
    of_x, of_y = _candidates(x, shrinkage, widest), _candidates(y, shrinkage, widest)
    cross = of_y[0].spectrum.scores.T @ of_x[0].spectrum.scores / len(x.centred)
    for for_x, for_y in zip(of_x[only], of_y[only], strict=True):
        left, _, right = canonical_pairs(np.outer(for_y.weights, for_x.weights) * cross, count)
        yield _whitened(x, for_x, right), _whitened(y, for_y, left)


def _held_out_components(
    folds: list[Fold], groups: Groups, count: int, shrinkage: Shrinkage
) -> np.ndarray:
    """(side, candidate, held-out row, component), scaled to a mean square of one."""
    parts = []
    for x, y, held in folds:
        rest = groups.take(~held)
        solutions = _solutions(centred(x[~held], rest), centred(y[~held], rest), count, shrinkage)
        found = np.array([(f(x[held]), g(y[held])) for f, g in solutions]).swapaxes(0, 1)
        parts.append(np.pad(found, [(0, 0)] * 3 + [(0, count - found.shape[-1])]))
    both = np.concatenate(parts, 2)
    return both / np.sqrt(np.maximum(np.mean(both**2, 2, keepdims=True), 1e-30))


def _solve(
    folds: list[Fold], groups: Groups, count: int, shrinkage: Shrinkage
) -> tuple[LinearMap, LinearMap, np.ndarray]:
    """The maps of the first fold's features, fitted to all rows, and the held-out correlations."""
    u, v = _held_out_components(folds, groups, count, shrinkage)
    correlations = np.mean(u * v, 1)
    best = int(correlations.sum(1).argmax())
    # The standard error of the gain over the default comes from each group's influence on it.
    influence = np.sum(u * v - correlations[:, None] * (u**2 + v**2) / 2, 2)
    numbers = np.concatenate([groups.numbers[fold.held_out] for fold in folds])
    error = np.linalg.norm(np.bincount(numbers, influence[best] - influence[0])) / len(numbers)
    if np.sum(correlations[best] - correlations[0]) <= ridge.STANDARD_ERRORS * error:
        best = 0
    x, y = centred(folds[0].x, groups), centred(folds[0].y, groups)
    [(f, g)] = _solutions(x, y, count, shrinkage, slice(best, best + 1))
    # The true ones descend, so neighbours that chance has put out of order share their mean.
    return f, g, isotonic_regression(correlations[best], increasing=False).x.clip(0, 1)


def _either(Y: Any, y: Any) -> Any:
    """The second side is `Y` in the literature, and `y` to scikit-learn's tools."""
    if Y is not None and y is not None:
        raise FewshotError("`Y` and `y` are two names for one argument, so give only one")
    return y if Y is None else Y


def _is_text(column: np.ndarray) -> bool:
    return column.dtype.kind in "OUS" and any(isinstance(each, str | bytes) for each in column)


class MaximalCorrelation(
    base.ClassNamePrefixFeaturesOutMixin, base.TransformerMixin, base.BaseEstimator
):
    """The most correlated functions of paired rows: two modalities, or inputs and a target.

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

    def __init__(
        self,
        n_components: int = 1,
        *,
        hidden_layer_sizes: Any = (),
        shrinkage: Shrinkage = "auto",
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

    def _read_y(self, Y: Any, count: int, reset: bool = False) -> np.ndarray:
        """`Y` as numbers, with a one-hot code for each column of text."""
        if Y is None:
            raise FewshotError(
                "MaximalCorrelation requires y to be passed, but the target y is None"
            )
        names = list(getattr(Y, "columns", []))
        if isinstance(Y, list | tuple):  # NumPy would turn the numbers beside text into text.
            Y = np.array(Y, object)
        Y = check_array(Y, input_name="Y", dtype=None, ensure_2d=False)
        if len(Y) != count:
            raise FewshotError(f"X has {count} rows and Y has {len(Y)}, but they must be paired")
        Y = Y.reshape(count, -1)
        if reset:
            self.target_names_, self.n_targets_ = names, Y.shape[1]
            self.text_columns_ = np.array([_is_text(column) for column in Y.T])
            self.text_encoder_ = OneHotEncoder(sparse_output=False).set_output(transform="default")
        if Y.shape[1] != self.n_targets_:
            raise FewshotError(f"Y has {Y.shape[1]} columns, but had {self.n_targets_} in `fit`")
        if names and self.target_names_ and names != self.target_names_:
            raise FewshotError(f"Y has the columns {names}, but had {self.target_names_} in `fit`")
        if self.text_columns_.any():
            encode = self.text_encoder_.fit_transform if reset else self.text_encoder_.transform
            Y = np.c_[Y[:, ~self.text_columns_].astype(float), encode(Y[:, self.text_columns_])]
        return check_array(Y, input_name="Y", dtype=TYPES)

    def _require_directions(self, count: int, where: str) -> None:
        if count < self.n_components:
            raise FewshotError(f"`n_components` is {self.n_components}, but {where} only {count}")

    def fit(self, X: Any, Y: Any = None, *, y: Any = None, groups: Any = None) -> Self:
        """`X` (n, k) and `Y` or `y`, (n, m) or (n,), are paired. `groups` are held out whole."""
        trainer = Trainer.of(self, _WEIGHT_DECAY)
        network.require_count("n_components", self.n_components)
        ridge.require_shrinkage(self.shrinkage, "auto")
        X = validate_data(self, X, dtype=TYPES)
        Y = self._read_y(_either(Y, y), len(X), reset=True)
        groups = find_groups(X, Y, groups)
        width = max(X.shape[1], Y.shape[1], *trainer.hidden, NARROW)
        wanted = max(_HELD_OUT_IF_NARROW * NARROW**2 // width**2, _MIN_HELD_OUT)
        masks = network.held_out_folds(groups, wanted, trainer.rng)
        for name, side in (("X", X), ("Y", Y)):
            if not np.ptp(side, axis=0).any():
                raise FewshotError(
                    f"{name} is the same in every row, so nothing correlates with it"
                )
        self.networks_: list[tuple[Scaler, Network]] = []
        if trainer.hidden:
            self._require_directions(trainer.hidden[-1], "the last hidden layer's width is")
            scalers = [Scaler.fit(centred(side, groups)).with_ranks(side) for side in (X, Y)]
            X, Y = scalers[0](X), scalers[1](Y)
            layers = [(*trainer.hidden, self.n_components)] * 2
            found = trainer.train((X, Y), layers, [(~held, held) for held in masks])
            self.networks_ = list(zip(scalers, found[0], strict=True))
            folds = [
                Fold(f.hidden(X), g.hidden(Y), held)
                for (f, g), held in zip(found, masks, strict=True)
            ]
        else:
            narrower = min(X.shape[1], Y.shape[1])
            self._require_directions(narrower, "without hidden layers, the narrower side gives")
            folds = [Fold(X, Y, held) for held in masks]
        *maps, correlations = _solve(folds, groups, self.n_components, self.shrinkage)
        self._require_directions(maps[0].matrix.shape[1], "the directions that vary number")
        self.maps_, self.correlations_, self._n_features_out = maps, correlations, self.n_components
        return self

    def _components(self, side: int, values: np.ndarray) -> np.ndarray:
        if self.networks_:
            scaler, learned = self.networks_[side]
            values = learned.hidden(scaler(values))
        return self.maps_[side](values)

    def transform(self, X: Any, Y: Any = None, *, y: Any = None) -> Any:
        """The components of `X`, most correlated first; with `Y` or `y`, those of both."""
        check_is_fitted(self, "maps_")
        u = self._components(0, validate_data(self, X, dtype=np.float64, reset=False))
        Y = _either(Y, y)
        return u if Y is None else (u, self._components(1, self._read_y(Y, len(u))))

    def score(self, X: Any, y: Any) -> float:
        """The sum of the components' correlations on these rows."""
        u = np.asarray(self.transform(X))
        v = self._components(1, self._read_y(y, len(u)))
        return float(np.vdot(*(unit_rows((side - side.mean(0)).T) for side in (u, v))))
