"""How a gallery compares two embeddings: a cosine, after whitening by its own examples."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fewshot_jax._runtime.arrays import namespace
from fewshot_jax.open_set.crops import Crops

PRIOR_FILE = Path(__file__).with_name("photographs.npz")  # `experiments.photos.prior` writes it.
_MAX_ROWS, _RUN, _MAX_DIRECTIONS = 5000, 16, 192
# Either of these halves the strength of centring and whitening.
_FEW_CLASSES, _FEW_EXAMPLES = 2, 10
ROWS_AT_ONCE, _ROWS_FOR_LIKENESS = 1024, 256  # The first keeps each pass in the CPU's caches.


class Weights(NamedTuple):
    """How much things count in a metric."""

    ridge: float  # in mean variances
    between: float  # the spread between classes, beside that within them
    crops: float = 0  # the spread among an example's crops, likewise
    # Factors on a backbone's other features, beside its class token:
    top_patches: float = 1
    lower_patches: float = 1
    colours: float = 1


# For embeddings that have no prior.
_PLAIN, WITH_CROPS = Weights(1.5, 0.3), Weights(1.0, 0.1, 3.0)


def likeness(x: np.ndarray, classes: np.ndarray) -> float:
    """The mean cosine between examples of different classes; NaN if there is one class."""
    some = np.random.default_rng(0).permutation(len(x))[:_ROWS_FOR_LIKENESS]
    units = x[some] / np.linalg.norm(x[some], axis=1, keepdims=True)
    cosines = (units @ units.T)[classes[some, None] != classes[some]]
    return float(cosines.mean()) if len(cosines) else np.nan


class Prior(NamedTuple):
    """What other sets of photographs say of a gallery's metric.

    Patches, colours and crops tell apart classes that the class token finds alike, and only
    mislead among unlike ones. So the weights follow the `likeness` of the gallery's class tokens.
    """

    widths: dict[str, int]  # of each kind of feature, in order
    likenesses: np.ndarray  # (2,) a low one and a high one
    log_weights: np.ndarray  # (2, weights) at those
    centre: np.ndarray  # (width,)
    spread: np.ndarray  # (rank, width) rows whose scatter is like that of classmates

    @classmethod
    def of(cls, model: Any) -> Self | None:
        """The shipped prior. Only its weights carry over to another backbone."""
        if not model.backbone or model.network.pooling != "attention":
            return None
        stored, widths = _shipped(), model.network.feature_widths
        width = sum(widths.values())
        centre, spread = np.zeros(width, np.float32), np.zeros((0, width), np.float32)
        if model.backbone.sha256 == stored["backbone"]:
            tuned = 0, widths["tuned"]
            centre, spread = (
                np.pad(stored["centre"], tuned),
                np.pad(stored["spread"], ((0, 0), tuned)),
            )
        return cls(widths, stored["likenesses"], stored["log_weights"], centre, spread)

    def weights(self, x: np.ndarray, classes: np.ndarray) -> Weights:
        found = likeness(x[:, : self.widths["class_token"]], classes)
        found = self.likenesses.mean() if np.isnan(found) else found
        logs = [np.interp(found, self.likenesses, ends) for ends in self.log_weights.T]
        return Weights(*np.exp(logs).tolist())

    def scales(self, weights: Weights) -> np.ndarray:
        factors = [getattr(weights, kind, 1) for kind in self.widths]
        return np.repeat(factors, list(self.widths.values())).astype(np.float32)


@functools.cache
def _shipped() -> dict[str, np.ndarray]:
    return dict(np.load(PRIOR_FILE))


class Whitened(NamedTuple):
    """The cosine about `centre`, of scaled features, under the inner product I − DDᵀ.

    That is MCR's Σ⁻¹ with a ridge. In this form the examples need no whitened copy: a query is
    mapped twice instead, and only their lengths are kept.
    """

    centre: np.ndarray  # (width,)
    scales: np.ndarray  # (width,)
    directions: np.ndarray  # D: (width, rank)

    def lengths(self, x: np.ndarray) -> np.ndarray:
        starts = range(0, len(x), ROWS_AT_ONCE)
        return np.concatenate([self.among(x[i : i + ROWS_AT_ONCE, None])[1][:, 0] for i in starts])

    def among(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The similarities within each of (n, size, width) groups, and its members' lengths."""
        centred = groups - self.centre
        centred *= self.scales
        along = centred.reshape(-1, len(self.centre)) @ self.directions
        along = along.reshape(*groups.shape[:2], -1)
        products = centred @ centred.mT - along @ along.mT
        lengths = np.sqrt(products.diagonal(0, 1, 2).clip(1e-12))
        return products / (lengths[:, None] * lengths[..., None]), lengths

    def similarities(self, queries: np.ndarray, x: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """(..., m, n) between queries (..., m, width) and `x` (..., n, width) of such lengths."""
        centred = (queries.reshape(-1, len(self.centre)) - self.centre) * self.scales
        mapped = centred - centred @ self.directions @ self.directions.T
        mapped /= namespace(queries).vecdot(mapped, centred).clip(1e-12)[:, None] ** 0.5
        mapped = (mapped * self.scales).reshape(queries.shape)
        found = mapped @ x.mT
        found -= (mapped @ self.centre)[..., None]
        found /= lengths[..., None, :]
        return found


class Learned(NamedTuple):
    """A model's pair head in the cosine's place: 1 for equal images, about 0 for strangers."""

    compare: Callable[[np.ndarray, np.ndarray], np.ndarray]

    def lengths(self, x: np.ndarray) -> np.ndarray:
        return np.ones(len(x), np.float32)

    def among(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ones = np.ones(groups.shape[:2], np.float32)
        alone = groups.shape[1] == 1
        return ones[..., None] if alone else self.similarities(groups, groups, ones), ones

    def similarities(self, queries: np.ndarray, x: np.ndarray, _: np.ndarray) -> np.ndarray:
        found = self.compare(*(each[None] if each.ndim == 2 else each for each in (queries, x)))
        return found.clip(max=1).reshape(*queries.shape[:-1], x.shape[-2])


Metric = Whitened | Learned


def _scatter(x: np.ndarray, classes: np.ndarray, between: float) -> tuple[np.ndarray, np.ndarray]:
    """The mean of the class means; and rows with the scatter within classes, and some between."""
    _, starts, counts = np.unique(classes, return_index=True, return_counts=True)
    means = np.stack([part.mean(0) for part in np.split(x, starts[1:])])
    centre = means.mean(0)
    return centre, x - np.repeat(means - between**0.5 * (means - centre), counts, 0)


def directions(spread: np.ndarray, ridge: float) -> np.ndarray:
    """D such that I − DDᵀ is the inverse of the rows' scatter plus a ridge, up to a factor."""
    # The leading directions are found by a randomised projection. The ridge swamps the others.
    if len(spread) > _MAX_DIRECTIONS:
        shape = min(_MAX_DIRECTIONS, spread.shape[1]), len(spread)
        probe = np.random.default_rng(0).standard_normal(shape, np.float32)
        spread = np.linalg.qr(spread @ (probe @ spread).T).Q.T @ spread
    gram = (spread @ spread.T).astype(np.float64) + ridge * np.eye(len(spread))
    return spread.T @ np.linalg.inv(np.linalg.cholesky(gram)).T.astype(np.float32)


def whitened(
    x: np.ndarray,
    classes: np.ndarray,
    rows: np.ndarray,
    crops: Crops | None = None,
    prior: Prior | None = None,
) -> Whitened:
    """Fitted to these rows of `x`, given class by class. With no rows, the plain cosine."""
    width = x.shape[1]
    plain = Whitened(np.zeros(width, np.float32), np.ones(width, np.float32), x[:0].T)
    if not len(rows):
        return plain
    # Weights and strength follow the whole gallery, so that a fit to part of it scores alike.
    count, whole = int(classes.max()) + 1, min(len(x), _MAX_ROWS)
    strength = count / (count + _FEW_CLASSES) * whole / (whole + _FEW_EXAMPLES)
    if len(x) > whole:  # Runs of neighbours, so that classmates stay together.
        runs = np.random.default_rng(0).permutation(len(x) // _RUN + 1) < whole / _RUN
        rows = rows[runs[np.arange(len(rows)) // _RUN]]
    weights = WITH_CROPS if crops else _PLAIN
    if prior:
        weights = prior.weights(x, classes)
    centre, spread = _scatter(x[rows], classes[rows], weights.between)
    centre, scales, rank = strength * centre, plain.scales, whole - 1
    if crops:
        spread = np.concatenate([spread, weights.crops**0.5 * crops.spread(rows)])
        rank += crops.rows * whole // len(x)
    if prior:
        centre, scales = centre + (1 - strength) * prior.centre, prior.scales(weights)
        spread, rank = np.concatenate([spread, prior.spread]) * scales, rank + len(prior.spread)
    ridge = weights.ridge * float(np.vdot(spread, spread)) / strength / min(max(rank, 1), width)
    return Whitened(centre, scales, directions(spread, ridge)) if ridge > 1e-10 else plain
