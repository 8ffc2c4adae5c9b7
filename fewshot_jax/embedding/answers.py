"""Answers about new images, in one form for galleries and classifiers."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fewshot_jax.open_set.class_scores import best_classes

if TYPE_CHECKING:
    from fewshot_jax.embedding.classifier import Classifier


class Prediction(NamedTuple):
    label: str | int
    confidence: float  # the estimated chance that `label` is right
    known: bool
    runners_up: list[tuple[str | int, float]]
    nearest: list[int]  # for a gallery: the nearest example of `label`, then of each runner-up
    reason: str = ""  # why it cannot be known, where that is not its score


def classify(
    model: "Classifier",
    embeddings: np.ndarray,
    runners_up: int,
    false_accept_rate: float | None = None,
) -> list[Prediction]:
    count = min(1 + runners_up, len(model.class_names))
    orders, confidences = best_classes(model.probabilities(embeddings), count)
    known = model.known(embeddings, false_accept_rate).tolist()
    answers = []
    for order, row, passes in zip(orders, confidences.tolist(), known, strict=True):
        best, *others = zip((model.class_names[i] for i in order), row, strict=True)
        answers.append(Prediction(*best, passes, [*others], []))
    return answers


def without_photographs(answers: list[Prediction], photographs: np.ndarray) -> list[Prediction]:
    """A model of ink finds strokes in anything, so its answers about photographs mean nothing."""
    reason = "it is a photograph, and this model reads only drawings"
    return [
        Prediction(
            a.label, 0.0, False, [(name, 0.0) for name, _ in a.runners_up], a.nearest, reason
        )
        if photo
        else a
        for a, photo in zip(answers, photographs, strict=True)
    ]
