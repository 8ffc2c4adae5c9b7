"""The linear algebra of canonical correlation: spectra, whitening, and an SVD."""

from typing import NamedTuple

import numpy as np


class LinearMap(NamedTuple):
    """What every closed form gives: `(features - mean) @ matrix + offset`."""

    mean: np.ndarray  # (k,)
    matrix: np.ndarray  # (k, m)
    offset: np.ndarray | float = 0.0  # (m,)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return (features - self.mean) @ self.matrix + self.offset


class Spectrum(NamedTuple):
    """The rows' `scores` along some directions are uncorrelated, and have these variances."""

    variances: np.ndarray  # (r,)
    scores: np.ndarray  # (n, r)
    factors: list[np.ndarray]  # of the (k, r) directions, which wide rows never multiply out

    def along(self, rows: np.ndarray) -> np.ndarray:
        """The scores (m, r) of other centred rows (m, k)."""
        return np.linalg.multi_dot([rows, *self.factors])

    def of_columns(self, matrix: np.ndarray) -> np.ndarray:
        """A map (r, m) from the scores, as one (k, m) from the columns."""
        return np.linalg.multi_dot([*self.factors, matrix])


def exact_spectrum(
    centred: np.ndarray, shares: np.ndarray, scales: np.ndarray, rounding: np.ndarray
) -> Spectrum:
    """The spectrum of `centred / scales`, less the directions that `rounding` could explain."""
    x = centred / scales
    x *= np.sqrt(shares)[:, None]
    _, singular, directions = np.linalg.svd(
        np.linalg.qr(x, mode="r") if len(x) > x.shape[1] else x, full_matrices=False
    )
    variances = singular**2
    real = variances > directions**2 @ (rounding / scales) ** 2 + 1e-24 * variances.sum()
    directions = directions[real].T / scales[:, None]
    return Spectrum(variances[real], centred @ directions, [directions])


def quick_spectrum(centred: np.ndarray, shares: np.ndarray, scales: np.ndarray) -> Spectrum:
    """The same from the smaller Gram matrix, which is precise enough under a ridge."""
    roots, tall = np.sqrt(shares)[:, None], len(centred) > centred.shape[1]
    x = centred * roots
    x /= scales
    variances, vectors = np.linalg.eigh(x.T @ x if tall else x @ x.T)
    real = variances > 1e-11 * variances.max(initial=0)
    variances, vectors = variances[real], vectors[:, real]
    if tall:
        directions = vectors / scales[:, None]
        return Spectrum(variances, centred @ directions, [directions])
    x /= scales
    lengths = np.sqrt(variances)
    return Spectrum(variances, vectors * lengths / roots, [x.T, vectors / lengths])


def canonical_pairs(cross: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The map (m, r) of one side, the covariances (r,) of the pairs, and the other's map (k, r).

    `cross` (m, k) is the covariance of two sides that are already white.
    """
    left, singular, right = np.linalg.svd(cross, full_matrices=False)
    left, right = left[:, :rank], right[:rank]
    # An SVD's signs are arbitrary, and would change with the order of the rows.
    signs = np.where(np.cos(np.arange(len(left))) @ left < 0, -1, 1)
    return left * signs, singular[:rank], right.T * signs
