"""The estimators' one network: the scaling of its inputs, its training, and its forward pass."""

import functools
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata
from sklearn.utils import check_random_state

from fewshot_jax._runtime.arrays import namespace
from fewshot_jax.errors import FewshotError
from fewshot_jax.mcr import ridge, rows
from fewshot_jax.mcr.groups import FOLDS, MIN_GROUPS, Groups

BATCH_SIZE = 256
TYPES = (np.float64, np.float32, np.float16)  # These are kept, since each has its own rounding.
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
    """A perceptron, which JAX trains and NumPy applies.

    Rows in float64 keep that precision, so that no row's answer depends on the rows beside it.
    """

    layers: list[tuple[np.ndarray, np.ndarray]]  # kernels and biases

    @classmethod
    def random(cls, widths: Sequence[int], rng: np.random.Generator) -> Self:
        shapes = itertools.pairwise(widths)
        return cls(
            [(rng.standard_normal((n, m), "f") / n**0.5, np.zeros(m, "f")) for n, m in shapes]
        )

    def hidden(self, x: np.ndarray) -> np.ndarray:
        """The last hidden layer."""
        for kernel, bias in self.layers[:-1]:
            half = (x @ kernel + bias) / 2
            x = half * (1 + namespace(half).tanh(half))  # SiLU
        return x

    def __call__(self, x: np.ndarray) -> np.ndarray:
        kernel, bias = self.layers[-1]
        return self.hidden(x) @ kernel + bias


def _loss(networks: list[Network], x: Any, y: Any) -> Any:
    """Minus the H-score of f(x) and g(y). With no g, y is centred and has a known covariance."""
    from fewshot_jax import losses

    f = networks[0](x)
    if len(networks) == 1:
        return -(f * (y - f / 2)).sum(1).mean()
    return -losses.hscore(f, networks[1](y), center=True)


@functools.lru_cache(4)
def _program(rate: float, steps: int, decay: float) -> tuple[Any, Any]:
    """The optimiser's start, and some steps with the loss after them; compiled once for all folds.

    `fewshot_jax.train` would take longer to set up than networks this small take to learn.
    """
    import jax
    import optax

    from fewshot_jax import optim

    schedule = optim.warmup_and_decay(rate, steps)
    adam = optax.adamw(schedule, b2=0.99, weight_decay=decay, mask=optim.matrices)

    def start(networks: list[Network]) -> Any:
        return jax.tree.map(
            lambda a: np.zeros(a.shape, a.dtype), jax.eval_shape(adam.init, networks)
        )

    def advance(state: Any, x: Any, y: Any, batches: Any, judges: Any) -> tuple[Any, Any]:
        def step(state: Any, rows: Any) -> tuple[Any, None]:
            networks, moments = state
            gradients = jax.grad(_loss)(networks, x[rows], y[rows])
            updates, moments = adam.update(gradients, moments, networks)
            return (optax.apply_updates(networks, updates), moments), None

        state, _ = jax.lax.scan(step, state, batches)
        return state, _loss(state[0], x[judges], y[judges])

    return start, jax.jit(advance)


def _draw(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Shuffled row numbers, each as nearly as can be in proportion to its weight."""
    ends = np.cumsum(weights)
    places = (rng.permutation(count) + rng.random(count)) * (ends[-1] / count)
    return np.searchsorted(ends, places)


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

    def train(
        self,
        sides: tuple[np.ndarray, np.ndarray],
        layers: list[tuple[int, ...]],
        folds: list[tuple[np.ndarray, np.ndarray]],
        batch_size: int = BATCH_SIZE,
    ) -> list[list[Network]]:
        """For each fold the networks f, or f and g, with `layers` of these widths.

        A fold weighs the rows to learn from, and then those that judge when the networks were best.
        """
        import jax

        start, advance = _program(self.rate, self.steps, self.decay)
        x, y = jax.device_put([side.astype(np.float32) for side in sides])
        widths = [(side.shape[1], *each) for side, each in zip(sides, layers, strict=False)]
        # All rounds of all folds have one shape. Steps past the last have a rate of zero.
        length = -(-self.steps // _VALIDATIONS)
        judging = int(np.clip(folds[0][1].sum(), BATCH_SIZE, _MAX_VALIDATION_ROWS))

        def learn(fold: tuple[np.ndarray, np.ndarray], seed: int) -> list[Network]:
            rng = np.random.default_rng(seed)
            best = [Network.random(each, rng) for each in widths]
            state, judges, lowest = (best, start(best)), _draw(fold[1], judging, rng), np.inf
            for _ in range(0, self.steps, length):
                batches = _draw(fold[0], length * batch_size, rng).reshape(length, -1)
                state, loss = advance(state, x, y, batches, judges)
                if float(loss) < lowest:
                    best, lowest = state[0], float(loss)
            if lowest == np.inf:
                raise FewshotError("The network's loss is not finite; lower `learning_rate`")
            return jax.device_get(best)

        # A step is too small to share among cores, so they share the folds.
        with ThreadPoolExecutor() as pool:
            return list(pool.map(learn, folds, self.rng.randint(2**31, size=len(folds))))
