"""Whether an image is of any class that a classifier knows, judged without seeing other classes."""

from typing import NamedTuple

import numpy as np

from fewshot_jax import mcr
from fewshot_jax._runtime.arrays import namespace, widened
from fewshot_jax.data import images
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.images import ink
from fewshot_jax.data.samplers import distinct
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.evaluation.calibration import require_rate

_RATES = np.geomspace(1e-3, 1, 61)
# Real strangers pass somewhat more often than their stand-ins.
_CAUTION = 0.6
_SPLICES = 1000
_LOOK_ALIKES = 0.0015  # At a rate of 5%, it keeps 91% of members of 10 classes, and 77% of 100.
_TIE = 0.999


class Neighbourhoods(NamedTuple):
    """Where each class lies among the features, and how near to one a known image must be."""

    whitening: np.ndarray  # (k, k)
    centres: np.ndarray  # (classes, k), whitened
    voids: np.ndarray  # (m, k), whitened: blank images and noise
    limits: np.ndarray  # the strangeness that passes at each of `_RATES`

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
        return _strangeness(*self.distances(features), answers) < min(limit, _TIE)


def _strangeness(to_centres: np.ndarray, to_voids: np.ndarray, answers: np.ndarray) -> np.ndarray:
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


def fit(
    training: tuple[np.ndarray, np.ndarray],
    held_out: tuple[np.ndarray, np.ndarray],
    classes: int,
    splices: np.ndarray,
    voids: np.ndarray,
) -> Neighbourhoods:
    """From features with their labels, and the features of `spliced` and `void_images`.

    Two kinds of image stand in for strangers, and the stricter sets each limit. Held-out images
    with their own class taken away show look-alikes, which matter among many classes. Among few,
    training has pushed those far from every other class, and splices are the harder test.
    """
    features, labels = training
    whitening = mcr.within_class_whitening(features, labels, 0.9)
    centres, counts = np.zeros((classes, len(whitening))), np.bincount(labels, minlength=classes)
    np.add.at(centres, labels, features @ whitening)
    centres = np.where(counts[:, None], centres / np.maximum(counts, 1)[:, None], 1e9)
    found = Neighbourhoods(whitening, centres, voids @ whitening, _RATES)

    features, labels = held_out
    to_centres, to_voids = found.distances(features)
    # A class may really look blank or noisy: its clearest members then lie nearest to a void.
    present = np.count_nonzero(counts)
    plain = _strangeness(to_centres, to_voids[:, :0], to_centres.argmin(1))
    claimed = (to_voids < to_centres.min(1)[:, None])[plain <= np.quantile(plain, 0.75)]
    harmless = claimed.sum(0) <= max(0.5 * len(labels) / present, 2)
    found, to_voids = found._replace(voids=found.voids[harmless]), to_voids[:, harmless]

    def quantiles(near: np.ndarray, void: np.ndarray, shares: np.ndarray) -> np.ndarray:
        return np.quantile(_strangeness(near, void, near.argmin(1)), shares)

    limits = quantiles(*found.distances(splices), _CAUTION * _RATES)
    # Splices can pass for members, as where classes differ in one small part. So the better the
    # classes are told apart, the fewer members may be turned away on the word of splices alone.
    accuracy = np.sum(to_centres.argmin(1) == labels) / (len(labels) + 0.4)
    skill = max(present * accuracy - 1, 0) / (present - 1)
    spared = 0.88 * np.minimum(20 * _RATES, 1) ** 0.3 * skill**2
    limits = np.maximum(limits, quantiles(to_centres, to_voids, spared) * (spared > 0.25))
    # Room for the strangest members lets in look-alikes, which grow likelier with more classes.
    # A few held-out images understate how strange members get, so they earn some slack.
    kept = _RATES / (_RATES + _LOOK_ALIKES * present**0.5)
    limits = np.minimum(limits, quantiles(to_centres, to_voids, kept) * (1 + 3 / len(labels)))
    if present > 2:
        to_centres[np.arange(len(labels)), labels] = np.inf
        limits = np.minimum(limits, quantiles(to_centres, to_voids, _CAUTION * _RATES))
    return Neighbourhoods(*(each.astype(np.float32) for each in found._replace(limits=limits)))
