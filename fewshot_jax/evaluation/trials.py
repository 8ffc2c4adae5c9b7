"""N-way one-shot trials: drawing them, scoring them from embeddings, and their intervals."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.samplers import distinct
from fewshot_jax.errors import FewshotError

Protocol = Literal["within-alphabet", "unstructured"]
# (episodes, n, width) and (episodes, m, width) → (episodes, n, m); higher is more alike.
Compare = Callable[[np.ndarray, np.ndarray], np.ndarray]
_CHUNK_ELEMENTS = 1 << 21
_MIN_EPISODES = 30


class Episodes(NamedTuple):
    """Rows of a data set. Each query is a trial of its own, and query i is of class i."""

    support: np.ndarray  # (episodes, ways, shots)
    queries: np.ndarray  # (episodes, ways)


class Accuracy(NamedTuple):
    mean: float
    interval: float  # half the width of the 95% interval
    trials: int


def protocols(data: Dataset) -> list[Protocol]:
    return ["within-alphabet", "unstructured"] if data.alphabets else ["unstructured"]


def _require(have: int, need: int, what: str, unit: str, purpose: str) -> None:
    if have < need:
        raise FewshotError(f"{what} has {have} {unit}, {need - have} short of {purpose}.")


def draw(
    data: Dataset, protocol: Protocol, ways: int, shots: int, trials: int, seed: int
) -> Episodes:
    """At least `trials` trials, as episodes that share a support set among `ways` queries."""
    rng = np.random.default_rng([seed, ways, shots])
    count = max(-(-trials // ways), _MIN_EPISODES)
    shortest = data.counts.argmin()
    purpose = f"{shots} support and one query"
    _require(
        data.counts[shortest], shots + 1, f"Class {data.class_names[shortest]}", "images", purpose
    )
    pools = {"The data set": np.arange(len(data.class_names))}
    if protocol == "within-alphabet":
        pools = {f"Alphabet {name}": pool for name, pool in data.alphabet_classes.items()}
    for name, pool in sorted(pools.items(), key=lambda item: len(item[1])):
        _require(len(pool), ways, name, "classes", f"{ways}-way trials")
    sizes = np.array([len(pool) for pool in pools.values()])
    picked = rng.integers(0, len(sizes), count)
    places = (np.cumsum(sizes) - sizes)[picked, None] + distinct(rng, sizes[picked], ways)
    classes = np.concatenate(list(pools.values()))[places]
    rows = data.row(classes[..., None], distinct(rng, data.counts[classes], shots + 1))
    return Episodes(rows[..., 1:], rows[..., 0])


def official(runs: Dataset) -> Episodes:
    """The 20 fixed runs of 20 trials."""
    classes = np.stack(list(runs.alphabet_classes.values()))
    rows = runs.row(classes[..., None], np.arange(2))
    return Episodes(rows[..., :1], rows[..., 1])


def score(compare: Compare, embeddings: np.ndarray, episodes: Episodes) -> np.ndarray:
    """(episodes, queries, ways): each query's mean score against each class's support."""
    count, ways, shots = episodes.support.shape
    scores = np.empty((count, episodes.queries.shape[1], ways), np.float32)
    chunk = min(count, max(1, _CHUNK_ELEMENTS // (ways * shots * embeddings.shape[1])))
    # The last chunk overlaps the one before it, so that all have one shape and one compilation.
    for start in [*range(0, count - chunk, chunk), count - chunk]:
        part = slice(start, start + chunk)
        support = embeddings[episodes.support[part].reshape(chunk, -1)]
        each = np.asarray(compare(embeddings[episodes.queries[part]], support))
        scores[part] = each.reshape(chunk, -1, ways, shots).mean(3)
    if not np.isfinite(scores).all():
        raise FewshotError("The model gives NaN or infinite scores, so no accuracy can be stated.")
    return scores


def accuracy(scores: np.ndarray) -> Accuracy:
    """Ties share the credit. The interval treats an episode, not a trial, as one observation."""
    best = scores == scores.max(2, keepdims=True)
    credit = np.diagonal(best, axis1=1, axis2=2) / best.sum(2)
    return Accuracy(*mean_and_interval(credit.mean(1)), credit.size)


def mean_and_interval(values: np.ndarray) -> tuple[float, float]:
    """The mean of independent values, and half the width of its 95% Student interval."""
    from scipy.special import stdtrit

    error = np.std(values, ddof=1) / np.sqrt(len(values))
    return float(np.mean(values)), float(stdtrit(len(values) - 1, 0.975) * error)


def proportion(right: np.ndarray) -> Accuracy:
    """The share of independent answers that are right, with half the width of Wilson's interval."""
    n, mean, z = right.size, float(right.mean()), 1.96
    return Accuracy(mean, z * (n * mean * (1 - mean) + z * z / 4) ** 0.5 / (n + z * z), n)


class Outcome(NamedTuple):
    episodes: Episodes
    scores: np.ndarray

    @property
    def summary(self) -> dict[str, float]:
        return accuracy(self.scores)._asdict()


def play(compare: Compare, embeddings: np.ndarray, episodes: Episodes) -> Outcome:
    return Outcome(episodes, score(compare, embeddings, episodes))


def most_ways(data: Dataset) -> int:
    """The largest N that every protocol can serve."""
    return min(map(len, data.alphabet_classes.values()), default=len(data.class_names))
