"""Putting a table's columns on a scale that a network can learn from."""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from fewshot_jax.mcr import ridge, rows

_KNOTS, _WIDE = 200, 16


def _normal_scores(column: np.ndarray) -> np.ndarray:
    return ndtri((rankdata(column) - 0.5) / len(column))


class Columns(NamedTuple):
    """Pixels and embeddings keep their common unit. Other columns are each standardised."""

    curves: dict[int, tuple[np.ndarray, np.ndarray]]  # for a ranked column: values, normal scores
    mean: np.ndarray
    scales: np.ndarray

    @classmethod
    def fit(cls, x: np.ndarray, normal_enough: float = np.inf) -> Self:
        """A column is replaced by its normal scores unless it correlates with them this well."""
        data, scales = rows.centred(x), np.full(x.shape[1], np.inf)
        if not data.varying.any():
            return cls({}, data.mean, scales)
        if data.varying.sum() >= _WIDE and ridge.in_one_unit(data):
            scales[data.varying] = ridge.likely_scales(data)[0]
            return cls({}, data.mean, scales)
        curves, mean, scales[data.varying] = {}, data.mean, data.spread
        for number in np.flatnonzero(data.varying).tolist():
            column = x[:, number]
            scores = _normal_scores(column)
            if np.corrcoef(column, scores)[0, 1] < normal_enough:
                values, first = np.unique(column, return_index=True)
                even = np.linspace(scores.min(), scores.max(), _KNOTS)
                knots = np.unique(np.searchsorted(scores[first], even))
                curves[number] = values[knots], scores[first][knots]
                mean[number], scales[number] = scores.mean(), scores.std()
        return cls(curves, mean, scales)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        x = np.array(x, np.float64)
        for number, curve in self.curves.items():
            x[:, number] = np.interp(x[:, number], *curve)
        x -= self.mean
        return x / self.scales
