"""From a classifier's scores to probabilities that match how often it is right."""

import numpy as np

from fewshot_jax._runtime.arrays import namespace, widened
from fewshot_jax.evaluation.calibration import log_softmax

# Shared among all classes, so that no answer is certain, even when printed to three decimals.
_DOUBT = 0.002


def probabilities(scores: np.ndarray, sharpness: float) -> np.ndarray:
    """(n, classes) distributions, in the same order as the scores."""
    softmax = namespace(scores).exp(log_softmax(sharpness * widened(scores)))
    return (1 - _DOUBT) * softmax + _DOUBT / scores.shape[1]


def fit_sharpness(scores: np.ndarray, labels: np.ndarray) -> float:
    """The factor on held-out scores under which the best class's probability is most truthful."""
    # A few answers that are all right do not show that the model always is.
    truth = (scores.argmax(1) == labels) * (1 - _DOUBT - 0.25 / (len(labels) + 1))

    def cross_entropy(sharpness: float) -> float:
        best = probabilities(scores, sharpness).max(1)
        return -np.mean(truth * np.log(best) + (1 - truth) * np.log1p(-best))

    # Ever finer grids: the curve is flat at both ends, and SciPy is slow to import.
    sharpness = 1 / (float(np.ptp(scores, axis=1).mean()) or 1.0)
    for reach in (256, 4, 2**0.5, 2**0.125):
        sharpness = min(sharpness * np.geomspace(1 / reach, reach, 9), key=cross_entropy)
    return float(sharpness)
