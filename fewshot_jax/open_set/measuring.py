"""Measuring the rule on random galleries, with enrolled and unenrolled queries in equal measure."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fewshot_jax.data.dataset import Dataset
from fewshot_jax.evaluation import verification
from fewshot_jax.open_set.crops import EXAMPLES_WITH_CROPS
from fewshot_jax.open_set.rule import ModelTraits, Rule

_QUERIES_A_CLASS, _MIN_STRANGER_CLASSES = 5, 30


class Trial(NamedTuple):
    """Rows of a data set, with class numbers in the gallery; a stranger's is −1."""

    examples: np.ndarray
    classes: np.ndarray
    queries: np.ndarray
    truth: np.ndarray


class Answers(NamedTuple):
    """For each query of one trial."""

    enrolled: np.ndarray  # whether its class is in the gallery
    right: np.ndarray
    confidence: np.ndarray
    known: np.ndarray


def draw(
    data: Dataset,
    pools: Sequence[np.ndarray],
    enrolled: int,
    shots: int,
    count: int,
    seed: int,
    asked: np.ndarray | None = None,
) -> Iterator[Trial]:
    """Galleries whose classes and strangers come from one of the `pools` of classes.

    With the mask `asked`, queries come from those rows, and examples from the others.
    """
    rng = np.random.default_rng([seed, enrolled, shots])
    for number in range(count):
        pool = rng.permutation(pools[number % len(pools)])[
            : enrolled + max(enrolled, _MIN_STRANGER_CLASSES)
        ]
        examples, queries = [], []
        for place, each in enumerate(pool):
            rows = data.row(each, rng.permutation(data.counts[each]))
            taken = shots * (place < enrolled)
            is_query = np.arange(len(rows)) >= taken if asked is None else asked[rows]
            examples.append(rows[~is_query][:taken])
            queries.append(rows[is_query][:_QUERIES_A_CLASS])
        numbers = np.where(np.arange(len(pool)) < enrolled, np.arange(len(pool)), -1)
        yield Trial(
            np.concatenate(examples),
            numbers.repeat(list(map(len, examples))),
            np.concatenate(queries),
            numbers.repeat(list(map(len, queries))),
        )


def fitted(
    embeddings: np.ndarray,
    crops: np.ndarray | None,
    rows: np.ndarray,
    classes: np.ndarray,
    traits: ModelTraits,
    others: tuple[np.ndarray, np.ndarray] | None = None,
) -> Rule:
    """The rule of a gallery of these rows, given class by class, as enrolling would make it."""
    first = np.arange(len(rows)) - np.searchsorted(classes, classes) < EXAMPLES_WITH_CROPS
    parts = None if crops is None else crops[rows] * first[:, None, None]
    return Rule.fit(embeddings[rows], classes, traits, others, parts)


def answered(rule: Rule, embeddings: np.ndarray, trial: Trial, rate: float) -> Answers:
    best, confidences, _, known = rule.match(embeddings[trial.queries], rate)
    return Answers(trial.truth >= 0, best[:, 0] == trial.truth, confidences[:, 0], known)


def summary(galleries: Sequence[Answers]) -> dict[str, Any]:
    """Each gallery weighs the same, and so do its enrolled and its unenrolled queries."""
    enrolled, right, confidence, _ = map(np.concatenate, zip(*galleries, strict=True))
    weights = np.concatenate([1 / np.bincount(own)[own.astype(int)] for own, *_ in galleries])
    shares = np.array([[known[own].mean(), known[~own].mean()] for own, _, _, known in galleries])
    return {
        "accuracy": float(np.average(right[enrolled], weights=weights[enrolled])),
        "calibration_error": verification.calibration_error(confidence, right, weights),
        "true_accept_rate": float(shares[:, 0].mean()),
        "false_accept_rate": float(shares[:, 1].mean()),
        "standard_errors": (shares.std(0, ddof=1) / np.sqrt(len(galleries))).tolist(),
        **verification.roc(confidence[enrolled], confidence[~enrolled]),
    }
