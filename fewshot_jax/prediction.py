"""Answers about new images, in one form for galleries and classifiers."""

from typing import NamedTuple

import numpy as np

from fewshot_jax.model import Classifier


class Prediction(NamedTuple):
    label: str
    confidence: float  # the estimated chance that `label` is right
    known: bool
    runners_up: list[tuple[str, float]]
    nearest: list[int]  # for a gallery: the nearest example of `label`, then of each runner-up


def ranked(scores: np.ndarray, count: int) -> np.ndarray:
    """For each row, the columns of its `count` highest scores, best first."""
    count = min(count, scores.shape[1])
    best = np.sort(np.argpartition(-scores, count - 1, axis=1)[:, :count])
    order = np.argsort(-np.take_along_axis(scores, best, 1), kind="stable")
    return np.take_along_axis(best, order, 1)


def prediction(
    names: list[str] | tuple[str, ...],
    order: np.ndarray,
    probabilities: np.ndarray,
    known: bool,
    nearest: list[int],
) -> Prediction:
    best, *others = ((names[i], float(probabilities[i])) for i in order)
    return Prediction(*best, bool(known), others, nearest)


def classify(
    model: Classifier,
    embeddings: np.ndarray,
    runners_up: int,
    false_accept_rate: float | None = None,
) -> list[Prediction]:
    probabilities = model.probabilities(embeddings)
    orders, known = (
        ranked(probabilities, 1 + runners_up),
        model.known(embeddings, false_accept_rate),
    )
    return [
        prediction(model.class_names, *each, [])
        for each in zip(orders, probabilities, known, strict=True)
    ]
