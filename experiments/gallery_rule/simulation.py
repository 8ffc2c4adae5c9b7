"""Galleries as users make them, with what the rule's network would be told of each query.

The shares and ranges here are guesses at what users do.
"""

from typing import NamedTuple

import numpy as np

from experiments.gallery_grid import Pool
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.evaluation import verification
from fewshot_jax.open_set import measuring
from fewshot_jax.open_set.confidence import RANKS
from fewshot_jax.open_set.rule import ModelTraits

Random = np.random.Generator
# Each gallery is asked about this many members, strangers like its classes, and other strangers.
MEMBERS, ALIKE, UNLIKE = 28, 28, 8
_MAX_EXAMPLES, _ROUNDS_IF_LARGE = 6000, 5


class Episode(NamedTuple):
    """One gallery and its queries, which are in the order members, alike, unlike."""

    summary: np.ndarray  # (inputs,)
    inputs: np.ndarray  # (queries, inputs)
    gaps: np.ndarray  # (queries, RANKS)
    truth: np.ndarray  # (queries,) the rank of the right class, or RANKS for none of those


def log_uniform(rng: Random, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def unit(x: np.ndarray) -> np.ndarray:
    return (x / np.linalg.norm(x, axis=-1, keepdims=True).clip(1e-12)).astype(np.float32)


def clusters(rng: Random, classes: int) -> Pool:
    """Synthetic vectors of any width, from hopeless to trivial.

    A third are plain Gaussian clusters. The others have families of classes, directions that
    matter more than others, and classes and examples that are looser than others.
    """
    width, each = int(log_uniform(rng, 6, 512)), 20 if classes > 200 else 70
    rough = rng.random() > 1 / 3
    labels = np.arange(classes).repeat(each)
    families = np.arange(classes) % (max(classes // 25, 2) if rough else 1)

    def spread(count: int) -> np.ndarray:
        scales = np.arange(1, width + 1) ** -(rng.uniform(0, 0.8) * rough)
        scales = unit(rng.permutation(scales) if rng.random() < 0.5 else scales)
        return scales * rng.standard_normal((count, width), np.float32)

    def looseness(count: int) -> np.ndarray:
        return np.exp(rng.normal(0, rng.uniform(0, 0.25) * rough, (count, 1)), dtype=np.float32)

    centres = spread(classes) + rng.uniform(0, 1) * rough * spread(classes)[families]
    # A wider space tells classes apart through more noise.
    noise = log_uniform(rng, 0.08, 0.65) * width**0.25 * (0.2 if rng.random() < 0.1 else 1)
    scales = noise * looseness(classes)[labels] * looseness(len(labels))
    x = centres[labels] + scales * spread(len(labels))
    groups = [np.flatnonzero(families == each) for each in np.unique(families)]
    x = unit(x)
    return Pool(x, Dataset.named(x, labels), groups, ModelTraits())


def other_encoder(rng: Random, pool: Pool) -> Pool:
    """The same classes as plain vectors from some other model: narrower, noisier or off centre."""
    x = pool.embeddings
    width = min(int(log_uniform(rng, 16, 3000)), x.shape[1], 1024)
    # Neighbouring columns, as one view of a drawing or a photograph's class token would be.
    start = rng.integers(x.shape[1] - width + 1) * rng.integers(2)
    x = unit(x[:, start : start + width])
    if rng.random() < 0.25:
        x = unit(x * unit(np.arange(1, width + 1) ** -rng.uniform(0, 0.7)))
    if rng.random() < 0.2:
        x = unit(x + rng.uniform(0, 0.7) * unit(rng.standard_normal(x.shape, np.float32)))
    if rng.random() < 0.25:
        x = unit(x - x.mean(0))
    if rng.random() < 0.15:  # as after a ReLU
        x = unit(x.clip(0) + 1e-6)
    if rng.random() < 0.4:
        x = unit(x + log_uniform(rng, 0.3, 8) * unit(rng.standard_normal(width)))
    return pool._replace(embeddings=x, traits=ModelTraits(), crops=None)


def _l1(queries: np.ndarray, support: np.ndarray) -> np.ndarray:
    from scipy.spatial.distance import cdist

    pairs = zip(queries, support, strict=True)
    return -np.array([cdist(*pair, "cityblock") for pair in pairs], np.float32)


def _l2(queries: np.ndarray, support: np.ndarray) -> np.ndarray:
    squares = np.vecdot(queries, queries)[..., None] + np.vecdot(support, support)[:, None]
    return 2 * _cosine(queries, support) - squares


def _cosine(queries: np.ndarray, support: np.ndarray) -> np.ndarray:
    return queries @ support.mT


def own_model(rng: Random, pool: Pool, with_heads: bool = True) -> Pool:
    """As a model that a user trained: calibrated on a few classes, and perhaps with a head."""
    heads = [None, None, None, _l2, _l1] if pool.embeddings.shape[1] <= 128 else [None] * 4 + [_l2]
    head = heads[rng.integers(len(heads))] if with_heads else None
    held_out = rng.permutation(len(pool.data.class_names))[: int(log_uniform(rng, 4, 60))]
    rows = np.concatenate([_rows(rng, pool, each)[0][:6] for each in held_out.tolist()])
    x = pool.embeddings[rows]
    found = verification.calibrate(head or _cosine, x, Dataset.named(x, pool.data.labels[rows]))
    return pool._replace(
        traits=pool.traits._replace(calibration=found, head=head, pretrained=False)
    )


def _classes(rng: Random, pool: Pool, large: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The classes to enrol, the strangers from their groups, and all other strangers."""
    every = np.concatenate(pool.groups)
    mixed = large or rng.random() < 0.25
    source = every if mixed else pool.groups[int(rng.integers(len(pool.groups)))]
    most = len(source) - max(len(source) // 5, 2)
    if large:
        count = int(log_uniform(rng, min(30, most), most))
    else:
        count = 1 if rng.random() < 0.18 else int(log_uniform(rng, 2, min(most, 40) + 1))
    enrolled = rng.permutation(source)[:count]
    related = np.concatenate([each for each in pool.groups if np.isin(each, enrolled).any()])
    alike, unlike = np.setdiff1d(related, enrolled), np.setdiff1d(every, related)
    alike = alike if len(alike) else unlike
    return enrolled, alike, unlike if len(unlike) else alike


def _rows(rng: Random, pool: Pool, number: int) -> tuple[np.ndarray, np.ndarray]:
    """A class's rows in random order: those that may be examples, and those that may be queries."""
    rows = pool.data.row(np.array(number), rng.permutation(pool.data.counts[number]))
    if pool.asked is not None and pool.asked[rows].any():
        return rows[~pool.asked[rows]], rows[pool.asked[rows]]
    return rows[5:], rows[:5]


def _examples(
    rng: Random, pool: Pool, offered: list[np.ndarray], numbers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Rows to enrol and their class numbers, class by class, from the rows on offer for each."""
    shots = np.full(len(offered), 1 if rng.random() < 0.33 else int(log_uniform(rng, 2, 24)))
    if rng.random() < 0.2:  # Uneven classes.
        shots = np.exp(rng.uniform(0, np.log(log_uniform(rng, 3, 60)), len(shots))).astype(int)
    shots = shots.clip(1, max(_MAX_EXAMPLES // len(shots), 1))
    if rng.random() < 0.1:  # One sitting: examples resemble each other more than later queries.
        vectors = [pool.embeddings[rows] for rows in offered]
        orders = [np.argsort(-x @ x[0]) for x in vectors]
        offered = list(map(np.take, offered, orders, strict=True))
    taken = [rows[:count] for rows, count in zip(offered, shots, strict=True)]
    classes = numbers.repeat([len(rows) for rows in taken])
    if rng.random() < 0.12:  # A few misfiled examples. Each class keeps its first.
        misfiled = rng.random(len(classes)) < rng.uniform(0, 0.1)
        misfiled &= np.diff(classes, prepend=-1) == 0
        classes[misfiled] = rng.choice(numbers, misfiled.sum())
    return np.concatenate(taken)[np.argsort(classes, kind="stable")], np.sort(classes)


def episodes(rng: Random, pool: Pool, large: bool = False) -> list[Episode]:
    """A random gallery from the pool. A large one is costly to fit, and is asked several times."""
    x = pool.embeddings
    enrolled, alike, unlike = _classes(rng, pool, large)
    offered, asked = zip(*(_rows(rng, pool, each) for each in enrolled), strict=True)
    numbers = np.arange(len(enrolled))
    if rng.random() < 0.06:  # Classes of two looks.
        numbers //= 2
    rows, classes = _examples(rng, pool, list(offered), numbers)

    def members(count: int) -> tuple[np.ndarray, np.ndarray]:
        places = rng.integers(len(enrolled), size=count)
        return np.array([rng.choice(asked[place]) for place in places]), numbers[places]

    def strangers(among: np.ndarray, count: int) -> np.ndarray:
        return np.array([_rows(rng, pool, each)[1][0] for each in rng.choice(among, count)])

    others = None
    if rng.random() < 0.18:  # `calibrate`, with strangers that may be unlike those to come.
        among = rng.permutation(unlike if rng.random() < 0.3 else alike)
        among = among[: int(log_uniform(rng, 2, 60))]
        shown = np.unique(strangers(among, int(log_uniform(rng, 4, 120))))
        labelled = rng.random() < 0.5
        labels = np.where(labelled, len(enrolled) + pool.data.labels[shown], -1)
        if rng.random() < 0.3:  # Some are of enrolled classes.
            more, their_classes = members(int(log_uniform(rng, 2, 30)))
            shown, labels = np.concatenate([shown, more]), np.concatenate([labels, their_classes])
        others = x[shown], labels
    rule = measuring.fitted(x, pool.crops, rows, classes, pool.traits, others)

    def ask() -> Episode:
        own, truth = members(MEMBERS)
        queries = x[np.concatenate([own, strangers(alike, ALIKE), strangers(unlike, UNLIKE)])]
        if rng.random() < 0.3:  # One query is all but a copy of an example.
            row, share = rng.integers(len(rows)), log_uniform(rng, 0.02, 0.7)
            queries[0], truth[0] = unit(x[rows[row]] + share * queries[0]), classes[row]
        scores = rule.scorer.class_scores(rule.scorer.similarities(queries[:MEMBERS]))
        ranks = np.full(len(queries), RANKS)
        ranks[:MEMBERS] = (scores > scores[np.arange(MEMBERS), truth, None]).sum(1).clip(max=RANKS)
        return Episode(np.concatenate(rule.summary), *rule.evidence(queries), ranks)

    return [ask() for _ in range(_ROUNDS_IF_LARGE if large else 1)]


def of_other_models(rng: Random, pool: Pool, models: int, large: bool = False) -> list[Episode]:
    """A few galleries from each of several altered copies of the pool."""
    found = []
    for _ in range(models):
        altered = other_encoder(rng, pool)
        if rng.random() < 0.35:
            altered = own_model(rng, altered)
        for _ in range(2 if large else 8):
            found += episodes(rng, altered, large)
    return found


def stacked(found: list[Episode]) -> Episode:
    """With one more leading axis on each field."""
    return Episode(*map(np.stack, zip(*found, strict=True)))
