"""Fitting the rule's network to simulated galleries: the confidences, then their thresholds."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments.gallery_rule.simulation import ALIKE, MEMBERS, Episode, stacked
from fewshot_jax.open_set import confidence
from fewshot_jax.open_set.confidence import RATES, Evidence, Weights

_GALLERIES_A_STEP, _LEARNING_RATE = 48, 6e-3
# Strangers of a set that the fit never met pass more often than those of the sets that it did.
# So unless a model was calibrated on its own data, thresholds are fitted to this share of a rate.
# It was chosen by leaving each set out in turn.
_CAUTION = 0.7
_TYPICAL_SCORE = 10  # the first of `Summary.typical_scores`, among a summary's columns
_STRIDE = 4  # A step takes every fourth query of a gallery.


class Settings(NamedTuple):
    hidden: int
    steps: int
    weight_decay: float
    noise: float  # on a gallery's summary, in deviations, so that it cannot tell which set this is


CONFIDENCE = Settings(hidden=48, steps=4000, weight_decay=0.05, noise=0.1)
THRESHOLD = Settings(hidden=16, steps=2000, weight_decay=0.3, noise=0.3)


def _start(name: str, inputs: np.ndarray, hidden: int, bias: np.ndarray) -> tuple[Weights, Weights]:
    """A perceptron's fixed standardisation, and weights with which it first outputs `bias`."""
    rng = np.random.default_rng(0)
    fixed = {"mean": np.nanmean(inputs, 0), "deviation": np.nanstd(inputs, 0) + 1e-6}
    free = {"kernel2": np.zeros((hidden, len(bias))), "bias2": bias}
    for layer, width in enumerate([inputs.shape[1], hidden]):
        free[f"kernel{layer}"] = rng.normal(0, width**-0.5, (width, hidden))
        free[f"bias{layer}"] = np.zeros(hidden)

    def named(arrays: Weights) -> Weights:
        return {f"{name}_{key}": np.nan_to_num(value).astype("f4") for key, value in arrays.items()}

    return named(fixed), named(free)


def _minimise(
    loss: Callable[..., Any], start: Weights, data: Sequence[np.ndarray], settings: Settings
) -> Weights:
    """`loss(weights, key, *batch)` by AdamW. The first array of `data` has the summaries."""
    optimizer = optax.adamw(
        optax.cosine_decay_schedule(_LEARNING_RATE, settings.steps),
        weight_decay=settings.weight_decay,
        mask={name: "kernel" in name for name in start},
    )
    noise = settings.noise * np.nanstd(data[0], 0)

    @jax.jit
    def run(data: Sequence[jax.Array]) -> Weights:
        def step(state: Any, key: jax.Array) -> tuple[Any, None]:
            (weights, moments), keys = state, jax.random.split(key, 3)
            rows = jax.random.randint(keys[0], (_GALLERIES_A_STEP,), 0, len(data[0]))
            summary, *rest = (each[rows] for each in data)
            summary += noise * jax.random.normal(keys[1], summary.shape)
            gradients = jax.grad(loss)(weights, keys[2], summary, *rest)
            updates, moments = optimizer.update(gradients, moments, weights)
            return (optax.apply_updates(weights, updates), moments), None

        keys = jax.random.split(jax.random.key(0), settings.steps)
        return jax.lax.scan(step, (start, optimizer.init(start)), keys)[0][0]

    return jax.device_get(run(data))


def fit_confidence(galleries: Episode, settings: Settings = CONFIDENCE) -> Weights:
    """By the cross-entropy of the right class among the best ones and "none of them"."""
    pair = galleries.inputs[:, MEMBERS - 1], galleries.inputs[:, MEMBERS]  # a member and a stranger
    some = np.block([[each, galleries.summary] for each in pair])
    fixed, start = _start("confidence", some, settings.hidden, np.array([0.0, 2.0]))

    def loss(weights: Weights, key: jax.Array, summary: Any, *queries: Any) -> jax.Array:
        taken = jnp.arange(0, queries[0].shape[1], _STRIDE)
        taken += jax.random.randint(key, (), 0, _STRIDE)
        inputs, gaps, truth = (each[:, taken] for each in queries)
        odds = confidence.log_odds(fixed | weights, summary[:, None], Evidence(inputs, gaps))
        logits = jnp.pad(odds, ((0, 0), (0, 0), (0, 1)))
        return optax.losses.softmax_cross_entropy_with_integer_labels(logits, truth).mean()

    return fixed | _minimise(loss, start, galleries, settings)


def confidence_logits(weights: Weights, galleries: Episode) -> np.ndarray:
    """(galleries, queries), for each query's best class."""
    evidence = Evidence(galleries.inputs, galleries.gaps)
    odds = confidence.log_odds(weights, galleries.summary[:, None], evidence)
    return confidence.logit(confidence.chances(odds)[..., 0])


def fit_threshold(weights: Weights, galleries: Episode, settings: Settings = THRESHOLD) -> Weights:
    """By quantile regression on the confidences of the strangers that are like a gallery."""
    strangers = confidence_logits(weights, galleries)[:, MEMBERS : MEMBERS + ALIKE]
    overall = np.quantile(strangers, 1 - RATES)
    fixed, start = _start("threshold", galleries.summary, settings.hidden, overall)

    def loss(weights: Weights, _: jax.Array, summary: Any, strangers: Any) -> jax.Array:
        levels = confidence.perceptron(fixed | weights, "threshold", summary)
        excess = strangers[..., None] - levels[:, None]
        rates = RATES * jnp.where(jnp.isnan(summary[:, _TYPICAL_SCORE]), _CAUTION, 1)[:, None, None]
        pinball = jnp.maximum((1 - rates) * excess, -rates * excess)
        return (pinball / np.sqrt(RATES * (1 - RATES))).mean()

    return fixed | _minimise(loss, start, [galleries.summary, strangers], settings)


def fit(real: list[Episode], synthetic: list[Episode]) -> Weights:
    """Synthetic strangers are easier than real ones, so they have no say in the thresholds."""
    weights = fit_confidence(stacked(real + synthetic))
    return weights | fit_threshold(weights, stacked(real))
