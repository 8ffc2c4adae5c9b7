"""A classifier's head: from embeddings to class scores, probabilities and `known`."""

from typing import NamedTuple, Protocol

import numpy as np

from fewshot_jax import mcr
from fewshot_jax._runtime.arrays import namespace, widened
from fewshot_jax.errors import FewshotError
from fewshot_jax.evaluation.calibration import log_softmax, rate_or_default, tempered

HEADS = ("hscore", "logloss")
Arrays = dict[str, np.ndarray]


class KnownRule(Protocol):
    def known(self, features: np.ndarray, answers: np.ndarray, rate: float) -> np.ndarray:
        """Whether each row is of a trained class, given the number of its best class."""

    def _asdict(self) -> Arrays:
        """The arrays that it is stored as."""


class ClassCalibration(NamedTuple):
    """What a classifier's scores mean, as measured on images that it did not train on."""

    sharpness: float | None = None  # the inverse temperature of the softmax
    rule: KnownRule | None = None
    # Format 1 has neither, and calls an image known from this probability on.
    known_threshold: float = 0.0


def class_scores(head: str, arrays: Arrays, features: np.ndarray) -> np.ndarray:
    """(n, classes) before calibration: logits, or the paper's posterior on a scale like theirs."""
    if head == "logloss":
        return features @ arrays["table"].T + arrays["bias"]
    posterior = mcr.posterior(features, mcr.LabelModel(**arrays))
    # This is a logarithm for what is well above chance, and it also takes negative entries.
    return namespace(posterior).arcsinh(widened(posterior) * len(arrays["prior"]))


def probabilities(
    head: str, arrays: Arrays, calibration: ClassCalibration, features: np.ndarray
) -> np.ndarray:
    if calibration.sharpness is not None:
        return tempered(class_scores(head, arrays, features), calibration.sharpness)
    if head == "hscore":
        return mcr.onto_simplex(mcr.posterior(features, mcr.LabelModel(**arrays)))
    return namespace(features).exp(log_softmax(class_scores(head, arrays, features)))


def known(
    calibration: ClassCalibration, features: np.ndarray, chances: np.ndarray, rate: float | None
) -> np.ndarray:
    if calibration.rule is not None:
        return calibration.rule.known(features, chances.argmax(1), rate_or_default(rate))
    if rate is not None:
        raise FewshotError("A classifier of format 1 knows no false-accept rate. Train it again.")
    second, best = namespace(chances).sort(chances)[:, -2:].T
    return (best >= calibration.known_threshold) & (best > second)
