"""Distances between all rows of two matrices. Without `b`, between all rows of `a`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from fewshot_jax.losses import _arrays
from fewshot_jax.losses._arrays import dot, floats, gram, inner, matrix, safe_sqrt, same_width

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
    return inner(normalize(a), normalize(b))


def pairwise_cosine(a: ArrayLike, b: ArrayLike | None = None) -> Array:
    """One minus the cosine, as (n, m). A zero row is at distance 1 from everything."""
    return 1 - cosine_similarity(a, b)


def squared_l2_by_products(a: Array, b: Array | None = None) -> Array:
    """|a|² + |b|² − 2ab, for the losses, which do not need equal rows to be exactly 0 apart."""
    # Moving the origin into the data keeps a common offset from cancelling.
    if b is None:
        a = a - jax.lax.stop_gradient(a.mean(0))
        lengths = jnp.sum(a * a, 1)
        squared = jnp.where(
            jnp.eye(len(a), dtype=bool), 0, lengths[:, None] + lengths - 2 * gram(a)
        )
    else:
        origin = jax.lax.stop_gradient(b.mean(0))
        a, b = a - origin, b - origin
        squared = jnp.sum(a * a, 1)[:, None] + jnp.sum(b * b, 1) - 2 * dot(a, b.T)
    return jnp.maximum(squared, 0)


def _row_hashes(x: Array) -> Array:
    """A sum of integers, which unlike one of floats is the same in any order."""
    bits = jax.lax.bitcast_convert_type(x, jnp.uint32).reshape(len(x), -1)
    factors = np.random.default_rng(0).integers(2**32, size=bits.shape[1], dtype=np.uint32) | 1
    return jnp.sum((bits ^ (bits >> 16)) * factors, 1, dtype=jnp.uint32)


def pairwise_squared_l2(a: ArrayLike, b: ArrayLike | None = None) -> Array:
    """Squared Euclidean distances between the rows of `a` (n, k) and `b` (m, k), as (n, m).

    Equal rows are exactly 0 apart.

    >>> pairwise_squared_l2([[0.0, 0.0], [3.0, 4.0]]).tolist()
    [[0.0, 25.0], [25.0, 0.0]]
    """
    left, right = same_width(a=a, b=a if b is None else b)
    left, right = (x.astype(jnp.result_type(left, right)) for x in (left, right))
    squared = squared_l2_by_products(left, None if b is None else right)
    # Rows can share a hash by chance, so their distance must also be one that rounding explains.
    rounding = 1e-4 * jnp.sum((left - right.mean(0)) ** 2, 1, keepdims=True)
    equal = (_row_hashes(left)[:, None] == _row_hashes(right)) & (squared <= rounding)
    return jnp.where(equal, 0, squared)


def pairwise_l2(a: ArrayLike, b: ArrayLike | None = None) -> Array:
    """Euclidean distances, as (n, m). The gradient at distance zero is zero."""
    return safe_sqrt(pairwise_squared_l2(a, b))


def pairwise_l1(
    a: ArrayLike, b: ArrayLike | None = None, *, weights: ArrayLike | None = None
) -> Array:
    """Sums of absolute differences, as (n, m), with optional `weights` (k,) on the columns.

    The weights are a learned head's coefficients, as in Koch's network, and may have either sign.

    >>> pairwise_l1([[0.0, 0.0]], [[3.0, -4.0]], weights=[1.0, 2.0]).tolist()
    [[11.0]]
    """
    left, right = same_width(a=a, b=a if b is None else b)
    scale = jnp.ones(left.shape[1]) if weights is None else floats("weights", weights)
    fitting = scale.shape == left.shape[1:]
    _arrays.require_shapes(fitting, "one weight a column", weights=scale, a=left)

    # A block of rows at a time, recomputed for the gradient: (n, m, k) never exists.
    @jax.checkpoint
    def distances(row: Array) -> Array:
        difference = row - right
        return jnp.sum(difference * jnp.sign(difference) * scale, 1)

    block = max(1, _L1_BLOCK_ELEMENTS // right.size)
    # An export's number of rows is a symbol, which cannot be cut into blocks.
    return jax.lax.map(
        distances, left, batch_size=block if isinstance(left.shape[0], int) else None
    )
