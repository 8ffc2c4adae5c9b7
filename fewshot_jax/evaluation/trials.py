"""N-way one-shot trials: drawing them, scoring them from embeddings, and their intervals."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.samplers import distinct
from fewshot_jax.errors import FewshotError

Protocol = Literal["within-alphabet", "unstructured"]
# (episodes, n, width) and (episodes, m, width) → (episodes, n, m); higher is more alike.
Compare = Callable[[np.ndarray, np.ndarray], np.ndarray]
_CHUNK_ELEMENTS = 1 << 21


@dataclass(frozen=True)
class Episodes:
    """Rows of a data set. Each query is a trial of its own."""

    support: np.ndarray  # (episodes, ways, shots)
    queries: np.ndarray  # (episodes, n)
    classes: np.ndarray | None = None  # (episodes, ways); by default each query is a class
    query_ways: np.ndarray | None = None  # (episodes, n); by default query i is of way i
    left_out: int = 0  # how many classes were too small for an episode

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.support, self.queries))

    @property
    def truth(self) -> np.ndarray:
        """(episodes, n): the way that each query belongs to."""
        if self.query_ways is None:
            return np.broadcast_to(np.arange(self.queries.shape[1]), self.queries.shape)
        return self.query_ways


class Accuracy(NamedTuple):
    mean: float
    interval: float  # mean ± interval holds the 95% interval
    trials: int


def protocols(data: Dataset) -> list[Protocol]:
    return ["within-alphabet", "unstructured"] if data.alphabets else ["unstructured"]


def _require(have: int, need: int, what: str, unit: str, purpose: str) -> None:
    if have < need:
        raise FewshotError(f"{what} has {have} {unit}, {need - have} short of {purpose}.")


def _uneven_counts(
    rng: np.random.Generator, room: np.ndarray, total: int, imbalance: float
) -> np.ndarray:
    """Each way's number of queries, in shares from a Dirichlet law (Veilleux et al., 2021).

    What a class has no `room` for is shared out among the others.
    """
    shares = rng.dirichlet(np.full(room.shape[1], imbalance), len(room)) + 1e-12
    counts = np.zeros_like(room)
    while len(short := np.flatnonzero(counts.sum(1) < total)):
        chances = shares[short] * (counts < room)[short]
        more = rng.multinomial(
            total - counts[short].sum(1), chances / chances.sum(1, keepdims=True)
        )
        counts[short] += more
        counts = np.minimum(counts, room)
    return counts


def _class_pools(
    data: Dataset, protocol: Protocol, ways: int, large: np.ndarray
) -> list[np.ndarray]:
    """The groups of `large` classes that an episode may be drawn from."""
    pools = {"The data set": np.arange(len(data.class_names))}
    if protocol == "within-alphabet":
        pools = {f"Alphabet {name}": pool for name, pool in data.alphabet_classes.items()}
    for name, pool in sorted(pools.items(), key=lambda item: len(item[1])):
        _require(len(pool), ways, name, "classes", f"{ways}-way trials")
    return [pool[large[pool]] for pool in pools.values()]


def draw(
    data: Dataset,
    protocol: Protocol,
    ways: int,
    shots: int,
    trials: int,
    seed: int,
    queries: int = 1,
    imbalance: float | None = None,
    unit: str = "images",
) -> Episodes:
    """At least `trials` trials, as episodes with `queries` a way: exactly, or on average.

    Classes that are too small for an episode are left out, as long as enough remain.
    """
    rng, total = np.random.default_rng([seed, ways, shots]), ways * queries
    count, large = max(-(-trials // total), 2), data.counts >= shots + queries
    pools = _class_pools(data, protocol, ways, large)
    sizes = np.array([len(pool) for pool in pools])
    if sizes.min() < ways:
        nearest = np.where(large, -1, data.counts).argmax()
        purpose = f"{shots} support and {queries} to ask about; without it, too few classes remain"
        name = f"Class {data.class_names[nearest]}"
        _require(data.counts[nearest], shots + queries, name, unit, purpose)
    picked = rng.integers(0, len(sizes), count)
    places = (np.cumsum(sizes) - sizes)[picked, None] + distinct(rng, sizes[picked], ways)
    classes = np.concatenate(pools)[places]
    asked = np.full(classes.shape, queries)
    if imbalance is not None:
        asked = _uneven_counts(rng, data.counts[classes] - shots, total, imbalance)
    support, rows = np.empty((count, ways, shots), int), np.empty(count * total, int)
    starts = asked.cumsum().reshape(asked.shape) - asked
    for number in np.unique(asked):
        cells = asked == number
        members = distinct(rng, data.counts[classes[cells]], number + shots)
        drawn = data.row(classes[cells, None], members)
        rows[starts[cells, None] + np.arange(number)], support[cells] = np.split(drawn, [number], 1)
    query_ways = np.tile(np.arange(ways), count).repeat(asked.ravel()).reshape(count, total)
    return Episodes(support, rows.reshape(count, total), classes, query_ways, int(np.sum(~large)))


def official(runs: Dataset) -> Episodes:
    """Omniglot's 20 fixed runs of 20 trials."""
    classes = np.stack(list(runs.alphabet_classes.values()))
    rows = runs.row(classes[..., None], np.arange(2))
    return Episodes(rows[..., :1], rows[..., 1], classes)


def pixel_distance(queries: np.ndarray, support: np.ndarray) -> np.ndarray:
    """The baseline for uint8 rows: minus the squared distance, up to a constant for each query."""
    # Black and white become 0 and 1, whose sums are exact: ties stay ties.
    a, b = queries / np.float32(255), support / np.float32(255)
    return 2 * a @ b.mT - np.vecdot(b, b)[:, None]


def score(compare: Compare, embeddings: np.ndarray, episodes: Episodes) -> np.ndarray:
    """(episodes, queries, ways): each query's mean score against each class's support."""
    (count, ways, shots), queries = episodes.support.shape, episodes.queries.shape[1]
    scores = np.empty((count, queries, ways), np.float32)
    numbers = max(ways * shots, queries) * embeddings.shape[1]
    chunk = min(count, max(1, _CHUNK_ELEMENTS // numbers))
    # The last chunk overlaps the one before it, so that all have one shape and one compilation.
    for start in [*range(0, count - chunk, chunk), count - chunk]:
        part = slice(start, start + chunk)
        support = embeddings[episodes.support[part].reshape(chunk, -1)]
        asked = episodes.queries[part]
        each = np.asarray(compare(embeddings[asked], support))
        scores[part] = each.reshape(chunk, -1, ways, shots).mean(3)
    return _finite(scores)


def _finite(scores: np.ndarray) -> np.ndarray:
    if not np.isfinite(scores).all():
        raise FewshotError("The model gives NaN or infinite scores, so no accuracy can be stated.")
    return scores


def credits(episodes: Episodes, scores: np.ndarray) -> np.ndarray:
    """(episodes, queries): 1 where the own class scores best. Ties share the credit."""
    own = np.take_along_axis(scores, episodes.truth[..., None], 2)[..., 0]
    by_way = np.moveaxis(scores, 2, 0).copy()  # NumPy is slow to reduce a short last axis.
    return (own == by_way.max(0)) / (by_way == own).sum(0)


def accuracy(episodes: Episodes, scores: np.ndarray) -> Accuracy:
    """The share of queries whose own class scores best."""
    ahead = np.sum(scores > np.take_along_axis(scores, episodes.truth[..., None], 2), 2)
    rivals = np.where(episodes.truth[..., None] == np.arange(scores.shape[2]), -np.inf, scores)
    # A mistake is charged to the winning class only if it alone beat the right one.
    blamed = np.where(ahead > 1, episodes.truth, rivals.argmax(2))
    return over_classes(episodes, credits(episodes, scores), blamed)


def over_classes(episodes: Episodes, credit: np.ndarray, rivals: np.ndarray) -> Accuracy:
    """The mean credit of the queries, with an interval for other classes and images of this kind.

    Trials reuse the same images, so more of them cannot shrink it past what those images show.
    `rivals` has, for each query, the place in its episode of the class that it was mistaken for.
    """
    from scipy.special import stdtrit

    given = episodes.queries if episodes.classes is None else episodes.classes
    of_ways = np.unique(given, return_inverse=True)[1].reshape(given.shape)
    classes = np.take_along_axis(of_ways, episodes.truth, 1)
    count, mean = int(of_ways.max()) + 1, float(credit.mean())
    # A class moves the figure twice: by its own mistakes, and by those that it draws from others.
    mistakes, others = 1 - credit, np.take_along_axis(of_ways, rivals, 1)
    shares = np.bincount(classes.ravel(), minlength=count) / classes.size
    own = np.bincount(classes.ravel(), mistakes.ravel(), count)
    drawn = np.bincount(others.ravel(), (mistakes * (others != classes)).ravel(), count)
    own, drawn = own - shares * own.sum(), drawn - shares * drawn.sum()
    spread = max(np.sum(own**2), np.sum((own + drawn) ** 2)) * count / (count - 1)
    images = np.count_nonzero(np.bincount(np.concatenate([each.ravel() for each in episodes])))
    interval = max(
        stdtrit(count - 1, 0.975) * spread**0.5 / credit.size,
        mean_and_interval(credit.mean(1))[1],
        # Few images or pairs of classes can agree by luck, and then show no spread at all.
        _wilson(mean, min(int(images), count * (count - 1), credit.size)),
    )
    return Accuracy(mean, float(min(interval, max(mean, 1 - mean))), credit.size)


def mean_and_interval(values: np.ndarray) -> tuple[float, float]:
    """The mean of independent values, and half the width of its 95% Student interval."""
    from scipy.special import stdtrit

    error = np.std(values, ddof=1) / np.sqrt(len(values))
    return float(np.mean(values)), float(stdtrit(len(values) - 1, 0.975) * error)


def _wilson(share: float, n: int) -> float:
    """From a share of `n` independent answers to the farther end of Wilson's 95% interval."""
    z = 1.96
    half = z * (n * share * (1 - share) + z * z / 4) ** 0.5
    return (half + z * z * abs(share - 0.5)) / (n + z * z)


def proportion(right: np.ndarray) -> Accuracy:
    """The share of independent answers that are right."""
    mean = float(right.mean())
    return Accuracy(mean, _wilson(mean, right.size), right.size)


class Outcome(NamedTuple):
    episodes: Episodes
    scores: np.ndarray

    @property
    def summary(self) -> dict[str, float]:
        return accuracy(*self)._asdict() | {"episode_interval": self.episode_interval}

    @property
    def accuracy(self) -> float:
        return float(credits(*self).mean())

    @property
    def interval(self) -> float:
        """Half of the 95% interval for other classes and examples of this kind."""
        return accuracy(*self).interval

    @property
    def episode_interval(self) -> float:
        """Half of the 95% interval over episodes alone, which is the one that papers print."""
        return mean_and_interval(credits(*self).mean(1))[1]

    @property
    def left_out(self) -> int:
        """How many classes were too small for an episode."""
        return self.episodes.left_out

    def __repr__(self) -> str:
        text = "accuracy {mean:.4f} ± {interval:.4f} (± {episode_interval:.4f} over episodes)"
        return f"<{text}, {{trials:,}} trials>".format(**self.summary)


def outcome(
    compare: Compare, embeddings: np.ndarray, episodes: Episodes, head: Any = None
) -> Outcome:
    """By the `head` if there is one, and otherwise by `compare`."""
    if head is None:
        return Outcome(episodes, score(compare, embeddings, episodes))
    from fewshot_jax import episodic

    return Outcome(episodes, _finite(episodic.over_episodes(head, embeddings, *episodes)))


def most_ways(data: Dataset) -> int:
    """The largest N that every protocol can serve."""
    return min(map(len, data.alphabet_classes.values()), default=len(data.class_names))
