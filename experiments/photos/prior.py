"""Fits the prior of a gallery's metric to photographs: `python -m experiments.photos.prior`."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from experiments.gallery_grid import Pool
from experiments.photos import samples
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.embedding.pretrained import DEFAULT_SHA256
from fewshot_jax.open_set import metric
from fewshot_jax.open_set.class_scores import Layout, Scorer
from fewshot_jax.open_set.crops import Crops
from fewshot_jax.open_set.metric import Prior
from fewshot_jax.open_set.rule import ModelTraits

# The prior's spread has this many directions, and counts as much as this many examples.
_RANK, _EXAMPLES = 48, 30
# The search for a set's weights: how many are tried in a round, and how far apart in logarithm.
_CANDIDATES, _STEPS = 32, (0.7, 0.6, 0.5)
_TUNING_CLASSES, _TUNING_GALLERIES = 20, {1: 16, 5: 4}  # by examples a class


class Trial(NamedTuple):
    """A gallery's examples, class by class, and its queries, as rows of a set."""

    examples: np.ndarray
    classes: np.ndarray
    queries: np.ndarray
    truth: np.ndarray


def trials(found: samples.Arrays, ways: int | None, shots: int, count: int) -> Iterator[Trial]:
    """Random galleries of at most `ways` classes. All their other images are queries."""
    labels, asked = np.unique(found["labels"], return_inverse=True)[1], found["asked"]
    rng = np.random.default_rng(shots)
    for _ in range(count):
        chosen = np.sort(rng.permutation(labels.max() + 1)[:ways])
        offered = (np.flatnonzero((labels == each) & ~asked) for each in chosen)
        examples = np.concatenate([rng.permutation(rows)[:shots] for rows in offered])
        wanted = np.isin(labels, chosen) & (asked if asked.any() else True)
        queries = np.setdiff1d(np.flatnonzero(wanted), examples)
        classes, truth = (np.searchsorted(chosen, labels[rows]) for rows in (examples, queries))
        yield Trial(examples, classes, queries, truth)


def accuracy(found: samples.Arrays, trial: Trial, prior: Prior | None) -> float:
    """That of a gallery's best class, without the work of fitting `known`.

    `found` has the embeddings `x`, and may have their `crops`, and others for the `queries`.
    """
    x, layout = found["x"][trial.examples], Layout(trial.classes)
    crops = Crops.of(x, found["crops"][trial.examples] if "crops" in found else None, trial.classes)
    x = crops.merged() if crops else x
    fitted = metric.whitened(x, trial.classes, layout.order, crops, prior)
    scorer = Scorer.under(fitted, x, layout)
    queries = found.get("queries", found["x"])[trial.queries]
    scores = scorer.class_scores(scorer.similarities(queries))
    return float(np.mean(scores.argmax(1) == trial.truth))


@cache
def _best_weights(name: str) -> np.ndarray:
    """The logarithms of a set's best weights, by the cross-entropy method on that set alone."""
    found, widths = samples.embedded(name, crops=True), samples.encoder().network.feature_widths
    galleries = [list(trials(found, _TUNING_CLASSES, *each)) for each in _TUNING_GALLERIES.items()]

    def log_error(logs: np.ndarray) -> float:
        centre, spread = np.zeros_like(found["x"][0]), found["x"][:0]
        fixed = Prior(widths, np.arange(2), np.stack([logs, logs]), centre, spread)
        means = [np.mean([accuracy(found, trial, fixed) for trial in each]) for each in galleries]
        return float(np.log(1.01 - np.array(means)).sum())

    def search() -> samples.Arrays:
        best, rng = np.log(metric.WITH_CROPS), np.random.default_rng(0)
        for step in _STEPS:
            moves = step * rng.standard_normal((_CANDIDATES // 2, len(best)))
            tried = best + np.concatenate([moves, -moves])
            best = tried[np.argsort(list(map(log_error, tried)))[: _CANDIDATES // 4]].mean(0)
        return {"logs": best}

    return samples.kept(f"{name}-weights", search)["logs"]


@cache
def _statistics(name: str) -> tuple[float, np.ndarray, np.ndarray]:
    """A set's likeness, its mean, and its covariance within classes."""
    found = samples.embedded(name, crops=True)
    x, labels = found["x"], np.unique(found["labels"], return_inverse=True)[1]
    means = np.stack([x[labels == each].mean(0) for each in range(labels.max() + 1)])
    within = x - means[labels]
    likeness = metric.likeness(x[:, : samples.encoder().network.width], labels)
    return likeness, x.mean(0), within.T @ within / (len(x) - len(means))


@cache
def fitted(without: str | None = None) -> Prior:
    """The prior from all the sets but one."""
    names = [name for name in samples.NAMES if name != without]
    likenesses, means, covariances = map(np.array, zip(*map(_statistics, names), strict=True))
    slope, intercept = np.polyfit(likenesses, [_best_weights(name) for name in names], 1)
    ends = np.array([likenesses.min(), likenesses.max()])
    variances, directions = np.linalg.eigh(covariances.mean(0))
    spread = (directions[:, -_RANK:] * np.sqrt(_EXAMPLES * variances[-_RANK:])).T
    widths = samples.encoder().network.feature_widths
    return Prior(widths, ends, intercept + np.outer(ends, slope), means.mean(0), spread)


def left_out(name: str) -> Pool:
    """All of a set, with the prior that was fitted without it."""
    found = samples.embedded(name, crops=True)
    data = Dataset.named(found["x"], found["labels"])
    traits = ModelTraits(pretrained=True, prior=fitted(without=name))
    asked = found["asked"] if found["asked"].any() else None
    return Pool(found["x"], data, [np.arange(len(data.class_names))], traits, asked, found["crops"])


def main() -> None:
    arrays = fitted()._asdict()
    del arrays["widths"]
    np.savez(metric.PRIOR_FILE, allow_pickle=False, backbone=DEFAULT_SHA256, **arrays)


if __name__ == "__main__":
    main()
