"""What a one-shot model's scores mean, as measured on classes that it never trained on."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fewshot_jax._runtime.arrays import namespace
from fewshot_jax.errors import FewshotError

DEFAULT_FALSE_ACCEPT_RATE = 0.05
# A set of photographs is one domain: its classes are look-alikes already, and unlike another's.
PHOTO_PRIOR: dict[str, Any] = {"look_alike": 2, "trust": 0.06}
CLASSMATE_QUANTILES = (np.arange(50) + 0.5) / 50


def require_rate(rate: float) -> None:
    if not 0 < rate < 1:
        raise FewshotError(f"The false-accept rate must lie between 0 and 1, not {rate}.")


def rate_or_default(rate: float | None) -> float:
    require_rate(rate := DEFAULT_FALSE_ACCEPT_RATE if rate is None else rate)
    return rate


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Not JAX's, which would compile for each number of rows, and SciPy is slow to import."""
    logits = logits - logits.max(-1, keepdims=True)
    xp = namespace(logits)
    return logits - xp.log(xp.exp(logits).sum(-1, keepdims=True))


def log_probabilities(
    scores: np.ndarray, slope: float, unknown: float, growth: float
) -> np.ndarray:
    """A softmax over (..., classes) scores and one last entry that means "none of them"."""
    none = np.full((*scores.shape[:-1], 1), unknown + growth * np.log(scores.shape[-1]))
    return log_softmax(np.concatenate([slope * scores.astype(np.float64), none], -1))


@dataclass(frozen=True)
class Calibration:
    """Fitted on one example a class, with half of the queries unknown."""

    slope: float
    unknown: float
    growth: float
    # Two images of different classes score above `tail_scores[i]` with chance `tail_chances[i]`.
    tail_chances: list[float]
    tail_scores: list[float]
    classmate_scores: list[float]  # at `CLASSMATE_QUANTILES`
    # A stranger that resembles a gallery is as near as the nearest of this many of those others.
    look_alike: float = 5
    trust: float = 1  # less where users' classes are unlike those that it was fitted on

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """For (..., classes) scores, the chance of each class. The rest of 1 is "unknown"."""
        return np.exp(log_probabilities(scores, self.slope, self.unknown, self.growth)[..., :-1])

    def best_stranger(self, examples: float, quantiles: np.ndarray) -> np.ndarray:
        """Quantiles of an unknown image's best score among `examples` of as many classes."""
        chances = -np.expm1(np.log(quantiles) / examples)
        return np.interp(np.log(chances), np.log(self.tail_chances), self.tail_scores)

    def classmate(self, quantiles: np.ndarray) -> np.ndarray:
        """Quantiles of the score of two images of one class."""
        return np.interp(quantiles, CLASSMATE_QUANTILES, self.classmate_scores)


def from_header(stored: dict[str, Any]) -> Calibration:
    """Format 1 lacks classmates' scores: their density is the strangers' times the odds."""
    if "classmate_scores" not in stored:
        edges, masses = np.flip(stored["tail_scores"]), np.flip(np.diff(stored["tail_chances"]))
        log_odds = stored["slope"] * (edges[1:] + edges[:-1]) / 2 - stored["unknown"]
        shares = np.cumsum(masses * np.exp(log_odds.clip(-50, 50)))
        scores = np.interp(CLASSMATE_QUANTILES, shares, edges[1:])
        stored = stored | {"classmate_scores": scores.tolist()}
    return Calibration(**stored)
