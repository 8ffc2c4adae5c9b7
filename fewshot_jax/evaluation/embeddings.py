"""`evaluate`: few-shot accuracy of anyone's embeddings."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from fewshot_jax._runtime.terminal import log
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.errors import FewshotError
from fewshot_jax.evaluation import trials
from fewshot_jax.evaluation.trials import Compare, Outcome
from fewshot_jax.mcr.groups import copies

_MIN_EPISODES, _MAX_DRAWS = 30, 2_000_000_000


def _classes(labels: np.ndarray, groups: np.ndarray | None) -> Dataset:
    data = Dataset.named(labels, labels)
    if groups is None:
        return data
    names, numbers = np.unique(groups, return_inverse=True)
    # A label that recurs in another group, as "character01" does, is another class there.
    pairs, classes = np.unique(data.labels * np.int64(len(names)) + numbers, return_inverse=True)
    return replace(
        data,
        labels=classes,
        class_names=tuple(data.class_names[i] for i in pairs // len(names)),
        alphabets=tuple(map(str, names[pairs % len(names)])),
    )


def _require_sizes(ways: int, shots: int, queries: int, episodes: int, imbalance: Any) -> None:
    sizes = {"ways": ways, "shots": shots, "queries": queries, "episodes": episodes}
    for (name, value), least in zip(sizes.items(), (2, 1, 1, 2), strict=True):
        if not isinstance(value, Integral) or value < least:
            raise FewshotError(f"`{name}` must be a whole number, at least {least}, not {value}.")
    if episodes * ways * max(ways * queries, shots) > _MAX_DRAWS:
        raise FewshotError(
            f"episodes × ways × max(ways × queries, shots) may be {_MAX_DRAWS:,} at most."
        )
    if imbalance is not None and not (
        isinstance(imbalance, Real) and 0 < float(imbalance) < np.inf
    ):
        raise FewshotError(f"`imbalance` must be a number above 0, such as 2, not {imbalance}.")


def evaluate(
    embeddings: Any,
    labels: Any,
    *,
    ways: int = 20,
    shots: int = 1,
    queries: int = 1,
    head: Callable[..., Any] | None = None,
    imbalance: float | None = None,
    episodes: int = 1000,
    groups: Any = None,
    seed: int = 0,
    compare: Compare | None = None,
) -> Outcome:
    """Draw episodes of `ways` classes, and name `queries` of each from `shots` examples a class.

    Ties share the credit. The copies of a row count once, so that no query finds itself among the
    examples. Classes that are too small for an episode are left out.

    Args:
        embeddings, labels: (n, width) and (n,).
        head: one of `episodic`, or your own, which sees the embeddings as they are. By default a
            class scores its examples' mean cosine to the query.
        imbalance: draw the classes' shares of the queries from a Dirichlet law of this
            concentration; papers use 2. By default every class has the same number.
        groups: (n,), such as each row's alphabet. An episode's classes then share a group.
        compare: in the cosine's place: from (e, n, width) and (e, m, width) to (e, n, m).

    Returns:
        `accuracy` from 0 to 1; `interval`, such that accuracy ± interval holds the 95% interval
        over classes and examples; `episode_interval`, the narrower one that papers print; the
        number of classes `left_out`; and the `episodes` with their `scores`.

    >>> evaluate(np.eye(3).repeat(2, 0), list("aabbcc"), ways=3).accuracy
    1.0
    """
    x, labels = np.asarray(embeddings), np.asarray(labels)
    groups = groups if groups is None else np.asarray(groups)
    columns = {"labels": labels} | ({} if groups is None else {"groups": groups})
    if x.ndim != 2 or not x.size or any(each.shape != x.shape[:1] for each in columns.values()):
        shapes = ", ".join(f"`{name}` {each.shape}" for name, each in columns.items())
        raise FewshotError(
            f"`embeddings` has shape {x.shape}, {shapes}; they need (n, width), (n,)."
        )
    _require_sizes(ways, shots, queries, episodes, imbalance)
    if head and compare:
        raise FewshotError("Give `head` or `compare`, not both.")
    x = x.astype(float) if x.dtype == object else x
    data = _classes(labels, groups)
    first = copies(x, data.labels)
    kept = np.flatnonzero((first < 0) | (first == np.arange(len(x))))
    if compare is None and head is None:
        x = x.astype(np.promote_types(x.dtype if x.dtype.kind == "f" else "f", np.float32))
        with np.errstate(invalid="ignore"):
            x /= np.maximum(np.abs(x).max(1, keepdims=True), np.finfo(x.dtype).tiny)
            x /= np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 0.5)
    protocol: trials.Protocol = "unstructured" if groups is None else "within-alphabet"
    unit = "images" if len(kept) == len(x) else "different rows"
    count, data = episodes * ways * queries, data.take(kept)
    drawn = trials.draw(data, protocol, ways, shots, count, seed, queries, imbalance, unit)
    if drawn.left_out:
        log.warning(f"{drawn.left_out:,} classes are left out, for having too few {unit}.")
    drawn = replace(drawn, support=kept[drawn.support], queries=kept[drawn.queries])
    return trials.outcome(
        compare or (lambda queries, support: queries @ support.mT), x, drawn, head
    )


def by_protocol(
    compare: Compare,
    embeddings: np.ndarray,
    data: Dataset,
    ways: int,
    shots: int = 1,
    count: int = 10_000,
    seed: int = 0,
    queries: int = 1,
    imbalance: float | None = None,
    head: Callable[..., Any] | None = None,
) -> dict[str, Outcome]:
    """About `count` trials under each protocol that the data set allows.

    The data set holds each image once, so equal embeddings here are the model's own doing.
    """
    episodes = max(-(-count // (ways * queries)), _MIN_EPISODES)
    _require_sizes(ways, shots, queries, episodes, imbalance)
    count = episodes * ways * queries
    outcomes: dict[str, Outcome] = {}
    for protocol in trials.protocols(data):
        alphabets = np.array(data.alphabets)[data.labels] if protocol == "within-alphabet" else None
        classes = _classes(np.array(data.class_names)[data.labels], alphabets)
        drawn = trials.draw(classes, protocol, ways, shots, count, seed, queries, imbalance)
        outcomes[protocol] = trials.outcome(compare, embeddings, drawn, head)
    return outcomes
