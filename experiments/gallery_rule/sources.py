"""The embeddings that galleries are simulated from, and how many galleries come from each."""

from functools import cache

import numpy as np

from experiments.gallery_grid import Pool
from experiments.gallery_rule import simulation
from experiments.gallery_rule.simulation import Episode, episodes, of_other_models
from experiments.photos import prior, samples
from fewshot_jax import load_model
from fewshot_jax.data import splits
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.sources import open_source
from fewshot_jax.open_set.rule import ModelTraits

_DIGITS, _VIEWS = 800, 8


def _several(rng: simulation.Random, pool: Pool, count: int, large: bool = False) -> list[Episode]:
    return [each for _ in range(count) for each in episodes(rng, pool, large)]


@cache
def _letters() -> Pool:
    """Omniglot's validation alphabets. `eval10` has no part in the fit."""
    model = load_model()
    data = open_source("omniglot").load("evaluation", model.preprocessing)
    data = data.only(splits.omniglot_splits(data)["validation"])
    groups = list(data.alphabet_classes.values())
    return Pool(model.embed_prepared(data.images), data, groups, ModelTraits.of(model))


def _more_letters(rng: simulation.Random, turns: int, copies: int) -> Pool:
    """Turning a drawing reorders the views in its embedding, which gives a class that is like it.

    Shuffling all the features gives one that is not.
    """
    pool = _letters()
    count, width = len(pool.data.class_names), pool.embeddings.shape[1]
    shuffles = [np.arange(width), *(rng.permutation(width) for _ in range(copies - 1))]
    views = [np.roll(np.arange(width), turn * width // _VIEWS) for turn in range(turns)]
    orders = [view[shuffle] for shuffle in shuffles for view in views]
    x = np.concatenate([pool.embeddings.take(order, 1) for order in orders])
    firsts = count * np.arange(len(orders))
    labels = np.add.outer(firsts, pool.data.labels).ravel()
    groups = [first + group for first in firsts for group in pool.groups]
    return Pool(x, Dataset.named(x, labels), groups, pool.traits)


@cache
def letters() -> list[Episode]:
    rng = np.random.default_rng(0)
    return _several(rng, _letters(), 1200) + of_other_models(rng, _letters(), 190)


@cache
def many_letters() -> list[Episode]:
    rng, found = np.random.default_rng(2), []
    for turns, copies in ((1, 1), (2, 1), (3, 2), (2, 3)):
        pool = _more_letters(rng, turns, copies)
        found += _several(rng, pool, 60, large=True) + of_other_models(rng, pool, 9, large=True)
    return found


@cache
def digits() -> list[Episode]:
    """MNIST's training digits, on which the shipped encoder's calibration is wrong."""
    rng, model = np.random.default_rng(3), load_model()
    data = open_source("mnist").load("train", model.preprocessing, stream=True)
    data = data.take(np.arange(_DIGITS))
    pool = Pool(model.embed_prepared(data.images), data, [np.arange(10)], ModelTraits.of(model))
    return _several(rng, pool, 120) + of_other_models(rng, pool, 25)


@cache
def synthetic() -> list[Episode]:
    rng, found = np.random.default_rng(1), []
    for number in range(160):
        large = number % 6 == 0
        classes = int(simulation.log_uniform(rng, 100, 2500)) if large else 60
        pool = simulation.clusters(rng, classes)
        if rng.random() < 0.4:
            found += of_other_models(rng, pool, 1, large)
        else:
            found += _several(rng, pool, 2 if large else 8, large)
    return found


def photograph_pool(*names: str) -> Pool:
    """Each set is a group of classes. The metric's prior has not seen the first."""
    sets = [samples.embedded(name, crops=True) for name in names]
    x, crops, asked = (
        np.concatenate([each[key] for each in sets]) for key in ("x", "crops", "asked")
    )
    labels = [f"{place}/{label}" for place, each in enumerate(sets) for label in each["labels"]]
    data = Dataset.named(x, labels)
    places = np.array([int(name.partition("/")[0]) for name in data.class_names])
    groups = [np.flatnonzero(places == place) for place in range(len(sets))]
    traits = ModelTraits(pretrained=True, prior=prior.fitted(without=names[0]))
    return Pool(x, data, groups, traits, asked if asked.any() else None, crops)


@cache
def photographs(name: str) -> list[Episode]:
    rng, pool = np.random.default_rng(list(name.encode())), photograph_pool(name)
    found = _several(rng, pool, 330) + of_other_models(rng, pool, 45)
    # Galleries of earlier formats have no prior, and an adapted backbone has a calibration.
    found += _several(rng, pool._replace(traits=ModelTraits(pretrained=True)), 30)
    for _ in range(6):
        found += _several(rng, simulation.own_model(rng, pool, with_heads=False), 5)
    return found


@cache
def mixed_photographs(first: str, second: str) -> list[Episode]:
    """Strangers that are unlike the gallery, and galleries of unlike things."""
    rng = np.random.default_rng(list((first + second).encode()))
    return _several(rng, photograph_pool(first, second), 12)


def real(without: str | None = None) -> list[Episode]:
    """All that do not come from synthetic vectors, or from one set of photographs."""
    names = [name for name in samples.NAMES if name != without]
    found = letters() + many_letters() + digits()
    found += [each for name in names for each in photographs(name)]
    pairs = [(first, second) for first in names for second in names if first != second]
    return found + [each for pair in pairs for each in mixed_photographs(*pair)]
