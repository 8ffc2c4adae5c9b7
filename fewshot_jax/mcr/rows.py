"""Weighted rows, checked, centred and in float64; alone, or with a second view that is white."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np


@dataclass(frozen=True)
class Rows:
    """Only the rows that have weight, and in `centred` only the columns that vary."""

    centred: np.ndarray  # (n, varying)
    weights: np.ndarray  # (n,)
    mean: np.ndarray  # (k,)
    varying: np.ndarray  # (k,) bool
    precision: float  # the relative rounding of the type that the features came in

    @cached_property
    def shares(self) -> np.ndarray:
        return self.weights / self.weights.sum()

    @cached_property
    def copies(self) -> np.ndarray:
        """How many observations each row stands for. Only whole weights are counts."""
        return np.ones(len(self.weights)) if (self.weights % 1).any() else self.weights

    @cached_property
    def count(self) -> float:
        """The effective number of observations."""
        return 1 / np.sum(self.shares**2 / self.copies)

    @cached_property
    def spread(self) -> np.ndarray:
        return np.sqrt(np.einsum("n,nk,nk->k", self.shares, self.centred, self.centred))

    def widened(self, matrix: np.ndarray) -> np.ndarray:
        """A map from the varying columns, as one from all of them."""
        whole = np.zeros((len(self.mean), matrix.shape[1]))
        whole[self.varying] = matrix
        return whole


class Paired(Rows, ABC):
    """Rows with a second view of mean zero, which the closed form predicts from them."""

    largest_ridge: ClassVar[float] = np.inf  # to predict with, in mean eigenvalues

    @abstractmethod
    def second(self, picked: np.ndarray) -> np.ndarray:
        """These rows of the second view."""

    @property
    @abstractmethod
    def cross(self) -> np.ndarray:
        """The covariance of the second view with the features."""

    @property
    @abstractmethod
    def dimensions(self) -> int:
        """In how many directions the second view can vary."""

    @property
    def predictable(self) -> np.ndarray:
        """The rows about which the others can say something."""
        return np.arange(len(self.weights))


@dataclass(frozen=True)
class Measured(Paired):
    """The second view is given as numbers."""

    targets: np.ndarray  # (n, m), centred

    def second(self, picked: np.ndarray) -> np.ndarray:
        return self.targets[picked]

    @cached_property
    def cross(self) -> np.ndarray:
        return self.targets.T * self.shares @ self.centred

    @property
    def dimensions(self) -> int:
        return int(np.count_nonzero(np.ptp(self.targets, axis=0)))


@dataclass(frozen=True)
class Labelled(Paired):
    """The second view is the whitened one-hot label, whose moments need only counting."""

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

    def second(self, picked: np.ndarray) -> np.ndarray:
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

    @property
    def predictable(self) -> np.ndarray:
        return np.flatnonzero(np.bincount(self.classes, self.copies)[self.classes] > 1)


def checked_weights(sample_weight: Any, count: int) -> np.ndarray:
    weights = np.ones(count) if sample_weight is None else np.asarray(sample_weight, np.float64)
    if weights.shape != (count,):
        raise ValueError(f"`sample_weight` has shape {weights.shape}, but there are {count} rows")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("`sample_weight` must be finite and not negative")
    if not weights.any():
        raise ValueError("`sample_weight` is zero for all rows")
    return weights


def _require_classes(labels: np.ndarray) -> None:
    values = np.array(labels.tolist()) if labels.dtype == object else labels
    if values.dtype.kind in "fc" or values.dtype.name == "bfloat16":
        whole = np.isfinite(values) & (values == np.round(values.real))
        if not whole.all():
            raise ValueError(
                f"`labels` must name classes, but are continuous: one is {values[~whole][0]}"
            )


def centred(given: np.ndarray, weights: np.ndarray | None = None) -> Rows:
    x = given.astype(np.float64)
    if not np.isfinite(x).all():
        raise ValueError("`features` holds NaN or infinity")
    weights = np.ones(len(x)) if weights is None else weights
    mean, varying = weights @ x / weights.sum(), np.ptp(x, axis=0) > 0
    x -= mean
    step = 0 if given.dtype.kind in "biuO" else float(np.spacing(np.ones((), given.dtype)))
    x = x if varying.all() else x[:, varying]
    return Rows(x, weights, mean, varying, max(0.8 * step, 1e-13))


def checked(features: Any, labels: Any, sample_weight: Any = None) -> Labelled:
    given, labels = np.asarray(features), np.asarray(labels)
    if given.ndim != 2 or 0 in given.shape or labels.shape != given.shape[:1]:
        raise ValueError(
            f"`features` has shape {given.shape} and `labels` has shape {labels.shape}, "
            "but they must have shapes (n, k) and (n,)"
        )
    weights = checked_weights(sample_weight, len(given))
    if not weights.all():
        given, labels, weights = (each[weights > 0] for each in (given, labels, weights))
    _require_classes(labels)
    classes = np.unique(labels, return_inverse=True)[1]
    return Labelled(**vars(centred(given, weights)), classes=classes)
