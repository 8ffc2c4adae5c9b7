"""Galleries as users make them, with what the rule's network would be told of each query."""

from typing import NamedTuple

import numpy as np

from experiments.gallery_grid import Pool
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.evaluation import verification
from fewshot_jax.open_set import confidence, measuring
from fewshot_jax.open_set.rule import ModelTraits, Rule

Random = np.random.Generator
# Each gallery is asked about this many members, strangers like its classes, and other strangers.
MEMBERS, ALIKE, UNLIKE = 28, 28, 8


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


def own_model(rng: Random, pool: Pool) -> Pool:
    """As a model that a user trained: calibrated on a few classes, and perhaps with a head."""
    heads = [None, None, None, _l2, _l1] if pool.embeddings.shape[1] <= 128 else [None] * 4 + [_l2]
    head = heads[rng.integers(len(heads))]
    held_out = rng.permutation(len(pool.data.class_names))[: int(log_uniform(rng, 4, 60))]
    rows = np.concatenate([_rows(rng, pool, each)[0][:6] for each in held_out])
    x = pool.embeddings[rows]
    found = verification.calibrate(head or _cosine, x, Dataset.named(x, pool.data.labels[rows]))
    return pool._replace(traits=ModelTraits(found, head))


def _classes(rng: Random, pool: Pool, large: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The classes to enrol, the strangers from their groups, and all other strangers."""
    every = np.concatenate(pool.groups)
    source = every if large or rng.random() < 0.25 else pool.groups[rng.integers(len(pool.groups))]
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
    rows = pool.data.row(number, rng.permutation(pool.data.counts[number]))
    if pool.asked is not None and pool.asked[rows].any():
        return rows[~pool.asked[rows]], rows[pool.asked[rows]]
    return rows[5:], rows[:5]


def _queries(rng: Random, pool: Pool, classes: np.ndarray, count: int) -> np.ndarray:
    return np.array([_rows(rng, pool, each)[1][0] for each in rng.choice(classes, count)])


def episode(rng: Random, pool: Pool, large: bool = False) -> Episode:
    """A random gallery from the pool. Each thing that users do happens to some share of them."""
    x = pool.embeddings
    enrolled, alike, unlike = _classes(rng, pool, large)
    shots = np.full(len(enrolled), 1 if rng.random() < 0.33 else int(log_uniform(rng, 2, 24)))
    if rng.random() < 0.2:  # Uneven classes.
        shots = np.exp(rng.uniform(0, np.log(log_uniform(rng, 3, 60)), len(shots))).astype(int)
    shots = shots.clip(1, max(6000 // len(shots), 1))
    one_sitting = rng.random() < 0.1
    examples, asked = [], []
    for number, count in zip(enrolled, shots, strict=True):
        rows, queries = _rows(rng, pool, number)
        if one_sitting:  # The examples resemble each other more than they do later queries.
            rows = rows[np.argsort(-x[rows] @ x[rows[0]])]
        examples.append(rows[:count])
        asked.append(queries)
    numbers = np.arange(len(enrolled))
    if len(enrolled) > 1 and rng.random() < 0.06:  # Classes of two looks.
        numbers //= 2
    classes = numbers.repeat([len(each) for each in examples])
    rows = np.concatenate(examples)
    if rng.random() < 0.12:  # A few misfiled examples; each class keeps its first.
        misfiled = rng.random(len(rows)) < rng.uniform(0, 0.1)
        misfiled &= np.diff(classes, prepend=-1) == 0
        classes[misfiled] = rng.choice(numbers, misfiled.sum())
        rows, classes = rows[np.argsort(classes, kind="stable")], np.sort(classes)

    def members(count: int) -> tuple[np.ndarray, np.ndarray]:
        places = rng.integers(len(enrolled), size=count)
        return np.array([rng.choice(asked[place]) for place in places]), numbers[places]

    others = None
    if rng.random() < 0.18:  # `calibrate`, with strangers that may be unlike those to come.
        source = unlike if rng.random() < 0.3 else alike
        source = rng.permutation(source)[: int(log_uniform(rng, 2, 60))]
        labels = rng.choice(source, int(log_uniform(rng, 4, 120)))
        shown = np.array([_rows(rng, pool, each)[0][0] for each in labels])
        shown, first = np.unique(shown, return_index=True)
        labels = len(enrolled) + labels[first] if rng.random() < 0.5 else np.full(len(shown), -1)
        if rng.random() < 0.3:  # Some are of enrolled classes.
            more, their_classes = members(int(log_uniform(rng, 2, 30)))
            shown, labels = np.concatenate([shown, more]), np.concatenate([labels, their_classes])
        others = x[shown], labels

    own_rows, truth = members(MEMBERS)
    strangers = _queries(rng, pool, alike, ALIKE), _queries(rng, pool, unlike, UNLIKE)
    queries = x[np.concatenate([own_rows, *strangers])]
    if rng.random() < 0.3:  # One query is all but a copy of an example.
        row, share = rng.integers(len(rows)), log_uniform(rng, 0.02, 0.7)
        queries[0], truth[0] = unit(x[rows[row]] + share * queries[0]), classes[row]
    rule = measuring.fitted(x, pool.crops, rows, classes, pool.traits, others)
    return asked_of(rule, queries, truth)


def asked_of(rule: Rule, queries: np.ndarray, truth: np.ndarray) -> Episode:
    """`truth` has the classes of the first queries. The others are strangers."""
    scores = rule.scorer.class_scores(rule.scorer.similarities(queries[: len(truth)]))
    ranks = np.full(len(queries), confidence.RANKS)
    ahead = (scores > scores[np.arange(len(truth)), truth, None]).sum(1)
    ranks[: len(truth)] = ahead.clip(max=confidence.RANKS)
    return Episode(np.concatenate(rule.summary), *rule.evidence(queries), ranks)
