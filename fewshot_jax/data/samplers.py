"""Batch samplers: pure functions of the seed and the step, so a run's position is its step."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fewshot_jax._runtime.terminal import log
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.errors import FewshotError


class Batch(NamedTuple):
    """A description of one global batch: an integer a row in each field."""

    rows: Any
    labels: Any
    weights: Any  # 0 for padding
    seeds: Any  # of the row's augmentation and dropout; 0 leaves the image as it is
    orientations: Any  # which of the eight rotations and mirror images
    step: Any = None  # The loop fills this in, for a loss that asks for it.


Sampler = Callable[[int], Batch]
_FLAGS = "--batch-size", "--examples"


def _seeds(rng: np.random.Generator, count: int) -> np.ndarray:
    return rng.integers(1, 2**31, count)


def distinct(rng: np.random.Generator, sizes: np.ndarray, count: int) -> np.ndarray:
    """For each of `sizes`, `count` different numbers below it, in random order (Floyd's method)."""
    chosen = np.empty((*sizes.shape, count), np.int64)
    for place in range(count):
        top = sizes - count + place
        draw = rng.integers(0, top + 1)
        taken = (chosen[..., :place] == draw[..., None]).any(-1)
        chosen[..., place] = np.where(taken, top, draw)
    return rng.permuted(chosen, axis=-1)


def _shuffled(count: int, size: int, seed: int) -> Callable[[int], tuple[np.ndarray, np.ndarray]]:
    """A step's items and their weights, in epochs whose last batch is padded."""
    steps_an_epoch = -(-count // size)

    @functools.lru_cache(2)
    def order(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, 1, epoch]).permutation(count)

    def items(step: int) -> tuple[np.ndarray, np.ndarray]:
        epoch, batch = divmod(step, steps_an_epoch)
        places = batch * size + np.arange(size)
        return order(epoch)[places % count], places < count

    return items


def epochs(data: Dataset, batch_size: int, seed: int) -> Sampler:
    """Every image once an epoch."""
    items = _shuffled(len(data), batch_size, seed)

    def sample(step: int) -> Batch:
        rows, weights = items(step)
        seeds = _seeds(np.random.default_rng([seed, 2, step]), batch_size)
        return Batch(rows, data.labels[rows], weights, seeds, np.zeros_like(rows))

    return sample


def described(choose: Callable[[int], Any], count: int, batch_size: int, seed: int) -> Sampler:
    """From a function that gives a step's row numbers, or already its whole `Batch`."""

    def sample(step: int) -> Batch:
        if isinstance(rows := choose(step), Batch):
            return rows
        rows = np.asarray(rows)
        if (
            rows.shape != (batch_size,)
            or rows.dtype.kind not in "iu"
            or not 0 <= rows.min() <= rows.max() < count
        ):
            raise FewshotError(f"`sampler` must give {batch_size} row numbers below {count}.")
        seeds = _seeds(np.random.default_rng([seed, 2, step]), batch_size)
        return Batch(rows, 0 * rows, np.ones_like(rows), seeds, 0 * rows)

    return sample


def full_batches(count: int, batch_size: int, seed: int) -> Sampler:
    """Epochs whose last batch is filled from their first, for a loss that takes no weights."""
    items = _shuffled(count, batch_size, seed)
    return described(lambda step: items(step)[0], count, batch_size, seed)


def augmented_copies(count: int, batch_size: int, examples: int, seed: int) -> Sampler:
    """Epochs in which each image is a class of `examples` copies, laid out as in `classes`."""
    items = _shuffled(count, _classes_a_batch(batch_size, examples), seed)
    choose = described(lambda step: np.tile(items(step)[0], examples), count, batch_size, seed)

    def sample(step: int) -> Batch:
        batch = choose(step)
        return batch._replace(labels=batch.rows)

    return sample


def _classes_a_batch(batch_size: int, examples: int, names: tuple[str, str] = _FLAGS) -> int:
    if batch_size % examples or batch_size < 2 * examples:
        raise FewshotError(
            f"{names[0]} {batch_size} must be a multiple of {names[1]} {examples}, "
            "and hold at least two classes."
        )
    return batch_size // examples


def _large_enough(data: Dataset, examples: int, name: str) -> np.ndarray:
    """For each class, whether it has `examples` rows. The others are counted in a warning."""
    large = data.counts >= examples
    if len(small := np.flatnonzero(~large)):
        found = (
            f"{len(small):,} of {len(large):,} classes, such as {data.class_names[small[0]]}, "
            f"have too few examples for {name} {examples}"
        )
        if large.sum() < 2:
            raise FewshotError(f"{found}, and training needs two classes.")
        log.warning(f"{found}, and are left out of training.")
    return large


def _shared_out(rng: np.random.Generator, sizes: np.ndarray, places: int, each: int) -> np.ndarray:
    """As `distinct`, for classes of these `sizes` that take turns to fill more `places`.

    No member of a class is drawn twice until all of them have been drawn.
    """
    members = np.empty((places, each), np.int64)
    for number, size in enumerate(sizes):
        own = members[number :: len(sizes)]
        own[:] = np.resize(rng.choice(size, min(size, own.size), replace=False), own.shape)
    return members


def classes(
    data: Dataset,
    batch_size: int,
    examples: int,
    orientations: int,
    alphabets: int,
    seed: int,
    names: tuple[str, str] = _FLAGS,
) -> Sampler:
    """`examples` images of each of several classes, in `examples` blocks of the same class order.

    Classes with fewer images are left out. Where there are too few classes to fill the batch, they
    repeat, under the same label and with other images if they have enough.
    `names` are what the user calls `batch_size` and `examples`.
    """
    count = _classes_a_batch(batch_size, examples, names)
    large = _large_enough(data, examples, names[1])
    groups = list(data.alphabet_classes.values()) if alphabets else []
    groups = groups or [np.arange(len(data.class_names))]
    groups = [group[large[group]] for group in groups if large[group].any()]
    pools = [group * orientations + turn for group in groups for turn in range(orientations)]
    everything = np.concatenate(pools)
    chances = np.array([len(pool) for pool in pools]) / len(everything)

    def sample(step: int) -> Batch:
        rng = np.random.default_rng([seed, 2, step])
        pool = everything
        if alphabets and data.alphabets:
            picked = rng.choice(len(pools), min(alphabets, len(pools)), replace=False, p=chances)
            pool = np.concatenate([pools[i] for i in picked])
        chosen = rng.choice(pool, min(count, len(pool)), replace=False)
        labels, sizes = np.resize(chosen, count), data.counts[chosen // orientations]
        if len(chosen) == count:
            members = distinct(rng, sizes, examples)
        else:
            members = _shared_out(rng, sizes, count, examples)
        rows = data.row(labels // orientations, members.T).ravel()
        labels = np.tile(labels, examples)
        seeds = _seeds(rng, batch_size)
        return Batch(rows, labels, np.ones_like(rows), seeds, labels % orientations)

    return sample


def _same_class_pairs(data: Dataset, rng: np.random.Generator, count: int | None) -> np.ndarray:
    """`count` different unordered pairs of classmates; by default all, up to a million."""
    each = data.counts * (data.counts - 1) // 2
    ends = np.cumsum(each)
    count = count or min(int(ends[-1]), 1_000_000)
    if count > ends[-1]:
        raise FewshotError(f"--pairs needs {count:,} same-class pairs; there are {ends[-1]:,}.")
    numbers = rng.choice(ends[-1], count, replace=False)
    labels = np.searchsorted(ends, numbers, side="right")
    numbers -= (ends - each)[labels]
    later = ((1 + np.sqrt(1 + 8 * numbers)) // 2).astype(int)
    return data.row(labels, np.stack([numbers - later * (later - 1) // 2, later]))


def pairs(
    data: Dataset,
    batch_size: int,
    count: int | None,
    copies: int | None,
    orientations: int,
    seed: int,
) -> Sampler:
    """Epochs over a fixed set of pairs, half of them of one class. Row i pairs with i + n/2."""
    if batch_size % 4:
        raise FewshotError(f"--batch-size {batch_size} must be a multiple of 4 for balanced pairs.")
    rng = np.random.default_rng([seed, 0])
    same = _same_class_pairs(data, rng, count // 2 if count else None)
    labels = distinct(rng, np.full(same.shape[1], len(data.class_names)), 2).T
    table = np.stack([same, data.row(labels, rng.integers(0, data.counts[labels]))], 1)
    versions = 1 + (copies or 0)
    items = _shuffled(same.shape[1] * versions, batch_size // 4, seed)

    def sample(step: int) -> Batch:
        rng = np.random.default_rng([seed, 2, step])
        numbers, weights = items(step)
        rows = table[..., numbers // versions].ravel()
        seeds = _seeds(rng, batch_size)
        if copies is not None:
            fixed = (4 * numbers + np.arange(4)[:, None] + seed) % (2**31 - 1) + 1
            seeds = np.where(numbers % versions, fixed, 0).ravel()
        turns = np.tile(rng.integers(0, orientations, batch_size // 2), 2)
        return Batch(rows, data.labels[rows], np.tile(weights, 4), seeds, turns)

    return sample
