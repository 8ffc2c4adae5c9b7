"""E[g(y) | x] by the closed form, for any functions g: the mean of y, and its distribution."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from fewshot_jax.mcr import ridge
from fewshot_jax.mcr.readout import onto_simplex
from fewshot_jax.mcr.rows import Measured, centred

_WAVES, _MAX_LEVELS, _CALIBRATION_ROWS, _ROWS_AT_ONCE = 6, 999, 10_000, 1024


class Expectation(NamedTuple):
    mean: np.ndarray  # (k,) of the features
    slopes: np.ndarray  # (k, m)
    intercepts: np.ndarray  # (m,)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return (features - self.mean) @ self.slopes + self.intercepts


def fit(features: np.ndarray, targets: np.ndarray) -> tuple[Expectation, np.ndarray]:
    """From (n, k) and (n, m). Also each row's residual, had it not been fitted."""
    intercepts = targets.mean(0)
    rows = Measured(**vars(centred(features)), targets=targets - intercepts)
    spectrum, shrinkage, _ = ridge.choose(rows, "auto")
    amount = shrinkage / (1 - shrinkage)
    whitening = spectrum.whitening(amount)
    slopes = rows.widened(whitening @ (rows.cross @ whitening).T)
    [residuals] = ridge.left_out_residuals(rows, spectrum, [amount], rows.predictable)
    return Expectation(rows.mean, slopes, intercepts), residuals


def waves(values: np.ndarray, count: int) -> np.ndarray:
    """(n, count) white functions of the values' ranks, from the smoothest on. Ties are alike."""
    from scipy.stats import rankdata

    shares = (rankdata(values) - 0.5) / len(values)
    return np.sqrt(2) * np.cos(np.pi * np.outer(shares, np.arange(1, count + 1)))


def _chances_below(expected_waves: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """For each row, the chance of lying below each of `count` equally likely levels."""
    g = waves(np.arange(count + 1), _WAVES)  # of the gaps that the levels leave
    for start in range(0, len(expected_waves), _ROWS_AT_ONCE):
        gaps = onto_simplex((1 + expected_waves[start : start + _ROWS_AT_ONCE] @ g.T) / len(g))
        # No gap is ruled out, so that every chance has one level.
        yield from np.cumsum(0.99 * gaps + 0.01 / len(g), 1)[:, :-1]


def _levels(values: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """A new value is equally likely to fall in any of the n + 1 gaps."""
    return np.quantile(values, chances, method="weibull")


class Distribution(NamedTuple):
    """MCR's P(u | x) = P(u)(1 + E[g | x] · g(u)) for a white g, calibrated on left-out rows."""

    levels: np.ndarray  # equally likely values of u, ascending
    expected_waves: Expectation
    left_out: np.ndarray  # for some rows, the chance that was given to a lower u than theirs

    @classmethod
    def fit(cls, features: np.ndarray, u: np.ndarray) -> Self:
        count, g = min(len(u), _MAX_LEVELS), waves(u, _WAVES)
        levels = _levels(u, np.arange(1, count + 1) / (count + 1))
        expected, residuals = fit(features, g)
        some = np.random.default_rng(0).permutation(len(u))[:_CALIBRATION_ROWS]
        below = _chances_below((g - residuals)[some], count)
        left_out = [np.interp(own, levels, row) for own, row in zip(u[some], below, strict=True)]
        return cls(levels, expected, np.array(left_out))

    def quantiles(self, features: np.ndarray, chances: np.ndarray) -> np.ndarray:
        """(n, chances)"""
        tail = np.minimum(chances, 1 - chances).min(initial=0.5)
        if (needed := int(np.ceil(1 / tail - 1 - 1e-6))) > len(self.levels):
            raise ValueError(
                f"A tail of {tail:.3g} takes {needed:,} training rows to tell, and this fit can "
                f"use {len(self.levels):,}"
            )
        asked = _levels(self.left_out, chances)
        below = _chances_below(self.expected_waves(features), len(self.levels))
        return np.array([np.interp(asked, row, self.levels) for row in below])
