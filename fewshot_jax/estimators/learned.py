"""The estimators' networks: trained on some folds of the rows, and stopped by another."""

import functools
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import expit
from sklearn.utils._param_validation import Interval

SETTINGS = {
    "hidden_layer_sizes": ["array-like", Interval(Integral, 1, None, closed="left")],
    "max_steps": [Interval(Integral, 1, None, closed="left")],
    "learning_rate": [Interval(Real, 0, None, closed="neither")],
    "random_state": ["random_state"],
}
MIN_ROWS = 10  # Two in each fold.
_FOLDS, _MAX_FOLD = 5, 10_000
_BATCH_SIZE, _VALIDATIONS, _MAX_VALIDATION_ROWS, _NARROW = 256, 25, 4000, 64
Layers = Sequence[dict[str, np.ndarray]]


def widths(hidden_layer_sizes: Any) -> tuple[int, ...]:
    hidden = np.atleast_1d(hidden_layer_sizes).tolist()
    if not all(isinstance(width, int) and width > 0 for width in hidden):
        raise ValueError(f"`hidden_layer_sizes` must be positive integers, but is {hidden}")
    return tuple(hidden)


def layers_of(params: dict[str, Any]) -> Layers:
    """An `MLP`'s, in order. In float64, no row's answer depends on the rows beside it."""
    names = [f"hidden{number}" for number in range(1, len(params))] + ["output"]
    return [{key: array.astype(float) for key, array in params[name].items()} for name in names]


def folds(count: int, wanted: int, rng: np.random.RandomState) -> list[np.ndarray]:
    """Masks of different held-out rows: enough folds to hold `wanted`, or else every row."""
    if count < MIN_ROWS:
        raise ValueError(
            f"X has {count} sample(s), but at least {MIN_ROWS} are needed to hold some out"
        )
    total = max(_FOLDS, count // _MAX_FOLD)
    numbers = rng.permutation(count) % total
    return [numbers == fold for fold in range(min(-(-wanted * total // count), total))]


class Network(NamedTuple):
    layers: Layers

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


class Training(NamedTuple):
    hidden: tuple[int, ...]
    steps: int
    rate: float
    decay: float
    rng: np.random.RandomState

    @classmethod
    def of(cls, estimator: Any, decay: float) -> Self:
        from sklearn.utils import check_random_state

        hidden = widths(estimator.hidden_layer_sizes)
        # Adam moves every weight alike, so a wider layer's output moves further.
        rate = estimator.learning_rate / max(max(hidden, default=0) / _NARROW, 1) ** 0.5
        rng = check_random_state(estimator.random_state)
        return cls(hidden, estimator.max_steps, rate, decay, rng)

    def networks(
        self, x: np.ndarray, y: np.ndarray, held_out: np.ndarray, components: int | None = None
    ) -> list[Network]:
        """f and g of so many `components`; with none, only f, against `y` as it is."""
        from fewshot_jax.models import MLP, PairedHScore
        from fewshot_jax.training.api import train

        f = MLP(self.hidden, components or y.shape[1], "silu")
        loss = PairedHScore(f.clone() if components else None)
        x, y = x.astype(np.float32), y.astype(np.float32)
        # Folds of one size share a compiled program.
        some = np.flatnonzero(held_out)[: min(len(x) // _FOLDS, _MAX_VALIDATION_ROWS)]
        unseen, size = (x[some], y[some]), min(_BATCH_SIZE, len(x) - len(x) // _FOLDS - 1)
        trained = train(
            f,
            loss,
            x[~held_out],
            y[~held_out],
            steps=self.steps,
            batch_size=size,
            optimizer=_optimizer(self.rate, self.steps, self.decay),
            validate=lambda now: _scorer()(f, loss, now.variables, now.loss_variables, *unseen),
            validate_every=max(self.steps // _VALIDATIONS, 1),
            keep_best=True,
            seed=int(self.rng.randint(2**31)),
            progress=False,
        )
        trees = trained.variables["params"], *trained.loss_variables["params"].values()
        return [Network(layers_of(params)) for params in trees]
