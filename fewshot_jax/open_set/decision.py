"""From class scores to `known` and a confidence, for a gallery of any size.

Strangers' scores are modelled as a mixture of three things: those that the gallery's own classes
get from one another; a model's prior, if there is one; and a stranger nearer than any seen so far.
The first weighs by its number of classes, so the others give way as a gallery grows. The constants
were chosen on the validation alphabets and on half the classes of two sets of photographs.
"""

from typing import NamedTuple

import numpy as np

from fewshot_jax._runtime.arrays import namespace
from fewshot_jax.open_set.probes import Probes, joined

GRID = (np.arange(200) + 0.5) / 200
_PRIOR_WEIGHT = 2.0  # in classes
# The threshold must be safe, and the confidence only true on average: it counts those for less.
_UNSEEN_IN_CONFIDENCE, _PRIOR_IN_CONFIDENCE = 0.5, 0.3
# A tight class asks for a closer match, and so does a query that resembles a second class too.
_TIGHTNESS, _RUNNER_UP = 0.5, 0.2
# Among many classes of several examples, stand-ins pass this much more often than real strangers.
_STAND_IN_EXCESS = 0.55
_MIN_CLASSES_OF_ONE = 8
_RATES = np.concatenate([np.geomspace(1e-6, 0.1, 101), np.linspace(0.11, 1, 90)])


class Prior(NamedTuple):
    """What a model expects of scores before it sees a gallery: the quantiles at `GRID`."""

    strangers: np.ndarray  # of the best class
    members: np.ndarray  # of the own class
    trust: float


class Statistic(NamedTuple):
    """How well a query fits its best class. `known` is a threshold on this."""

    tightness: np.ndarray  # (classes,)
    usual_second: np.ndarray  # NaN where there are too few classes to use the runner-up

    def __call__(self, best: np.ndarray, scores: np.ndarray) -> np.ndarray:
        tightness = namespace(best).take(self.tightness, best)
        crowding = 0 if np.isnan(self.usual_second) else scores[:, 1] - self.usual_second
        return scores[:, 0] - _TIGHTNESS * tightness - _RUNNER_UP * crowding


class Decision(NamedTuple):
    thresholds: np.ndarray  # at `_RATES`; infinite where the examples are too few to tell
    enrolled: np.ndarray  # slope and intercept of the log-odds that a query is of some class
    sharpness: np.ndarray  # of the softmax over classes
    has_members: np.ndarray  # whether anything has shown how classmates score

    @property
    def doubt(self) -> str:
        """What the gallery's examples are too few to say."""
        if np.isinf(self.thresholds[0]):
            return (
                "This gallery has too few examples to tell members from strangers, so it calls "
                "nothing known. It needs two classes and a second example of one, or "
                f"{_MIN_CLASSES_OF_ONE} classes."
            )
        if not self.has_members:
            return (
                "This gallery has too few examples to tell how classmates score, so its "
                "confidences are guesses. Add a second example to some classes."
            )
        return ""

    def __call__(
        self, fit: np.ndarray, scores: np.ndarray, false_accept_rate: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Whether each query is known, and its confidence in each class, given best first."""
        shares = namespace(scores).exp(self.sharpness * (scores - scores[:, :1]))
        shares /= shares.sum(1, keepdims=True)
        passes = fit > np.interp(np.log(false_accept_rate), np.log(_RATES), self.thresholds)
        tied = shares[:, 0] - shares[:, 1] < 1e-3
        return passes & ~tied, _sigmoid(self.enrolled[0] * fit + self.enrolled[1])[:, None] * shares


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + namespace(x).tanh(x.clip(-12, 12) / 2)) / 2


def _log_odds(
    members: np.ndarray, strangers: np.ndarray, weights: np.ndarray, n: float
) -> np.ndarray:
    """Platt's fit, to as many members as strangers, with targets softened for `n` observations."""
    values = np.concatenate([members, strangers])
    targets = (n * (np.arange(len(values)) < len(members)) + 0.5) / (n + 1)
    weights = np.concatenate([np.full(len(members), 1 / len(members)), weights / weights.sum()])
    design, found = np.vander(values - values.mean(), 2), np.zeros(2)
    for _ in range(12):
        chance = _sigmoid(design @ found)
        curvature = design.T * (weights * chance * (1 - chance)) @ design
        found -= np.linalg.lstsq(curvature, design.T @ (weights * (chance - targets)))[0]
    slope = max(found[0], 0)
    return np.array([slope, found[1] - slope * values.mean()])


def _sharpness(scores: np.ndarray, spread: float, n: float) -> np.ndarray:
    """The factor under which a softmax best predicts column 0."""
    factors = np.geomspace(0.1, 6, 41)
    logits = 5 / spread * factors[:, None, None] * (scores - scores.max(1, keepdims=True))
    fit = (logits[..., 0] - np.log(np.exp(logits).sum(2))).mean(1)
    return np.array(5 / spread * factors[np.argmax(fit - np.log(factors) ** 2 / (2 * n))])


def _imagined(strangers: Probes, own: np.ndarray) -> Probes:
    """Members from quantiles of their own score. Those who score high also have closer rivals."""
    by_rival = np.argsort(strangers.rival_scores[:, 0])[(GRID * len(strangers.own)).astype(int)]
    ranks = np.argsort(np.argsort(GRID + 1.5 * np.random.default_rng(0).permutation(GRID)))
    return strangers.where(by_rival)._replace(own=own[ranks])


def _without_misfiled(strangers: Probes, members: Probes) -> Probes:
    """An example that is a stranger at home and a member elsewhere shows no stranger's score."""
    rival = strangers.rival_scores[:, 0]
    away = np.isfinite(strangers.own) & (strangers.own < np.median(rival))
    return strangers.where(
        ~(away & (rival > max(np.quantile(members.own, 0.1), np.quantile(rival, 0.9))))
    )


def decide(
    strangers: Probes, members: Probes, tightness: np.ndarray, prior: Prior | None
) -> tuple[Statistic, Decision]:
    enrolled, members = len(tightness), members.where(np.isfinite(members.own))
    all_probes, strangers = strangers, strangers.where(np.isfinite(strangers.rival_scores[:, 0]))
    if len(members.own) and len(strangers.own):
        strangers = _without_misfiled(strangers, members)
    second = strangers.rival_scores[:, 1].mean() if enrolled > 3 else np.nan
    statistic = Statistic(tightness, np.array(second))
    seen = statistic(strangers.rivals[:, 0], strangers.rival_scores).astype(np.float64)
    _, group, sizes = np.unique(strangers.classes, return_inverse=True, return_counts=True)
    count, classmates = len(sizes), len(members.own)
    has_members = np.array(bool(classmates or prior))
    if not prior and count < (2 if has_members else _MIN_CLASSES_OF_ONE):
        return statistic, Decision(
            np.full(len(_RATES), np.inf), np.zeros(2), np.array(10), has_members
        )

    evidence = min(len(all_probes.own), 5 * max(count, 1)) + 30
    if prior and classmates < len(GRID):
        imagined = _imagined(all_probes, prior.members)
        copies = np.arange(classmates).repeat(len(GRID) // 4)
        members = joined([members.where(copies), imagined])
    elif not classmates:
        members = _imagined(all_probes, seen.mean() + (8 * GRID - 0.5) * seen.std())
    scores = np.column_stack([members.own, members.rival_scores])
    at_home = (members.own >= members.rival_scores[:, 0]) & (members.classes < enrolled)
    best = np.where(at_home, members.classes, members.rivals[:, 0])
    fits = statistic(best, -np.sort(-scores))

    # A class of few examples says little, and nearest neighbours tend to name each other.
    parts = [(seen, (1 + count / 30) / (sizes[group] + 2))]
    trust = max(prior.trust, 0 if classmates else 0.5) if prior else 0
    if count:
        weight, reach = (0.6 + 1.2 / count, 3) if classmates else (1.2, 5)
        weight += trust * (1.2 * (count + 2) / (count + 22) - weight)
        nearest = min(max(np.quantile(fits, 0.75), seen.mean() + reach * seen.std()), 1)
        unseen = seen.mean() + (nearest - seen.mean()) * (1 - (1 - GRID) ** 0.85)
        parts.append((unseen, np.full(len(GRID), weight / len(GRID))))
    if prior:
        parts.append((prior.strangers, np.full(len(GRID), _PRIOR_WEIGHT * trust / len(GRID))))
    values, weights = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(-values)
    chances = (np.cumsum(weights[order]) - weights[order] / 2) / weights.sum()
    excess = 1 + _STAND_IN_EXCESS * count / (count + 30) * (classmates >= count)
    thresholds = np.interp(_RATES, chances / excess, values[order])

    shares = [1, *[_UNSEEN_IN_CONFIDENCE] * bool(count), *[_PRIOR_IN_CONFIDENCE] * bool(prior)]
    weights[len(seen) :] *= 1 if classmates else 0.5  # Imagined members are cautious already.
    weights *= np.repeat(shares, [len(part) for part, _ in parts])
    spread = max(float(np.concatenate([fits, values]).std()), 1e-6)
    odds = _log_odds(fits, values, weights, evidence)
    return statistic, Decision(thresholds, odds, _sharpness(scores, spread, evidence), has_members)
