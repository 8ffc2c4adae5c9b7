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
    """The columns of `centred @ directions` are uncorrelated, and have these variances."""

    variances: np.ndarray  # (r,)
    directions: np.ndarray  # (k, r)

    def whitening(self, ridge: float) -> np.ndarray:
        """The (k, r) map that whitens Σ + ridge · I."""
        return self.directions / np.sqrt(self.variances + ridge)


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
    return Spectrum(variances[real], directions[real].T / scales[:, None])


def quick_spectra(centred: np.ndarray, shares: np.ndarray, *scales: np.ndarray) -> list[Spectrum]:
    """A spectrum for each of `scales`, from a Gram matrix. That is precise enough under a ridge."""
    x = centred * np.sqrt(shares)[:, None]
    covariance = x.T @ x if len(x) > x.shape[1] else None
    spectra = []
    for scale in scales:
        if covariance is None:
            scaled = x / scale
            variances, vectors = np.linalg.eigh(scaled @ scaled.T)
        else:
            variances, vectors = np.linalg.eigh(covariance / np.outer(scale, scale))
        real = variances > 1e-11 * variances.max(initial=0)
        variances, vectors = variances[real], vectors[:, real]
        if covariance is None:
            vectors = scaled.T @ vectors / np.sqrt(variances)
        spectra.append(Spectrum(variances, vectors / scale[:, None]))
    return spectra


def canonical_pairs(
    cross: np.ndarray, whitening: np.ndarray, rank: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The map (m, r) of one side, the covariances (r,) of the pairs, and the other's map (k, r).

    `cross` (m, k) is the covariance of the first side, already white, with the second.
    """
    left, singular, right = np.linalg.svd(cross @ whitening, full_matrices=False)
    left, right = left[:, :rank], right[:rank]
    # An SVD's signs are arbitrary, and would change with the order of the rows.
    signs = np.where(np.cos(np.arange(len(left))) @ left < 0, -1, 1)
    return left * signs, singular[:rank], whitening @ right.T * signs
