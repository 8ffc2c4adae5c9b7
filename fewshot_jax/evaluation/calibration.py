"""What scores mean: a classifier's temperature, and an encoder's typical scores of pairs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fewshot_jax._runtime.arrays import namespace, widened
from fewshot_jax.errors import FewshotError

DEFAULT_FALSE_ACCEPT_RATE = 0.05
CLASSMATE_QUANTILES = (np.arange(50) + 0.5) / 50
# Shared among all classes, so that no answer is certain, even when printed to three decimals.
_DOUBT = 0.002


def require_rate(rate: float) -> None:
    if not 0 < rate < 1:
        raise FewshotError(f"The false-accept rate must lie between 0 and 1, not {rate}.")


def rate_or_default(rate: float | None) -> float:
    rate = DEFAULT_FALSE_ACCEPT_RATE if rate is None else rate
    require_rate(rate)
    return rate


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Not JAX's, which would compile for each number of rows, and SciPy is slow to import."""
    logits = logits - logits.max(-1, keepdims=True)
    xp = namespace(logits)
    return logits - xp.log(xp.exp(logits).sum(-1, keepdims=True))


def tempered(scores: np.ndarray, sharpness: float) -> np.ndarray:
    """(n, classes) distributions, in the same order as the scores."""
    softmax = namespace(scores).exp(log_softmax(sharpness * widened(scores)))
    return (1 - _DOUBT) * softmax + _DOUBT / scores.shape[1]


def best_sharpness(loss: Callable[[float], float], spread: float) -> float:
    """The inverse temperature that minimises `loss`, for scores that span about `spread`."""
    # Ever finer grids: the curve is flat at both ends, and SciPy is slow to import.
    sharpness = 1 / (spread or 1.0)
    for reach in (256, 4, 2**0.5, 2**0.125):
        sharpness = min(sharpness * np.geomspace(1 / reach, reach, 9), key=loss)
    return float(sharpness)


def fit_sharpness(scores: np.ndarray, labels: np.ndarray) -> float:
    """The inverse temperature under which the best class's probability is most truthful."""
    # A few answers that are all right do not show that the model always is.
    truth = (scores.argmax(1) == labels) * (1 - _DOUBT - 0.25 / (len(labels) + 1))

    def cross_entropy(sharpness: float) -> float:
        best = tempered(scores, sharpness).max(1)
        return -np.mean(truth * np.log(best) + (1 - truth) * np.log1p(-best))

    return best_sharpness(cross_entropy, float(np.ptp(scores, axis=1).mean()))


@dataclass(frozen=True)
class Calibration:
    """How an encoder scores pairs of images, of classes that it never trained on."""

    # Two images of different classes score above `tail_scores[i]` with chance `tail_chances[i]`.
    tail_chances: list[float]
    tail_scores: list[float]
    classmate_scores: list[float]  # at `CLASSMATE_QUANTILES`

    def impostor(self, chances: Any) -> np.ndarray:
        """The scores that two images of different classes exceed with these chances."""
        return np.interp(np.log(chances), np.log(self.tail_chances), self.tail_scores)

    def classmate(self, quantiles: Any) -> np.ndarray:
        """Quantiles of the score of two images of one class."""
        return np.interp(quantiles, CLASSMATE_QUANTILES, self.classmate_scores)

    @property
    def threshold(self) -> float:
        """The score at which classmates are rejected as often as others are accepted."""
        rates = np.geomspace(1e-3, 0.5, 200)
        accepted, rejected = self.impostor(rates), self.classmate(rates)
        equal = np.abs(accepted - rejected).argmin()
        return float(accepted[equal] + rejected[equal]) / 2

    @classmethod
    def from_header(cls, stored: dict[str, Any]) -> Self:
        """Formats 1 and 2 also hold a logistic fit, and format 1 lacks the classmates' scores."""
        classmates = stored.get("classmate_scores")
        if classmates is None:  # Their density is that of the others, times the fitted odds.
            edges, masses = np.flip(stored["tail_scores"]), np.flip(np.diff(stored["tail_chances"]))
            log_odds = stored["slope"] * (edges[1:] + edges[:-1]) / 2 - stored["unknown"]
            shares = np.cumsum(masses * np.exp(log_odds.clip(-50, 50)))
            classmates = np.interp(CLASSMATE_QUANTILES, shares, edges[1:]).tolist()
        return cls(stored["tail_chances"], stored["tail_scores"], classmates)
