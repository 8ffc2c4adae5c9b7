"""Which images train, which validate and which test. No split depends on a run's seed."""

from typing import NamedTuple

import numpy as np

from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.sources import Source
from fewshot_jax.errors import FewshotError
from fewshot_jax.settings import Preprocessing

EVAL10 = (
    *("Atlantean", "Ge_ez", "Glagolitic", "Gurmukhi", "Kannada", "Malayalam", "Manipuri"),
    *("Old_Church_Slavonic_(Cyrillic)", "Tengwar", "Tibetan"),
)
_HELD_OUT_SHARE = 0.2
MAX_HELD_OUT = 10_000


class Split(NamedTuple):
    train: Dataset
    held_out: Dataset
    role: str  # "validation", or "test" for images that must steer nothing
    description: str


def _places(data: Dataset, seed: int) -> np.ndarray:
    """Each row's place in a shuffle of its class."""
    by_class = np.lexsort((np.random.default_rng(seed).random(len(data)), data.labels))
    labels, places = data.labels[by_class], np.empty(len(data), int)
    places[by_class] = np.arange(len(data)) - np.searchsorted(labels, labels)
    return places


def stratified(data: Dataset, count: int, seed: int = 0) -> np.ndarray:
    """A mask of `count` rows, in the classes' proportions, with at least one of every class."""
    shares = _places(data, seed) / data.counts[data.labels]
    mask = np.zeros(len(data), bool)
    mask[np.argsort(shares, kind="stable")[:count]] = True
    return mask


def at_most(data: Dataset, count: int) -> Dataset:
    """About `count` images, taken evenly from the classes, and at least two of each."""
    if len(data) <= count:
        return data
    return data.take(np.flatnonzero(_places(data, 0) < max(2, count // len(data.class_names))))


def by_image(source: Source, preprocessing: Preprocessing, holdout: int, stream: bool) -> Split:
    """For classifiers: the data set's own test split, or images held out from every class."""
    data = source.load("train", preprocessing, stream)
    classes = int(np.count_nonzero(data.counts))
    if classes < 2:
        raise FewshotError(f"{source.name} has {classes} class; a classifier needs at least 2.")
    own = next((name for name in ("test", "validation") if name in source.splits), None)
    if own and not holdout:
        held_out = source.load(own, preprocessing, stream)
        text = f"{len(data):,} training images; its own {own} split has {len(held_out):,}"
        return Split(data, held_out, own, text)
    spare = len(data) - classes
    count = holdout or max(1, min(round(_HELD_OUT_SHARE * len(data)), MAX_HELD_OUT, spare))
    if count > spare:
        raise FewshotError(
            f"{source.name} has {len(data)} images of {classes} classes: too few to hold out "
            f"{count} and train on every class. With one image a class, use `fewshot enroll`."
        )
    kept = stratified(data, len(data) - count)
    text = f"{kept.sum():,} training images; {count:,} held out for validation, class by class"
    train, held_out = data.take(np.flatnonzero(kept)), data.take(np.flatnonzero(~kept))
    return Split(train, held_out, "validation", text)


def omniglot_splits(evaluation: Dataset) -> dict[str, np.ndarray]:
    """Masks over the evaluation set's classes."""
    in_runs = np.isin(evaluation.alphabets or (), EVAL10)
    return {"validation": ~in_runs, "eval10": in_runs, "eval20": np.ones_like(in_runs)}


def by_class(source: Source, preprocessing: Preprocessing, stream: bool) -> Split:
    """For one-shot encoders: validation on classes that training never sees."""
    data = source.load("train", preprocessing, stream)
    if source.is_omniglot:
        evaluation = source.load("evaluation", preprocessing)
        held_out = evaluation.only(omniglot_splits(evaluation)["validation"])
        text = (
            f"{len(data.class_names)} characters of {len(data.alphabet_classes)} background "
            f"alphabets; validation on {len(held_out.alphabet_classes)} other alphabets"
        )
        return Split(data, held_out, "validation", text)
    usable = np.flatnonzero(data.counts >= 2)
    if len(usable) < 4:
        raise FewshotError(
            f"{source.name} has {len(usable)} classes of two or more images. One-shot training "
            "needs 4: two to train on, and two to validate on."
        )
    chosen = np.random.default_rng(0).permutation(usable)
    classes = np.arange(len(data.class_names))
    held = np.isin(classes, chosen[: max(2, round(_HELD_OUT_SHARE * len(usable)))])
    train, held_out = data.only(np.isin(classes, usable) & ~held), data.only(held)
    text = f"{len(train.class_names)} training classes; {held.sum()} others held out for validation"
    if single := [data.class_names[i] for i in np.flatnonzero(data.counts == 1)]:
        text += f"; {len(single)} left out for having one image, such as {single[0]}"
    return Split(train, held_out, "validation", text)
