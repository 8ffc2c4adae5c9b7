"""Weighted rows, checked, centred and in float64; alone, or with the targets to predict."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fewshot_jax.errors import FewshotError
from fewshot_jax.mcr.groups import Groups, find_groups


@dataclass(frozen=True)
class Rows:
    """Only the rows that have weight, and in `centred` only the columns that vary."""

    centred: np.ndarray  # (n, varying)
    shares: np.ndarray  # (n,) the weights, scaled to sum to one
    groups: Groups
    mean: np.ndarray  # (k,)
    varying: np.ndarray  # (k,) bool
    precision: float  # the relative rounding of the type that the features came in

    @cached_property
    def count(self) -> float:
        """The effective number of observations."""
        return 1 / np.sum(self.shares**2 / self.groups.observations)

    @cached_property
    def spread(self) -> np.ndarray:
        return np.sqrt(np.einsum("n,nk,nk->k", self.shares, self.centred, self.centred))

    def widened(self, matrix: np.ndarray) -> np.ndarray:
        """A map from the varying columns, as one from all of them."""
        whole = np.zeros((len(self.mean), matrix.shape[1]))
        whole[self.varying] = matrix
        return whole


@dataclass(frozen=True)
class Measured(Rows):
    """Rows with targets of mean zero, which the closed form predicts from them."""

    largest_ridge = np.inf  # to predict with, in mean eigenvalues
    values: np.ndarray  # (n, m), centred

    def targets(self, picked: np.ndarray) -> np.ndarray:
        return self.values[picked]

    @cached_property
    def cross(self) -> np.ndarray:
        """The covariance of the targets with the features."""
        return self.values.T * self.shares @ self.centred

    @property
    def dimensions(self) -> int:
        """In how many directions the targets can vary."""
        return int(np.count_nonzero(np.ptp(self.values, axis=0)))

    @property
    def predictable(self) -> np.ndarray:
        """The rows about which the others can say something."""
        return np.arange(len(self.shares))


@dataclass(frozen=True)
class Labelled(Rows):
    """Rows whose targets are the whitened one-hot labels, so that moments need only counting."""

    # With few rows, leaving one out tilts the prior against its class, which makes huge ridges look
    # best. They tell noise from signal, but predict badly.
    largest_ridge = 0.3
    classes: np.ndarray  # (n,) numbered from 0

    @cached_property
    def prior(self) -> np.ndarray:
        return np.bincount(self.classes, self.shares)

    @cached_property
    def class_means(self) -> np.ndarray:
        members = np.split(np.argsort(self.classes), np.cumsum(np.bincount(self.classes))[:-1])
        sums = np.stack([self.shares[rows] @ self.centred[rows] for rows in members])
        return sums / self.prior[:, None]

    def targets(self, picked: np.ndarray) -> np.ndarray:
        classes, root = self.classes[picked], np.sqrt(self.prior)
        codes = np.tile(-root, (len(picked), 1))
        codes[np.arange(len(picked)), classes] += 1 / root[classes]
        return codes

    @property
    def cross(self) -> np.ndarray:
        return np.sqrt(self.prior)[:, None] * self.class_means

    @property
    def dimensions(self) -> int:
        return len(self.prior) - 1

    @cached_property
    def predictable(self) -> np.ndarray:
        # A class needs a second observation: from another group, or from a whole weight.
        pairs = np.unique(self.groups.numbers * len(self.prior) + self.classes)
        in_two_groups = np.bincount(pairs % len(self.prior)) > 1
        return np.flatnonzero(in_two_groups[self.classes] | (self.groups.observations > 1))


Paired = Measured | Labelled


def checked_weights(given: Any, count: int, name: str = "sample_weight") -> np.ndarray:
    weights = np.ones(count) if given is None else np.asarray(given, np.float64)
    if weights.shape != (count,):
        raise FewshotError(f"`{name}` has shape {weights.shape}, but there are {count} rows")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise FewshotError(f"`{name}` must be finite and not negative")
    if not weights.any():
        raise FewshotError(f"`{name}` is zero for all rows")
    return weights


def _require_classes(labels: np.ndarray) -> None:
    values = np.array(labels.tolist()) if labels.dtype == object else labels
    if values.dtype.kind in "fc" or values.dtype.name == "bfloat16":
        whole = np.isfinite(values) & (values == np.round(values.real))
        if not whole.all():
            raise FewshotError(
                f"`labels` must name classes, but are continuous: one is {values[~whole][0]}"
            )


def centred(given: np.ndarray, groups: Groups, weights: np.ndarray | None = None) -> Rows:
    x = given.astype(np.float64)
    if not np.isfinite(x).all():
        raise FewshotError("`features` holds NaN or infinity")
    weights = np.ones(len(x)) if weights is None else weights
    mean, varying = weights @ x / weights.sum(), np.ptp(x, axis=0) > 0
    x -= mean
    step = 0 if given.dtype.kind in "biu" else float(np.spacing(np.ones((), given.dtype)))
    x = x if varying.all() else x[:, varying]
    return Rows(x, weights / weights.sum(), groups, mean, varying, max(0.8 * step, 1e-13))


def checked(features: Any, labels: Any, sample_weight: Any = None) -> Labelled:
    """The rows that a caller gave to a function of `mcr`."""
    given, labels = np.asarray(features), np.asarray(labels)
    if given.ndim != 2 or 0 in given.shape or labels.shape != given.shape[:1]:
        raise FewshotError(
            f"`features` has shape {given.shape} and `labels` has shape {labels.shape}, "
            "but they must have shapes (n, k) and (n,)"
        )
    weights = checked_weights(sample_weight, len(given))
    if not weights.all():
        given, labels, weights = (each[weights > 0] for each in (given, labels, weights))
    _require_classes(labels)
    classes = np.unique(labels, return_inverse=True)[1]
    given = given.astype(float) if given.dtype == object else given
    groups = find_groups(given, classes, weights=weights)
    return Labelled(**vars(centred(given, groups, weights)), classes=classes)
