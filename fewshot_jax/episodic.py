"""Few-shot heads, as pure functions that work under `jit`, `vmap` and `grad`.

A head is `head(support, support_labels, queries, ways)`. It takes `support` (s, k), labels (s,)
from 0 to `ways` − 1, and `queries` (n, k), and returns logits (n, ways). `ways` is static.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from fewshot_jax import diffusion
from fewshot_jax._runtime import backend
from fewshot_jax.errors import FewshotError
from fewshot_jax.losses import _arrays
from fewshot_jax.losses._arrays import dot
from fewshot_jax.losses.distances import cosine_similarity, squared_l2_by_products

__all__ = ["graph", "logistic", "loss", "matching", "mcr", "prototypes", "ridge"]
Head = Callable[[Array, Array, Array, int], Array]
_NEVER = -1e30  # the logit of a class that has no example


def _episode(
    support: ArrayLike, labels: ArrayLike, queries: ArrayLike, ways: int
) -> tuple[Array, Array, Array]:
    """The checked support, its one-hot labels, and the queries."""
    support, queries = _arrays.same_width(support=support, queries=queries)
    classes = _arrays.per_row(
        "support_labels", _arrays.table_rows(labels, ways), "support", support
    )
    return support, jax.nn.one_hot(classes, ways, dtype=support.dtype), queries


def _kernel_ridge(
    among_support: Array, to_queries: Array, targets: Array, amount: Array | float
) -> Array:
    """Ridge regression in its dual form, whose system is only as large as the support."""
    system = among_support + amount * jnp.eye(len(targets), dtype=targets.dtype)
    return dot(to_queries, jax.scipy.linalg.solve(system, targets, assume_a="pos"))


def prototypes(
    support: ArrayLike, support_labels: ArrayLike, queries: ArrayLike, ways: int
) -> Array:
    """Minus the squared distance to each class's mean (Snell et al., 2017).

    >>> prototypes([[0.0], [2.0], [5.0]], [0, 0, 1], [[3.0]], 2).round(4).tolist()
    [[-4.0, -4.0]]
    """
    support, one_hot, queries = _episode(support, support_labels, queries, ways)
    counts = one_hot.sum(0)
    means = dot(one_hot.T, support) / jnp.maximum(counts, 1)[:, None]
    return jnp.where(counts > 0, -squared_l2_by_products(queries, means), _NEVER)


def matching(
    support: ArrayLike,
    support_labels: ArrayLike,
    queries: ArrayLike,
    ways: int,
    *,
    temperature: float = 0.1,
) -> Array:
    """The log of each class's share of a softmax over cosines to the support (Vinyals, 2016)."""
    support, one_hot, queries = _episode(support, support_labels, queries, ways)
    attention = jax.nn.log_softmax(cosine_similarity(queries, support) / temperature)
    return jax.nn.logsumexp(jnp.where(one_hot > 0, attention[..., None], _NEVER), 1)


def ridge(
    support: ArrayLike,
    support_labels: ArrayLike,
    queries: ArrayLike,
    ways: int,
    *,
    alpha: float = 1.0,
    scale: float = 10.0,
) -> Array:
    """`scale` times ridge regression on one-hot labels, with no intercept (Bertinetto, 2019).

    >>> ridge([[1.0, 0.0], [0.0, 1.0]], [0, 1], [[1.0, 0.0]], 2, scale=1).round(4).tolist()
    [[0.5, 0.0]]
    """
    support, one_hot, queries = _episode(support, support_labels, queries, ways)
    return scale * _kernel_ridge(dot(support, support.T), dot(queries, support.T), one_hot, alpha)


def logistic(
    support: ArrayLike,
    support_labels: ArrayLike,
    queries: ArrayLike,
    ways: int,
    *,
    alpha: float = 1.0,
    steps: int = 60,
) -> Array:
    """Multinomial logistic regression with an intercept, as scikit-learn's with C = 1 / `alpha`.

    It takes a fixed number of `steps`, so that it can be differentiated.
    """
    support, one_hot, queries = _episode(support, support_labels, queries, ways)
    mean, count = support.mean(0), len(support)
    kernel = dot(support - mean, (support - mean).T)
    # Half of the kernel bounds the curvature (Böhning, 1992), so one inverse serves every step.
    inverse = jnp.linalg.inv(kernel / 2 + alpha * jnp.eye(count, dtype=kernel.dtype))

    def step(state: tuple[Array, Array], momentum: Array) -> tuple[tuple[Array, Array], None]:
        now, before = state  # Each holds a weight for every example, and then the intercept.
        ahead = now + momentum * (now - before)
        errors = jax.nn.softmax(dot(kernel, ahead[:-1]) + ahead[-1]) - one_hot
        shift = errors.mean(0, keepdims=True)
        change = dot(inverse, errors - shift + alpha * ahead[:-1])
        return (ahead - jnp.concatenate([change, 2 * shift]), now), None

    start, numbers = (
        jnp.zeros((count + 1, ways), kernel.dtype),
        jnp.arange(steps, dtype=kernel.dtype),
    )
    (fitted, _), _ = jax.lax.scan(step, (start, start), numbers / (numbers + 3))
    return dot(dot(queries - mean, (support - mean).T), fitted[:-1]) + fitted[-1]


def mcr(
    support: ArrayLike,
    support_labels: ArrayLike,
    queries: ArrayLike,
    ways: int,
    *,
    shrinkage: float = 0.5,
    scale: float = 20.0,
) -> Array:
    """`scale` times MCR's posterior, P(y)(1 + f̃·g(y)), with g in closed form (Xu and Huang, 2020).

    g(y) is Σ⁻¹(E[f | y] − E f) over the support, where Σ gains a ridge of `shrinkage` times the
    support's variance a row. So the features' origin and unit do not matter.

    >>> mcr([[-1.0], [1.0]], [0, 1], [[0.5]], 2, shrinkage=1e-4, scale=1).round(2).tolist()
    [[0.25, 0.75]]
    """
    support, one_hot, queries = _episode(support, support_labels, queries, ways)
    mean, prior = support.mean(0), one_hot.mean(0)
    kernel, to_queries = (dot(x - mean, (support - mean).T) for x in (support, queries))
    amount = shrinkage * jnp.trace(kernel) / len(kernel) + 1e-12
    return scale * (prior + _kernel_ridge(kernel, to_queries, one_hot - prior, amount))


def graph(
    support: ArrayLike,
    support_labels: ArrayLike,
    queries: ArrayLike,
    ways: int,
    *,
    neighbours: int = diffusion.NEIGHBOURS,
    reach: float = diffusion.REACH,
    alpha: float = diffusion.RIDGE,
    direct: float = diffusion.DIRECT,
    means: float = 1.0,
    scale: float = 10.0,
) -> Array:
    """Transductive: ridge regression under a diffusion kernel on the graph of all the rows.

    Each row is joined to its nearest `neighbours` by centred cosine. With that graph G normalised,
    the kernel is (I − `reach` · G)⁻¹, scaled to a unit diagonal. `direct` times the cosine is
    added, which names the rows that no path joins to an example. Last, each class gains
    `means` times the cosine to the mean of the rows that it wins. A query's logits depend on the
    other queries, but assume nothing of how many each class has.
    """
    support, one_hot, queries = _episode(support, support_labels, queries, ways)
    rows, count = jnp.concatenate([support, queries]), len(support)
    identity = jnp.eye(len(rows), dtype=rows.dtype)
    cosines = cosine_similarity(rows - rows.mean(0))
    others = jax.lax.stop_gradient(cosines - 3 * identity)
    nearest = others >= jax.lax.top_k(others, min(neighbours, len(rows) - 1))[0][:, -1:]
    kernel = diffusion.kernel(cosines, nearest, reach, direct)
    spread = _kernel_ridge(kernel[:count, :count], kernel[:, :count], one_hot, alpha)
    return scale * diffusion.with_class_means(spread, cosines, one_hot, means)[0][count:]


def _mapped(head: Head, x: Array, support: Array, queries: Array) -> Array:
    _, ways, shots = support.shape

    def one(rows: tuple[Array, Array]) -> Array:
        logits = head(x[rows[0].ravel()], jnp.arange(ways).repeat(shots), x[rows[1]], ways)
        if jnp.shape(logits) != (shape := (len(rows[1]), ways)):
            raise FewshotError(f"A head must return shape {shape}, not {jnp.shape(logits)}.")
        return logits

    # One episode at a time stays in a CPU's cache.
    return jax.lax.map(one, (support, queries), batch_size=None if backend.is_cpu() else 256)


_mapped_once = jax.jit(_mapped, static_argnums=0)


def over_episodes(
    head: Head, x: np.ndarray, support: np.ndarray, queries: np.ndarray
) -> np.ndarray:
    """The logits (episodes, n, ways), from rows of `x`: (episodes, ways, shots), (episodes, n)."""
    # A caller's head may read variables that have changed since it was last compiled.
    is_ours = getattr(head, "__module__", None) == __name__
    mapped = partial(_mapped_once, head) if is_ours else jax.jit(partial(_mapped, head))
    return np.asarray(mapped(x, support, queries))


def loss(head: Head, shots: int = 1) -> Callable[..., Array]:
    """A loss for `train`: the cross-entropy of `head`, with each batch as one episode.

    The first `shots` rows of each class are its support, and the others are queries. `train` says
    how many rows a class has. Elsewhere, pass `examples_per_class` where the labels are traced.

    >>> round(float(loss(prototypes)(jnp.zeros((4, 3)), np.array([7, 9, 7, 9]))), 4)
    0.6931
    """
    if not isinstance(shots, int) or shots < 1:
        raise ValueError(f"`shots` must be a whole number, at least 1, but is {shots!r}")

    def episode_loss(
        features: ArrayLike, labels: ArrayLike, examples_per_class: int | None = 0
    ) -> Array:
        seen, each = _arrays.visible(labels), examples_per_class
        if each == 0:  # Any batch of whole classes can be cut into groups of this size.
            counts = [shots + 1] if seen is None else np.unique(seen, return_counts=True)[1]
            each = int(np.gcd.reduce(counts))
        features, labels = _arrays.labelled_batch(features, labels, None, "features")
        if not each or each <= shots or len(features) % each:
            raise ValueError(
                f"An episode of {shots} shot(s) needs the same number of rows of each class, and "
                f"more than {shots}: pass `examples_per_class`."
            )
        rows = jnp.argsort(labels, stable=True).reshape(-1, each)
        support, queries, ways = rows[:, :shots].ravel(), rows[:, shots:].ravel(), len(rows)
        logits = head(features[support], jnp.arange(ways).repeat(shots), features[queries], ways)
        # Where classes are too few to fill the batch, one takes several ways, and each is right.
        own = labels[queries, None] == labels[rows[:, 0]]
        right = jax.nn.logsumexp(jnp.where(own, logits, _NEVER), 1)
        return _arrays.masked_mean(jax.nn.logsumexp(logits, 1) - right, own.any(1))

    return episode_loss
