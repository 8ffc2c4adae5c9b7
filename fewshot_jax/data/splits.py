"""Which images train, which validate and which test. No split depends on a run's seed."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.data.sources import Source
from fewshot_jax.errors import FewshotError

EVAL10 = (
    *("Atlantean", "Ge_ez", "Glagolitic", "Gurmukhi", "Kannada", "Malayalam", "Manipuri"),
    *("Old_Church_Slavonic_(Cyrillic)", "Tengwar", "Tibetan"),
)
_HELD_OUT_SHARE = 0.2
MAX_HELD_OUT = 10_000
_MIN_UNLABELLED, _UNLABELLED_HELD_OUT = 30, (5, 500)


class Split(NamedTuple):
    train: Dataset
    held_out: Dataset
    role: str  # "validation", or "test" for images that must steer nothing
    description: str
    validation: Dataset | None = None  # to steer training by, where `held_out` is a test split


def _shuffled_ranks(data: Dataset, seed: int) -> np.ndarray:
    """Each row's place in a shuffle of its class."""
    by_class = np.lexsort((np.random.default_rng(seed).random(len(data)), data.labels))
    labels, places = data.labels[by_class], np.empty(len(data), int)
    places[by_class] = np.arange(len(data)) - np.searchsorted(labels, labels)
    return places


def stratified(data: Dataset, count: int, seed: int = 0) -> np.ndarray:
    """A mask of `count` rows, in the classes' proportions, with at least one of every class."""
    shares = _shuffled_ranks(data, seed) / data.counts[data.labels]
    mask = np.zeros(len(data), bool)
    mask[np.argsort(shares, kind="stable")[:count]] = True
    return mask


def at_most(data: Dataset, count: int) -> Dataset:
    """About `count` different images, taken evenly from the classes, and at least two of each."""
    data = data.distinct()
    if len(data) <= count:
        return data
    return data.take(
        np.flatnonzero(_shuffled_ranks(data, 0) < max(2, count // len(data.class_names)))
    )


def _scorable(own: Dataset, train: Dataset, name: str) -> tuple[Dataset, str]:
    """The images of a test or validation split that can score a classifier of `train`.

    Their classes are numbered as in `train`. The text says what was left out.
    """
    numbers = {train.class_names[i]: i for i in np.flatnonzero(train.counts)}
    labels = np.array([numbers.get(each, -1) for each in own.class_names], np.int32)[own.labels]
    known = replace(own, labels=labels, class_names=train.class_names).where(labels >= 0)
    unseen, text = known.apart_from(train), ""
    if len(known) < len(own):
        example = own.class_names[own.labels[labels < 0][0]]
        text += (
            f"; {len(own) - len(known):,} {name} images are left out for having a class that "
            f"training lacks, such as {example}"
        )
    if len(unseen) < len(known):
        text += f"; {len(known) - len(unseen):,} {name} images are left out as training's copies"
    return unseen, text


def _held_out_images(data: Dataset, holdout: int, name: str) -> Split:
    """Hold out `holdout` images, or a fifth, from all classes. Copies follow their originals."""
    originals = data.originals()
    first = originals == np.arange(len(data))
    distinct = data.where(first)
    classes = int(np.count_nonzero(distinct.counts))
    spare = len(distinct) - classes
    count = holdout or max(1, min(round(_HELD_OUT_SHARE * len(distinct)), MAX_HELD_OUT, spare))
    if count > spare:
        raise FewshotError(
            f"{name} has {len(distinct)} different images of {classes} classes: too few to hold "
            f"out {count} and train on every class. With one image a class, use `fewshot enroll`."
        )
    kept = np.zeros(len(data), bool)
    kept[first] = stratified(distinct, len(distinct) - count)
    train, held_out = data.where(kept[originals]), data.where(~kept[originals])
    text = (
        f"{len(train):,} training images; {len(held_out):,} held out for validation, class by class"
    )
    if copies := len(data) - len(distinct):
        text += f"; {copies:,} copies stay with their originals"
    return Split(train, held_out, "validation", text)


def by_image(source: Source, preprocessing: Preprocessing, holdout: int, stream: bool) -> Split:
    """For classifiers: the data set's own splits, or images held out from every class."""
    data = source.load("train", preprocessing, stream)
    classes = int(np.count_nonzero(data.counts))
    if classes < 2:
        raise FewshotError(f"{source.name} has {classes} class; a classifier needs at least 2.")
    own: dict[str, Dataset] = {}
    left_out = ""
    for name in ("test", "validation"):
        if name in source.splits and not holdout:
            part, clause = _scorable(source.load(name, preprocessing, stream), data, name)
            part = part.apart_from(own["test"]) if own else part
            left_out += clause
            if len(part):
                own[name] = part
    if not own:
        split = _held_out_images(data, holdout, source.name)
        return split._replace(description=split.description + left_out)
    sizes = ", and ".join(f"its own {name} split has {len(part):,}" for name, part in own.items())
    role, text = next(iter(own)), f"{len(data):,} training images; {sizes}{left_out}"
    held_out = own.pop(role)
    return Split(data, held_out, role, text, own.get("validation"))


def omniglot_splits(evaluation: Dataset) -> dict[str, np.ndarray]:
    """Masks over the evaluation set's classes."""
    in_runs = np.isin(evaluation.alphabets or (), EVAL10)
    return {"validation": ~in_runs, "eval10": in_runs, "eval20": np.ones_like(in_runs)}


def _own_new_classes(
    source: Source, train: Dataset, preprocessing: Preprocessing
) -> Dataset | None:
    """The classes of a validation split that training lacks, as few-shot data sets have."""
    if "validation" not in source.splits:
        return None
    own = source.load("validation", preprocessing, stream=True).apart_from(train).distinct()
    trained = np.array(train.class_names)[train.counts > 0]
    new = (own.counts >= 2) & ~np.isin(own.class_names, trained)
    return own.only(new) if new.sum() >= 2 else None


def without_labels(
    source: Source,
    preprocessing: Preprocessing,
    stream: bool,
    jitter: Callable[[np.ndarray], np.ndarray],
) -> Split:
    """Each image as a class of its own. Those held out come twice, each time through `jitter`."""
    data = source.load("train", preprocessing, stream).distinct()
    why = source.unlabelled or "that was asked for"
    if len(data) < _MIN_UNLABELLED:
        raise FewshotError(
            f"{source.name} has {len(data)} different images, and training without labels needs "
            f"{_MIN_UNLABELLED} or more. It would be without labels because {why}."
        )
    count = int(np.clip(len(data) // 20, *_UNLABELLED_HELD_OUT))
    held = np.random.default_rng(0).permutation(len(data)) < count
    train, numbers = data.where(~held).images, np.arange(count).repeat(2)
    twice = jitter(data.images[np.flatnonzero(held)][numbers])
    text = (
        f"training without labels, because {why}. {len(train):,} images train; validation matches "
        f"two augmented copies of each of {count} others, which says nothing of any classes"
    )
    own = Dataset.named(train, np.arange(len(train)))
    return Split(own, Dataset.named(twice, numbers), "validation", text)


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
    whole, data = len(data), data.distinct()  # A copy as its own query would always be right.
    copies = f"; {whole - len(data):,} copies left out" if whole > len(data) else ""
    usable = np.flatnonzero(data.counts >= 2)
    if len(usable) >= 2 and (own := _own_new_classes(source, data, preprocessing)):
        text = (
            f"{len(usable)} training classes; its own validation split has "
            f"{len(own.class_names)} others{copies}"
        )
        return Split(data.only(data.counts >= 2), own, "validation", text)
    if len(usable) < 4:
        raise FewshotError(
            f"{source.name} has {len(usable)} classes of two or more images{copies}. One-shot "
            "training needs 4: two to train on, and two to validate on."
        )
    chosen = np.random.default_rng(0).permutation(usable)
    classes = np.arange(len(data.class_names))
    held = np.isin(classes, chosen[: max(2, round(_HELD_OUT_SHARE * len(usable)))])
    train, held_out = data.only(np.isin(classes, usable) & ~held), data.only(held)
    text = f"{len(train.class_names)} training classes; {held.sum()} others held out for validation"
    if single := [data.class_names[i] for i in np.flatnonzero(data.counts == 1)]:
        text += f"; {len(single)} left out for having one image, such as {single[0]}"
    return Split(train, held_out, "validation", text + copies)
