"""Trials in which half of the queries are of no enrolled class: calibration, and its measures."""

from typing import Any

import numpy as np

from fewshot_jax.data.dataset import Dataset
from fewshot_jax.errors import FewshotError
from fewshot_jax.evaluation import trials
from fewshot_jax.evaluation.calibration import CLASSMATE_QUANTILES, Calibration, log_probabilities
from fewshot_jax.evaluation.trials import Compare, Protocol

_GALLERY_SIZES = (1, 2, 5, 10, 20, 50, 100)
_TAIL_ROWS = 2500
_TAIL_ELEMENTS = 1 << 22
_CONFIDENCE_BINS = 15


def _scores(
    compare: Compare,
    embeddings: np.ndarray,
    data: Dataset,
    protocol: Protocol,
    enrolled: int,
    count: int,
    seed: int,
) -> np.ndarray:
    """(episodes, 2 × enrolled, enrolled), one example a class; the later queries are unknown."""
    support, queries = trials.draw(data, protocol, 2 * enrolled, 1, count, seed)
    return trials.score(compare, embeddings, trials.Episodes(support[:, :enrolled], queries))


def calibrate(compare: Compare, embeddings: np.ndarray, data: Dataset) -> Calibration:
    """Fit the confidence by maximum likelihood over gallery sizes, and tabulate impostor scores."""
    from scipy.optimize import minimize

    if len(data.class_names) < 2:
        raise FewshotError("Calibration needs at least 2 classes, of two or more images each.")
    count = min(_TAIL_ROWS, _TAIL_ELEMENTS // embeddings.shape[1])
    rows = np.random.default_rng(0).permutation(len(data))[:count]
    labels, sample = data.labels[rows], embeddings[None, rows]
    impostors = compare(sample, sample)[0][labels[:, None] < labels]
    chances = np.geomspace(1 / (len(impostors) + 1), 0.999, 60)
    centre, spread = float(impostors.mean()), float(impostors.std()) + 1e-6

    sizes = [size for size in _GALLERY_SIZES if 2 * size <= len(data.class_names)]
    episodes = [_scores(compare, embeddings, data, "unstructured", n, 3000, 1) for n in sizes]

    def cross_entropy(params: np.ndarray) -> float:
        total = 0.0
        for size, scores in zip(sizes, episodes, strict=True):
            queries = np.arange(2 * size)
            logs = log_probabilities((scores - centre) / spread, *params)
            total -= logs[:, queries, np.minimum(queries, size)].mean()
        # The penalty matters only where few classes separate perfectly or give a single size.
        return total + 1e-3 * np.sum((params - [2, 4, 1]) ** 2)

    slope, unknown, growth = minimize(cross_entropy, np.array([2.0, 4.0, 1.0]), method="L-BFGS-B").x
    return Calibration(
        slope=slope / spread,
        unknown=unknown + slope * centre / spread,
        growth=growth,
        tail_chances=chances.tolist(),
        tail_scores=np.quantile(impostors, 1 - chances).tolist(),
        classmate_scores=np.quantile(episodes[0][:, 0], CLASSMATE_QUANTILES).tolist(),
    )


def roc(positives: np.ndarray, negatives: np.ndarray) -> dict[str, Any]:
    """The curve at 200 points, its area, and the equal error rate."""
    from sklearn import metrics

    truth = np.repeat([True, False], [positives.size, negatives.size])
    false, true, _ = metrics.roc_curve(
        truth, np.concatenate([positives.ravel(), negatives.ravel()])
    )
    grid = np.geomspace(1e-4, 1, 200)
    return {
        "auroc": float(metrics.auc(false, true)),
        "equal_error_rate": float(np.interp(0, false + true - 1, false)),
        "roc": {"false": grid.tolist(), "true": np.interp(grid, false, true).round(5).tolist()},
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
    calibration: Calibration,
    protocol: Protocol,
    count: int,
    seed: int,
) -> dict[str, Any]:
    """Same class or not, on balanced pairs. The threshold is the calibration's, not tuned here."""
    pairs = trials.draw(data, protocol, 2, 1, count, seed)
    pairs = trials.Episodes(pairs.support[:, :1], pairs.queries, pairs.classes)
    scores = trials.score(compare, embeddings, pairs)
    right = (calibration.probabilities(scores)[..., 0] > 0.5) == [True, False]
    # Both queries meet the first class's example, so that class shares in either mistake.
    accuracy = trials.over_classes(pairs, right.astype(float), np.zeros(right.shape, int))
    return {"accuracy": accuracy._asdict(), **roc(scores[:, 0], scores[:, 1])}
