"""N-way one-shot trials: drawing them, scoring them from embeddings, and their intervals."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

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
    """Rows of a data set. Each query is a trial of its own, and query i is of class i."""

    support: np.ndarray  # (episodes, ways, shots)
    queries: np.ndarray  # (episodes, ways)
    classes: np.ndarray | None = None  # of the queries; by default each query is a class

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.support, self.queries))


class Accuracy(NamedTuple):
    mean: float
    interval: float  # mean ± interval holds the 95% interval
    trials: int


def protocols(data: Dataset) -> list[Protocol]:
    return ["within-alphabet", "unstructured"] if data.alphabets else ["unstructured"]


def _require(have: int, need: int, what: str, unit: str, purpose: str) -> None:
    if have < need:
        raise FewshotError(f"{what} has {have} {unit}, {need - have} short of {purpose}.")


def draw(
    data: Dataset,
    protocol: Protocol,
    ways: int,
    shots: int,
    trials: int,
    seed: int,
    unit: str = "images",
) -> Episodes:
    """At least `trials` trials, as episodes that share a support set among `ways` queries."""
    rng = np.random.default_rng([seed, ways, shots])
    count = max(-(-trials // ways), 2)
    shortest = data.counts.argmin()
    purpose = f"{shots} support and one query"
    _require(data.counts[shortest], shots + 1, f"Class {data.class_names[shortest]}", unit, purpose)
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
    return Episodes(rows[..., 1:], rows[..., 0], classes)


def official(runs: Dataset) -> Episodes:
    """Omniglot's 20 fixed runs of 20 trials."""
    classes = np.stack(list(runs.alphabet_classes.values()))
    rows = runs.row(classes[..., None], np.arange(2))
    return Episodes(rows[..., :1], rows[..., 1], classes)


def pixel_distance(queries: np.ndarray, support: np.ndarray) -> np.ndarray:
    """The baseline for uint8 rows: minus the squared distance, up to a constant for each query."""
    # Black and white become 0 and 1, whose sums are exact: ties stay ties.
    a, b = queries / np.float32(255), support / np.float32(255)
    return 2 * a @ b.mT - np.einsum("emk,emk->em", b, b)[:, None]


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


def accuracy(episodes: Episodes, scores: np.ndarray) -> Accuracy:
    """The share of queries whose own class scores best. Ties share the credit."""
    best = scores == scores.max(2, keepdims=True)
    credit = np.diagonal(best, axis1=1, axis2=2) / best.sum(2)
    ways = np.arange(scores.shape[2])
    rivals = np.where(ways[:, None] == ways, -np.inf, scores).argmax(2)
    # A mistake is charged to the winning class only if it alone beat the right one.
    ahead = np.sum(scores > np.diagonal(scores, axis1=1, axis2=2)[..., None], 2)
    return over_classes(episodes, credit, np.where(ahead > 1, ways, rivals))


def over_classes(episodes: Episodes, credit: np.ndarray, rivals: np.ndarray) -> Accuracy:
    """The mean credit of the queries, with an interval for other classes and images of this kind.

    Trials reuse the same images, so more of them cannot shrink it past what those images show.
    `rivals` has, for each query, the place in its episode of the class that it was mistaken for.
    """
    from scipy.special import stdtrit

    given = episodes.queries if episodes.classes is None else episodes.classes
    classes = np.unique(given, return_inverse=True)[1].reshape(given.shape)
    count, mean = int(classes.max()) + 1, float(credit.mean())
    # A class moves the figure twice: by its own mistakes, and by those that it draws from others.
    mistakes, others = 1 - credit, np.take_along_axis(classes, rivals, 1)
    shares = np.bincount(classes.ravel()) / classes.size
    own = np.bincount(classes.ravel(), mistakes.ravel())
    drawn = np.bincount(others.ravel(), (mistakes * (others != classes)).ravel(), count)
    own, drawn = own - shares * own.sum(), drawn - shares * drawn.sum()
    spread = max(np.sum(own**2), np.sum((own + drawn) ** 2)) * count / (count - 1)
    images = len(np.union1d(episodes.support, episodes.queries))
    interval = max(
        stdtrit(count - 1, 0.975) * spread**0.5 / credit.size,
        mean_and_interval(credit.mean(1))[1],
        # Few images or pairs of classes can agree by luck, and then show no spread at all.
        _wilson(mean, min(images, count * (count - 1), credit.size)),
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
        return accuracy(*self)._asdict()

    @property
    def accuracy(self) -> float:
        return self.summary["mean"]

    @property
    def interval(self) -> float:
        return self.summary["interval"]

    def __repr__(self) -> str:
        return "<accuracy {mean:.4f} ± {interval:.4f}, {trials:,} trials>".format(**self.summary)


def outcome(compare: Compare, embeddings: np.ndarray, episodes: Episodes) -> Outcome:
    return Outcome(episodes, score(compare, embeddings, episodes))


def most_ways(data: Dataset) -> int:
    """The largest N that every protocol can serve."""
    return min(map(len, data.alphabet_classes.values()), default=len(data.class_names))
