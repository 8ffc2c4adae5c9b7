"""Whether an image is of any class that a classifier knows, judged without seeing other classes.

On a frozen backbone, a gallery's rule decides. A network trained from scratch pulls every image
towards its classes, so that rule would let most strangers in; `NearestCentre` decides there.
"""

from functools import cached_property
from typing import NamedTuple, Self

import jax
import numpy as np

from fewshot_jax import mcr
from fewshot_jax._runtime.arrays import namespace, unit_rows, widened
from fewshot_jax.data import images
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.images import ink
from fewshot_jax.data.samplers import distinct
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.evaluation.calibration import DEFAULT_FALSE_ACCEPT_RATE, require_rate
from fewshot_jax.open_set.class_scores import Layout
from fewshot_jax.open_set.rule import REVISION, ModelTraits, Rule

_GALLERY_ROWS, _MIN_A_CLASS = 2000, 5
_RATES = np.geomspace(1e-3, 1, 61)  # Stored limits are for these false-accept rates.
_TIE = 0.999  # a ratio of distances that is never known
_SHRINKAGE = 0.9  # of the covariance within classes, which is too tight on training images
_SPLICES = 1000
# Real strangers pass more often than their stand-ins, so those may use only this share of a rate.
_CAUTION = 0.6
# Splices alone may not turn away this share of members, at the default rate and with no mistakes.
# The share falls with this power of a stricter rate, and is dropped below the last figure.
_SPARED, _SPARED_POWER, _MIN_SPARED = 0.88, 0.3, 0.25
_LOOK_ALIKES = 0.0015  # At a rate of 5%, it keeps 91% of members of 10 classes, and 77% of 100.
# Few held-out images overstate accuracy, and understate how far members stray. So they count as
# if this many more were wrong, and their limit is raised by this number over theirs.
_UNSEEN_MISTAKES, _SLACK = 0.4, 3
# A void is dropped if it is nearest to this share of one class, among the clearest 75% of images.
_CLAIMED, _CLEAREST = 0.5, 0.75


class TrainingGallery:
    """A gallery's rule, on the frozen features of some training images."""

    def __init__(self, **arrays: np.ndarray) -> None:
        self.arrays = arrays

    def _asdict(self) -> dict[str, np.ndarray]:
        return self.arrays

    @classmethod
    def fit(cls, features: np.ndarray, labels: np.ndarray) -> Self:
        classes = np.unique(labels, return_inverse=True)[1]
        order = np.random.default_rng(0).permutation(len(classes))
        a_class = max(_GALLERY_ROWS // (classes.max() + 1), _MIN_A_CLASS)
        rows = order[Layout(classes[order]).places < a_class]
        own = {"x": unit_rows(features[rows]).astype(np.float16), "classes": classes[rows]}
        return cls(**own, **cls(**own)._rule.arrays(), revision=np.array(REVISION))

    @cached_property
    def _rule(self) -> Rule:
        given = self.arrays["x"].astype(np.float32), self.arrays["classes"], ModelTraits()
        if self.arrays.get("revision") == REVISION:
            return Rule.restore(*given, self.arrays, None)
        return Rule.fit(*given)

    def known(self, features: np.ndarray, _: np.ndarray, rate: float) -> np.ndarray:
        frozen = unit_rows(features[:, : self.arrays["x"].shape[1]])
        if isinstance(frozen, jax.core.Tracer):  # For an export, whose batch cannot be cut up.
            return self._rule.judge(frozen, rate)[1].known
        return self._rule.match(frozen, rate).known


class NearestCentre(NamedTuple):
    """Where each class lies among the features, and how near to one a known image must be."""

    whitening: np.ndarray  # (k, k)
    centres: np.ndarray  # (classes, k), whitened
    voids: np.ndarray  # (m, k), whitened: blank images and noise, which are of no class
    limits: np.ndarray  # the ratio of distances that passes at each of `_RATES`

    def distances(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From each row to the centres, and to the voids."""
        x, to = widened(features) @ self.whitening, np.vstack([self.centres, self.voids])
        squares = (x**2).sum(1)[:, None] - 2 * x @ to.T + np.sum(np.float64(to) ** 2, 1)
        every = squares.clip(1e-12) ** 0.5
        return every[:, : len(self.centres)], every[:, len(self.centres) :]

    def known(self, features: np.ndarray, answers: np.ndarray, rate: float) -> np.ndarray:
        """For each row, whether it is near enough to the class that it was given."""
        require_rate(rate)
        limit = np.interp(rate, [0, *_RATES], [0, *self.limits])
        return _distance_ratio(*self.distances(features), answers) < min(limit, _TIE)


def _distance_ratio(
    to_centres: np.ndarray, to_voids: np.ndarray, answers: np.ndarray
) -> np.ndarray:
    """The distance to the answer's class over that to the next: 1 for a tie, or far from both."""
    xp, chosen = namespace(to_centres), answers[:, None] == np.arange(to_centres.shape[1])
    own, other = (xp.where(each, to_centres, np.inf).min(1) for each in (chosen, ~chosen))
    return xp.where(own < to_voids.min(1, initial=np.inf), (own / other).clip(max=1), 1)


def spliced(data: Dataset) -> np.ndarray:
    """Images of no class: one class on one side of a line through the middle, another beyond."""
    rng, present = np.random.default_rng(0), np.flatnonzero(data.counts)
    classes = present[distinct(rng, np.full(_SPLICES, len(present)), 2).T]
    rows = data.row(classes, rng.integers(0, data.counts[classes]))
    needed, places = np.unique(rows, return_inverse=True)
    first, second = data.images[needed][places.reshape(rows.shape)]
    steps = np.linspace(-0.5, 0.5, first.shape[1])
    for image, other, angle in zip(first, second, rng.uniform(0, 2 * np.pi, _SPLICES), strict=True):
        across = np.add.outer(steps * np.sin(angle), steps * np.cos(angle))[..., None]
        image[:] = image + (np.float32(other) - image) * np.clip(10 * across + 0.5, 0, 1)
    return first


def _traced_noise(rng: np.random.Generator, style: Preprocessing, scale: int) -> np.ndarray:
    """Noise has centre lines everywhere. Tracing real noise would cost a slow import."""
    side = scale * style.size
    points = np.argwhere(rng.random((side, side)) < rng.uniform(0.15, 0.5)).T.astype(np.float32)
    draw = ink.as_strokes if style.framing == "strokes" else ink.as_digit
    lengths = np.full(points.shape[1], 1.3, np.float32)
    return draw(points - (side - 1) / 2, lengths, style.size)[..., None]


def void_images(style: Preprocessing) -> np.ndarray:
    """Blank images and noise, as the encoder would see them."""
    rng = np.random.default_rng(0)
    colours = np.linspace(0, 255, 16)[:, None].repeat(style.channels, 1)
    if style.channels == 3:
        colours = np.vstack([colours, 51 * np.indices((6, 6, 6)).reshape(3, -1).T])
    blanks = np.tile(colours.astype(np.uint8)[:, None, None], (1, style.size, style.size, 1))
    if style.redraws:
        return np.concatenate([blanks, [_traced_noise(rng, style, n) for n in (1, 1, 2, 4) * 4]])
    noise = [
        rng.integers(0, levels, (scale * style.size,) * 2 + depth, np.uint8) * (255 // (levels - 1))
        for scale in (1, 1, 2, 4)
        for levels in (2, 256)
        for depth in ((), (3,))
    ]
    return np.concatenate([blanks, images.prepare(noise, style.updated(white=None))])


def fit_nearest_centre(
    training: tuple[np.ndarray, np.ndarray],
    held_out: tuple[np.ndarray, np.ndarray],
    classes: int,
    splices: np.ndarray,
    voids: np.ndarray,
) -> NearestCentre:
    """From features with their labels, and the features of `spliced` and `void_images`.

    Two kinds of image stand in for strangers, and the stricter sets each limit. Held-out images
    with their own class taken away show look-alikes, which matter among many classes. Among few,
    training has pushed those far from every other class, and splices are the harder test.
    """
    features, labels = training
    whitening = mcr.within_class_whitening(features, labels, _SHRINKAGE)
    centres, counts = np.zeros((classes, len(whitening))), np.bincount(labels, minlength=classes)
    np.add.at(centres, labels, features @ whitening)
    centres = np.where(counts[:, None], centres / np.maximum(counts, 1)[:, None], 1e9)
    found = NearestCentre(whitening, centres, voids @ whitening, _RATES)

    features, labels = held_out
    to_centres, to_voids = found.distances(features)
    # A class may really look blank or noisy: its clearest members then lie nearest to a void.
    present = np.count_nonzero(counts)
    plain = _distance_ratio(to_centres, to_voids[:, :0], to_centres.argmin(1))
    claimed = (to_voids < to_centres.min(1)[:, None])[plain <= np.quantile(plain, _CLEAREST)]
    harmless = claimed.sum(0) <= max(_CLAIMED * len(labels) / present, 2)
    found, to_voids = found._replace(voids=found.voids[harmless]), to_voids[:, harmless]

    def quantiles(near: np.ndarray, void: np.ndarray, shares: np.ndarray) -> np.ndarray:
        return np.quantile(_distance_ratio(near, void, near.argmin(1)), shares)

    limits = quantiles(*found.distances(splices), _CAUTION * _RATES)
    # Splices can pass for members, as where classes differ in one small part. So the better the
    # classes are told apart, the fewer members may be turned away on the word of splices alone.
    accuracy = np.sum(to_centres.argmin(1) == labels) / (len(labels) + _UNSEEN_MISTAKES)
    skill = max(present * accuracy - 1, 0) / (present - 1)
    spared = _SPARED * np.minimum(_RATES / DEFAULT_FALSE_ACCEPT_RATE, 1) ** _SPARED_POWER * skill**2
    limits = np.maximum(limits, quantiles(to_centres, to_voids, spared) * (spared > _MIN_SPARED))
    # Room for the strangest members lets in look-alikes, which grow likelier with more classes.
    kept = _RATES / (_RATES + _LOOK_ALIKES * present**0.5)
    limits = np.minimum(limits, quantiles(to_centres, to_voids, kept) * (1 + _SLACK / len(labels)))
    if present > 2:
        to_centres[np.arange(len(labels)), labels] = np.inf
        limits = np.minimum(limits, quantiles(to_centres, to_voids, _CAUTION * _RATES))
    return NearestCentre(*(each.astype(np.float32) for each in found._replace(limits=limits)))
