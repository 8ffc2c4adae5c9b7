"""A query's confidences, and the threshold on them for `known`, from a small fitted network.

The network sees how the query scores, how the gallery's held-out examples scored, and what is
known of the model. `experiments/gallery_rule` fits it on simulated galleries, and writes
`confidence.npz`. A similarity goes in as the logarithm of its distance from 1, so that a model
whose cosines all lie close together only shifts the inputs. NaN marks an input that is missing.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fewshot_jax._runtime.arrays import namespace, unit_rows
from fewshot_jax.evaluation.calibration import DEFAULT_FALSE_ACCEPT_RATE
from fewshot_jax.open_set.class_scores import Layout

Weights = dict[str, Any]
SHIPPED = Path(__file__).with_name("confidence.npz")
RANKS = 9  # The network reads the scores of this many of the best classes.
# It gives a threshold for each of these false-accept rates.
RATES = np.array([0.002, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.8])
_MIN_DISTANCE = 1e-5  # Below this, a cosine in float32 is mostly rounding.
_MAX_DEVIATIONS = 4  # Inputs are clipped, so that the network never extrapolates far.
_MAX_LOG_ODDS = 7  # No answer is certain, even when printed to three decimals.
_FEW_STRANGERS = 5  # This many, shown to `calibrate`, move the threshold half of the way.
_SAMPLE_CLASSES = 256  # enough to show how alike the classes are


def log_distance(similarities: Any) -> Any:
    """NaN for the score −∞ of a class that is not there."""
    xp = namespace(similarities)
    found = xp.log((1 - similarities).clip(_MIN_DISTANCE))
    return xp.where(xp.isfinite(found), found, np.nan)


def logit(chance: Any) -> Any:
    return np.log(chance) - np.log1p(-chance)


def _quantiles(similarities: np.ndarray, shares: Sequence[float]) -> np.ndarray:
    found = log_distance(similarities[np.isfinite(similarities)])
    return np.quantile(found, shares) if len(found) else np.full(len(shares), np.nan)


class ClassMeans(NamedTuple):
    """A gallery's classes under the plain cosine, which no fit to the examples can flatter."""

    directions: np.ndarray  # (classes, width)
    centre: np.ndarray  # (width,) the direction of their mean; NaN for one class
    cohesion: np.ndarray  # (classes,) the mean cosine between classmates; NaN for one example
    sizes: np.ndarray  # (classes,)

    @classmethod
    def of(cls, x: np.ndarray, layout: Layout) -> Self:
        sizes = layout.counts
        members = (x[rows] for rows in np.split(layout.order, layout.starts[1:]))
        sums = np.stack([np.vecdot(each, each).clip(1e-30) ** -0.5 @ each for each in members])
        pairs = np.where(sizes > 1, sizes * (sizes - 1.0), np.nan)
        directions = unit_rows(sums)
        centre = unit_rows(directions.mean(0)) * (1 if len(sizes) > 1 else np.nan)
        return cls(directions, centre, (np.vecdot(sums, sums) - sizes) / pairs, sizes)


class Summary(NamedTuple):
    """What the network is told of a gallery. Each list of quantiles starts with the median."""

    counts: np.ndarray  # of classes, of examples in a class, and of the scores below
    pretrained: np.ndarray  # whether the model is a pretrained backbone
    typical_scores: np.ndarray  # those that the model was calibrated on
    members: np.ndarray  # how held-out examples score in their own class
    strangers: np.ndarray  # how they score in the best other class
    shown: np.ndarray  # how the strangers among the calibration examples score
    within: np.ndarray  # plain cosines between classmates
    between: np.ndarray  # plain cosines from a class to its nearest, and then to any other

    @classmethod
    def of(
        cls,
        means: ClassMeans,
        pretrained: bool,
        typical_scores: np.ndarray,
        members: np.ndarray,
        strangers: np.ndarray,
        shown: np.ndarray,
    ) -> Self:
        classes, width = means.directions.shape
        some = means.directions[:: -(-classes // _SAMPLE_CLASSES)]
        cosines = np.where(np.eye(len(some)), -np.inf, some @ some.T)
        examples = np.exp(np.log(means.sizes).mean())
        seen = [np.isfinite(each).sum() for each in (typical_scores, members, strangers, shown)]
        parts = (
            [*np.log([examples, classes, width]), 1 / examples, 1 / classes, *np.log1p(seen)],
            [pretrained],
            log_distance(typical_scores),
            _quantiles(members, [0.5, 0.15, 0.85]),
            _quantiles(strangers, [0.5, 0.12, 0.03, 0.85]),
            _quantiles(shown, [0.5, 0.1]),
            _quantiles(means.cohesion, [0.5, 0.15, 0.85]),
            [*_quantiles(cosines.max(1), [0.5, 0.1]), *_quantiles(cosines, [0.5])],
        )
        return cls(*(np.array(part, np.float32) for part in parts))


class Evidence(NamedTuple):
    """What the network is told of each query."""

    inputs: np.ndarray  # (queries, inputs)
    gaps: np.ndarray  # (queries, RANKS or more) how much farther each best class is than the first

    @classmethod
    def of(
        cls,
        queries: Any,
        best: Any,
        scores: Any,
        nearest: Any,
        lengths: list[Any],
        means: ClassMeans,
        about: Summary,
    ) -> Self:
        """From the `best` classes, their `scores`, and the similarity of the `nearest` example.

        `lengths` say how far the query and that example lie from the metric's centre.
        """
        xp, queries = namespace(queries), unit_rows(queries)
        score = log_distance(scores[:, 0])
        gaps = log_distance(scores) - score[:, None]
        first, second = (xp.take(means.directions, best[:, rank], axis=0) for rank in (0, 1))
        second = second if len(means.sizes) > 1 else np.nan * second
        plain = log_distance(xp.vecdot(queries, first))
        cohesion = log_distance(xp.take(means.cohesion, best[:, 0]))
        # The network could subtract these itself, but it learns faster from the differences.
        beside_score = [log_distance(nearest), about.members[0], about.shown[1]]
        beside_score += list(about.strangers[:2])
        beside_plain = [cohesion, about.typical_scores[0], about.between[0]]
        for direction in (second, means.centre):
            beside_plain += [log_distance(xp.vecdot(each, direction)) for each in (queries, first)]
        columns = [score, scores[:, 0], plain, *(gaps[:, rank] for rank in (1, 2, 4, RANKS - 1))]
        columns += [each - score for each in beside_score] + [each - plain for each in beside_plain]
        columns += [*lengths, cohesion - about.within[0]]
        columns += [xp.log(xp.take(means.sizes, best[:, 0])) - about.counts[0]]
        return cls(xp.stack(columns, 1).astype(np.float32), gaps)


@functools.cache
def shipped() -> Weights:
    with np.load(SHIPPED) as file:
        return dict(file)


def perceptron(weights: Weights, name: str, inputs: Any) -> Any:
    """Two hidden layers on standardised inputs, where a missing one counts as average."""
    xp = namespace(inputs)
    x = (inputs - weights[f"{name}_mean"]) / weights[f"{name}_deviation"]
    x = xp.where(xp.isnan(x), 0, x).clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
    for layer in range(2):
        x = x @ weights[f"{name}_kernel{layer}"] + weights[f"{name}_bias{layer}"]
        x = x * (1 + xp.tanh(x / 2)) / 2  # SiLU
    return x @ weights[f"{name}_kernel2"] + weights[f"{name}_bias2"]


def log_odds(weights: Weights, summary: Any, evidence: Evidence, enrolled: Any = False) -> Any:
    """Of each of the best classes against "none of them"; −∞ for a class that is not there.

    The network gives the odds of the first class, and a temperature for those behind it.
    """
    xp, (inputs, gaps) = namespace(evidence.inputs), evidence
    summary = xp.broadcast_to(summary, (*inputs.shape[:-1], summary.shape[-1]))
    outputs = perceptron(weights, "confidence", xp.concatenate([inputs, summary], -1))
    first = xp.where(enrolled, np.inf, outputs[..., 0]).clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)
    behind = xp.exp(outputs[..., 1:]) * xp.where(xp.isnan(gaps), 0, gaps)
    return xp.where(xp.isnan(gaps), -np.inf, first[..., None] - behind)


def chances(log_odds: Any) -> Any:
    """Only the best classes share in the total, so that asking for more changes no confidence."""
    odds = namespace(log_odds).exp(log_odds)
    return odds / (1 + odds[..., :RANKS].sum(-1, keepdims=True))


def confidences(
    weights: Weights, summary: Summary, evidence: Evidence, enrolled: Any = False
) -> Any:
    """The chance that each of a query's best classes is its own, if half of all are strangers."""
    return chances(log_odds(weights, np.concatenate(summary), evidence, enrolled))


def threshold(weights: Weights, summary: Summary, shown: Evidence | None, rate: float) -> float:
    """The confidence that this share of strangers exceed, in galleries like this one."""
    levels = np.minimum.accumulate(perceptron(weights, "threshold", np.concatenate(summary)))
    # Beyond the fitted rates, the odds that a query needs are inversely those of the rate.
    level = np.interp(logit(rate), logit(RATES), levels + logit(RATES)) - logit(rate)
    # At the default rate or a stricter one, a known query is at least as likely right as wrong.
    level = max(level, min(logit(DEFAULT_FALSE_ACCEPT_RATE) - logit(rate), 0))
    if shown:
        # Real strangers may only raise it, as a folder of anything at all says little about
        # look-alikes.
        seen = np.quantile(logit(confidences(weights, summary, shown)[:, 0]), 1 - rate)
        level += max(seen - level, 0) * len(shown.inputs) / (len(shown.inputs) + _FEW_STRANGERS)
    return float(1 + np.tanh(level / 2)) / 2
