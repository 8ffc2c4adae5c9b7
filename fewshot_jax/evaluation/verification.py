"""Same class or not: how an encoder scores pairs, and the measures of such yes-or-no answers."""

from typing import Any

import numpy as np

from fewshot_jax import metrics
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.errors import FewshotError
from fewshot_jax.evaluation import trials
from fewshot_jax.evaluation.calibration import CLASSMATE_QUANTILES, Calibration
from fewshot_jax.evaluation.trials import Compare, Protocol

# All pairs are scored among this many embeddings, or fewer if they are wide.
_MAX_ROWS, _MAX_ELEMENTS = 2500, 1 << 22
_CLASSMATE_PAIRS = 3000
_CONFIDENCE_BINS = 15


def _pairs(data: Dataset, protocol: Protocol, count: int, seed: int) -> trials.Episodes:
    """Episodes of one example, with a query of its class and then one of another."""
    drawn = trials.draw(data, protocol, 2, 1, count, seed)
    return trials.Episodes(drawn.support[:, :1], drawn.queries, drawn.classes)


def calibrate(compare: Compare, embeddings: np.ndarray, data: Dataset) -> Calibration:
    """Tabulate the scores of classmates, and of images of different classes."""
    if len(data.class_names) < 2:
        raise FewshotError("Calibration needs at least 2 classes, of two or more images each.")
    count = min(_MAX_ROWS, _MAX_ELEMENTS // embeddings.shape[1])
    rows = np.random.default_rng(0).permutation(len(data))[:count]
    labels, sample = data.labels[rows], embeddings[None, rows]
    impostors = compare(sample, sample)[0][labels[:, None] < labels]
    chances = np.geomspace(1 / (len(impostors) + 1), 0.999, 60)
    scores = trials.score(compare, embeddings, _pairs(data, "unstructured", _CLASSMATE_PAIRS, 1))
    return Calibration(
        tail_chances=chances.tolist(),
        tail_scores=np.quantile(impostors, 1 - chances).tolist(),
        classmate_scores=np.quantile(scores[:, 0], CLASSMATE_QUANTILES).tolist(),
    )


def roc(positives: np.ndarray, negatives: np.ndarray) -> dict[str, Any]:
    """The curve at 200 points, its area, and the equal error rate."""
    curve, grid = metrics.roc(positives, negatives), np.geomspace(1e-4, 1, 200)
    true = np.interp(grid, curve.false_accepts, curve.true_accepts)
    return {
        "auroc": curve.auroc,
        "equal_error_rate": curve.equal_error_rate,
        "roc": {"false": grid.tolist(), "true": true.round(5).tolist()},
    }


def calibration_error(confidence: np.ndarray, right: np.ndarray, weights: Any = 1) -> float:
    """The expected gap between confidence and accuracy, over bins of equal width."""
    bins = np.minimum(confidence * _CONFIDENCE_BINS, _CONFIDENCE_BINS - 1).astype(int).ravel()
    weights = np.broadcast_to(weights, confidence.shape)
    gaps = np.bincount(bins, (weights * (confidence - right)).ravel())
    return float(np.abs(gaps).sum() / weights.sum())


def verification(
    compare: Compare,
    embeddings: np.ndarray,
    data: Dataset,
    calibration: Calibration | None,
    protocol: Protocol,
    count: int,
    seed: int,
) -> dict[str, Any]:
    """On balanced pairs. Accuracy needs a calibration, as its threshold is never tuned here."""
    pairs = _pairs(data, protocol, count, seed)
    scores = trials.score(compare, embeddings, pairs)
    found = roc(scores[:, 0], scores[:, 1])
    if calibration:
        right = (scores[..., 0] > calibration.threshold) == [True, False]
        # Both queries meet the first class's example, so that class shares in either mistake.
        accuracy = trials.over_classes(pairs, right.astype(float), np.zeros(right.shape, int))
        found["accuracy"] = accuracy._asdict()
    return found
