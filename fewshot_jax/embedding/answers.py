"""The answer about one query, in the same form from galleries and classifiers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Label = str | int


class Prediction(NamedTuple):
    label: Label
    confidence: float  # the estimated chance that `label` is right
    known: bool
    runners_up: list[tuple[Label, float]]
    nearest: list[int]  # for a gallery: the nearest example of `label`, then of each runner-up
    reason: str = ""  # why it cannot be known, where that is not its score


def predictions(
    labels: Sequence[Label],
    classes: np.ndarray,
    confidences: np.ndarray,
    known: np.ndarray,
    nearest: np.ndarray,
) -> list[Prediction]:
    """From each query's best class numbers, in order, and their confidences."""
    answers = []
    columns = (each.tolist() for each in (classes, confidences, known, nearest))
    for numbers, chances, passes, examples in zip(*columns, strict=True):
        best, *others = zip((labels[number] for number in numbers), chances, strict=True)
        answers.append(Prediction(*best, passes, others, examples))
    return answers


def without_photographs(answers: list[Prediction], photographs: np.ndarray) -> list[Prediction]:
    """A model of ink finds strokes in anything, so its answers about photographs mean nothing."""

    def void(answer: Prediction) -> Prediction:
        others = [(label, 0.0) for label, _ in answer.runners_up]
        reason = "it is a photograph, and this model reads only drawings"
        return answer._replace(confidence=0.0, known=False, runners_up=others, reason=reason)

    pairs = zip(answers, photographs, strict=True)
    return [void(answer) if is_photograph else answer for answer, is_photograph in pairs]
