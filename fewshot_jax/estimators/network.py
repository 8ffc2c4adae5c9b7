"""The estimators' one network: the scaling of its inputs, its training, and its forward pass."""

import functools
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import expit, ndtri
from scipy.stats import rankdata
from sklearn.utils import check_random_state

from fewshot_jax.errors import FewshotError
from fewshot_jax.mcr import ridge, rows
from fewshot_jax.mcr.groups import FOLDS, MIN_GROUPS, Groups

BATCH_SIZE = 256
NARROW = 64  # The width of layer, or of data, for which the defaults are set.
_MAX_FOLD_ROWS, _VALIDATIONS, _MAX_VALIDATION_ROWS, _KNOTS = 10_000, 25, 4000, 200


def require_count(name: str, value: Any) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise FewshotError(f"`{name}` must be a positive integer, but is {value!r}")


def held_out_folds(groups: Groups, wanted: int, rng: np.random.RandomState) -> list[np.ndarray]:
    """Masks of different held-out rows: enough folds to hold `wanted` rows, or else every row."""
    count = len(groups.numbers)
    if count < MIN_GROUPS:
        raise FewshotError(
            f"X has {count} sample(s), but at least {MIN_GROUPS} are needed to hold some out"
        )
    folds = groups.folds(max(FOLDS, count // _MAX_FOLD_ROWS), rng)
    sizes = np.bincount(folds)
    if count - sizes.max() < FOLDS:
        raise FewshotError(f"`groups` leaves only {count - sizes.max()} row(s) beside its largest")
    needed = np.searchsorted(np.cumsum(sizes), min(wanted, count)) + 1
    return [folds == fold for fold in range(needed)]


class Scaler(NamedTuple):
    """Pixels and embeddings keep their common unit. Other columns are each standardised."""

    curves: dict[int, tuple[np.ndarray, np.ndarray]]  # for a ranked column: values, normal scores
    mean: np.ndarray
    scales: np.ndarray  # infinite for a constant column
    in_one_unit: bool

    @classmethod
    def fit(cls, data: rows.Rows) -> Self:
        scales = np.full(len(data.mean), np.inf)
        in_one_unit = data.varying.sum() >= ridge.WIDE and ridge.in_one_unit(data)
        scales[data.varying] = ridge.likely_scales(data)[0] if in_one_unit else data.spread
        return cls({}, data.mean, scales, in_one_unit)

    def with_ranks(self, x: np.ndarray, normal_enough: float = np.inf) -> Self:
        """Replace a table's columns by their normal scores, unless they correlate this well."""
        if self.in_one_unit:
            return self
        curves, mean, scales = {}, self.mean.copy(), self.scales.copy()
        for number in np.flatnonzero(np.isfinite(scales)).tolist():
            column = x[:, number]
            scores = ndtri((rankdata(column) - 0.5) / len(column))
            if np.corrcoef(column, scores)[0, 1] < normal_enough:
                values, first = np.unique(column, return_index=True)
                even = np.linspace(scores.min(), scores.max(), _KNOTS)
                knots = np.unique(np.searchsorted(scores[first], even))
                curves[number] = values[knots], scores[first][knots]
                mean[number], scales[number] = scores.mean(), scores.std()
        return self._replace(curves=curves, mean=mean, scales=scales)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        x = np.array(x, np.float64)
        for number, curve in self.curves.items():
            x[:, number] = np.interp(x[:, number], *curve)
        x -= self.mean
        return x / self.scales


class Network(NamedTuple):
    """A trained `MLP` in float64, where no row's answer depends on the rows beside it."""

    layers: list[dict[str, np.ndarray]]

    @classmethod
    def of(cls, params: dict[str, Any]) -> Self:
        names = [f"hidden{number}" for number in range(1, len(params))] + ["output"]
        return cls([{key: np.asarray(a, float) for key, a in params[n].items()} for n in names])

    def hidden(self, x: np.ndarray) -> np.ndarray:
        """The last hidden layer."""
        for layer in self.layers[:-1]:
            x = x @ layer["kernel"] + layer["bias"]
            x *= expit(x)
        return x

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.hidden(x) @ self.layers[-1]["kernel"] + self.layers[-1]["bias"]


@functools.lru_cache(4)
def _optimizer(rate: float, steps: int, decay: float) -> Any:
    """One object for equal settings, so that fitting again does not compile again."""
    import optax

    from fewshot_jax import optim

    schedule = optim.warmup_and_decay(rate, steps)
    return optax.adamw(schedule, b2=0.99, weight_decay=decay, mask=optim.matrices)


@functools.cache
def _scorer() -> Any:
    import jax

    def score(f: Any, loss: Any, variables: Any, loss_variables: Any, x: Any, y: Any) -> Any:
        return -loss.apply(loss_variables, f.apply(variables, x), y)

    return jax.jit(score, static_argnums=(0, 1))


class Trainer(NamedTuple):
    """An estimator's settings for its networks. JAX is imported only if one is trained."""

    hidden: tuple[int, ...]
    steps: int
    rate: float
    decay: float
    rng: np.random.RandomState

    @classmethod
    def of(cls, estimator: Any, decay: float) -> Self:
        hidden, rate = np.atleast_1d(estimator.hidden_layer_sizes).tolist(), estimator.learning_rate
        for width in hidden:
            require_count("hidden_layer_sizes", width)
        require_count("max_steps", estimator.max_steps)
        if not isinstance(rate, Real) or not 0 < float(rate) < np.inf:
            raise FewshotError(f"`learning_rate` must be a positive number, but is {rate!r}")
        # Adam moves every weight alike, so a wider layer's output moves further.
        rate /= (max([*hidden, NARROW]) / NARROW) ** 0.5
        rng = check_random_state(estimator.random_state)
        return cls(tuple(hidden), estimator.max_steps, rate, decay, rng)

    def mlp(self, outputs: int) -> Any:
        from fewshot_jax.models import MLP

        return MLP(self.hidden, outputs, "silu")

    def train(self, f: Any, loss: Any, x: np.ndarray, y: np.ndarray, **options: Any) -> Any:
        """`fewshot_jax.train` under these settings."""
        from fewshot_jax.training.api import train

        optimizer, seed = (
            _optimizer(self.rate, self.steps, self.decay),
            int(self.rng.randint(2**31)),
        )
        options |= {"steps": self.steps, "optimizer": optimizer, "seed": seed, "progress": False}
        return train(f, loss, x.astype(np.float32, copy=False), y, **options)

    def train_on_pairs(
        self, x: np.ndarray, y: np.ndarray, held_out: np.ndarray, components: int | None = None
    ) -> list[Network]:
        """Networks f and g of so many `components`, as they were when `held_out` scored best.

        With no `components` there is only f, which is trained against `y` as it is.
        """
        from fewshot_jax.models import PairedHScore

        f = self.mlp(components or y.shape[1])
        loss = PairedHScore(f.clone() if components else None)
        x, y = x.astype(np.float32), y.astype(np.float32)
        # Folds share a compiled program if they give it arrays of one size.
        some = np.flatnonzero(held_out)[: min(len(x) // FOLDS, _MAX_VALIDATION_ROWS)]
        unseen = x[some], y[some]
        trained = self.train(
            f,
            loss,
            x[~held_out],
            y[~held_out],
            batch_size=min(BATCH_SIZE, len(x) - len(x) // FOLDS - 1),
            validate=lambda now: _scorer()(f, loss, now.variables, now.loss_variables, *unseen),
            validate_every=max(self.steps // _VALIDATIONS, 1),
            keep_best=True,
        )
        trees = trained.variables["params"], *trained.loss_variables["params"].values()
        return [Network.of(params) for params in trees]
