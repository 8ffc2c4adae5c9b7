"""Distances between all rows of two matrices. Without `b`, between all rows of `a`."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from fewshot_jax.losses._arrays import dot, floats, gram, matrix, require, safe_sqrt, same_width

_L1_BLOCK_ELEMENTS = 1 << 22


def normalize(x: ArrayLike) -> Array:
    """Scale the last axis to unit length. A zero row stays zero, with a zero gradient.

    >>> normalize([[0.0, -4.0], [0.0, 0.0]]).tolist()
    [[0.0, -1.0], [0.0, 0.0]]
    """
    x = floats("x", x)
    squared = jnp.sum(x * x, -1, keepdims=True)
    zero = squared < 1e-24
    return x * jnp.where(zero, 0, jax.lax.rsqrt(jnp.where(zero, 1, squared)))


def cosine_similarity(a: ArrayLike, b: ArrayLike | None = None) -> Array:
    """Cosines between the rows of `a` (n, k) and `b` (m, k), as (n, m).

    >>> cosine_similarity([[2.0, 0.0]], [[1.0, 0.0], [0.0, 1.0]]).tolist()
    [[1.0, 0.0]]
    """
    if b is None:
        return gram(normalize(matrix("a", a)))
    a, b = same_width(a=a, b=b)
    return dot(normalize(a), normalize(b).T)


def pairwise_cosine(a: ArrayLike, b: ArrayLike | None = None) -> Array:
    """One minus the cosine, as (n, m). A zero row is at distance 1 from everything."""
    return 1 - cosine_similarity(a, b)


def pairwise_squared_l2(a: ArrayLike, b: ArrayLike | None = None) -> Array:
    """Squared Euclidean distances between the rows of `a` (n, k) and `b` (m, k), as (n, m).

    >>> pairwise_squared_l2([[0.0, 0.0], [3.0, 4.0]]).tolist()
    [[0.0, 25.0], [25.0, 0.0]]
    """
    # Moving the origin into the data keeps a common offset from cancelling in |a|² + |b|² − 2ab.
    if b is None:
        a = matrix("a", a)
        a = a - jax.lax.stop_gradient(a.mean(0))
        lengths = jnp.sum(a * a, 1)
        squared = jnp.where(
            jnp.eye(len(a), dtype=bool), 0, lengths[:, None] + lengths - 2 * gram(a)
        )
    else:
        a, b = same_width(a=a, b=b)
        origin = jax.lax.stop_gradient(b.mean(0))
        a, b = a - origin, b - origin
        squared = jnp.sum(a * a, 1)[:, None] + jnp.sum(b * b, 1) - 2 * dot(a, b.T)
    return jnp.maximum(squared, 0)


def pairwise_l2(a: ArrayLike, b: ArrayLike | None = None) -> Array:
    """Euclidean distances, as (n, m). The gradient at distance zero is zero."""
    return safe_sqrt(pairwise_squared_l2(a, b))


def pairwise_l1(
    a: ArrayLike, b: ArrayLike | None = None, *, weights: ArrayLike | None = None
) -> Array:
    """Sums of absolute differences, as (n, m), with optional `weights` (k,) on the columns.

    >>> pairwise_l1([[0.0, 0.0]], [[3.0, -4.0]], weights=[1.0, 2.0]).tolist()
    [[11.0]]
    """
    left, right = same_width(a=a, b=a if b is None else b)
    scale = jnp.ones(left.shape[1]) if weights is None else floats("weights", weights)
    require(scale.shape == left.shape[1:], "one weight a column", weights=scale, a=left)

    # A block of rows at a time, recomputed for the gradient: (n, m, k) never exists.
    @jax.checkpoint
    def distances(row: Array) -> Array:
        difference = row - right
        return jnp.sum(difference * jnp.sign(difference) * scale, 1)

    return jax.lax.map(distances, left, batch_size=max(1, _L1_BLOCK_ELEMENTS // right.size))
