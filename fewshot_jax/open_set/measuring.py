"""Measuring the rule on random galleries, with enrolled and unenrolled queries in equal measure."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fewshot_jax.data.dataset import Dataset
from fewshot_jax.evaluation import verification
from fewshot_jax.open_set.confidence import Weights
from fewshot_jax.open_set.crops import EXAMPLES_WITH_CROPS
from fewshot_jax.open_set.rule import ModelTraits, Rule

_QUERIES_A_CLASS, _MIN_STRANGER_CLASSES = 5, 30


class Trial(NamedTuple):
    """Rows of a data set, with class numbers in the gallery; a stranger's is −1."""

    examples: np.ndarray
    classes: np.ndarray
    queries: np.ndarray
    truth: np.ndarray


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
            examples.append((rows if asked is None else rows[~asked[rows]])[:taken])
            queries.append(
                (rows[taken:] if asked is None else rows[asked[rows]])[:_QUERIES_A_CLASS]
            )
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


def measure(
    embeddings: np.ndarray,
    traits: ModelTraits,
    trials: Iterator[Trial],
    rates: Sequence[float],
    crops: np.ndarray | None = None,
    weights: Weights | None = None,
) -> list[dict[str, Any]]:
    """For each false-accept rate, how well `known` and the confidence serve these galleries."""
    found: list[list[Any]] = [[] for _ in rates]
    for examples, classes, queries, truth in trials:
        rule = fitted(embeddings, crops, examples, classes, traits)._replace(weights=weights)
        for rate, kept in zip(rates, found, strict=True):
            best, confidences, _, known = rule.match(embeddings[queries], rate)
            kept.append((truth >= 0, best[:, 0] == truth, confidences[:, 0], known))
    return [_summary(each) for each in found]


def _summary(galleries: list[Any]) -> dict[str, Any]:
    member, right, confidence, known = map(np.concatenate, zip(*galleries, strict=True))
    weights = np.where(member, 1 / member.sum(), 1 / (~member).sum())
    by_gallery = np.array(
        [[passed[own].mean(), passed[~own].mean()] for own, _, _, passed in galleries]
    )
    return {
        "accuracy": float(right[member].mean()),
        "calibration_error": verification.calibration_error(confidence, right, weights),
        "true_accept_rate": float(known[member].mean()),
        "false_accept_rate": float(known[~member].mean()),
        "standard_errors": (by_gallery.std(0, ddof=1) / np.sqrt(len(galleries))).tolist(),
        **verification.roc(confidence[member], confidence[~member]),
    }
