"""The triplet loss, with its triplets mined from a labelled batch."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from fewshot_jax.losses import _arrays, _values
from fewshot_jax.losses._arrays import AxisName
from fewshot_jax.losses.distances import squared_l2_by_products


def triplet_loss(
    embeddings: ArrayLike,
    labels: ArrayLike,
    *,
    margin: float = 0.2,
    mining: Literal["hard", "semihard"] = "hard",
    axis_name: AxisName = None,
) -> Array:
    """Mean of max(0, d(anchor, positive) − d(anchor, negative) + margin), with Euclidean d.

    Args:
        embeddings: (n, k), used as they are: `normalize` them first for the unit sphere.
        labels: (n,) integers.
        margin: how much farther than the positive the negative should be.
        mining: "hard" takes each anchor's farthest positive and nearest negative (Hermans et al.,
            2017). "semihard" takes every positive, with the nearest negative beyond it, or the
            farthest where none is beyond (Schroff et al., 2015).
        axis_name: a mapped axis over which the batch is split.

    >>> float(triplet_loss([[0.0], [2.0], [1.0]], [0, 0, 1], margin=0.5))
    1.5
    """
    if mining not in ("hard", "semihard"):
        raise ValueError(f"`mining` must be 'hard' or 'semihard', but is {mining!r}")
    embeddings, labels = _values.labelled_batch(embeddings, labels, axis_name)
    margin = _values.number("margin", margin, "at least 0")
    mine = _batch_hard if mining == "hard" else _semihard
    return mine(embeddings, *_arrays.pair_masks(labels), margin)


def _batch_hard(embeddings: Array, positive: Array, negative: Array, margin: float) -> Array:
    # Only the chosen distances need a gradient, so they are measured again from their rows.
    distances = _arrays.safe_sqrt(squared_l2_by_products(jax.lax.stop_gradient(embeddings)))
    farthest = embeddings[jnp.where(positive, distances, -1).argmax(1)]
    nearest = embeddings[jnp.where(negative, distances, jnp.inf).argmin(1)]
    to_positive, to_negative = (
        _arrays.safe_sqrt(jnp.sum((embeddings - other) ** 2, 1)) for other in (farthest, nearest)
    )
    hinge = jnp.maximum(to_positive - to_negative + margin, 0)
    return _arrays.masked_mean(hinge, positive.any(1) & negative.any(1))


def _semihard(embeddings: Array, positive: Array, negative: Array, margin: float) -> Array:
    distances = _arrays.safe_sqrt(squared_l2_by_products(embeddings))
    fixed = jax.lax.stop_gradient(distances)
    positive = positive & negative.any(1, keepdims=True)
    anchors = jnp.arange(len(fixed))
    farthest = jnp.where(negative, fixed, -1).argmax(1)

    # Each round mines one positive for every anchor, so memory stays n × n. Given the triplets, the
    # loss is linear in the distances: the rounds only collect its coefficients.
    def mine(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        waiting, coefficients = carry
        chosen = waiting.argmax(1)
        reach = fixed[anchors, chosen]
        beyond = jnp.where(negative & (fixed > reach[:, None]), fixed, jnp.inf)
        nearest = beyond.argmin(1)
        opponent = jnp.where(jnp.isfinite(beyond[anchors, nearest]), nearest, farthest)
        active = waiting[anchors, chosen] & (reach - fixed[anchors, opponent] + margin > 0)
        step = active.astype(fixed.dtype)
        coefficients = coefficients.at[anchors, chosen].add(step).at[anchors, opponent].add(-step)
        return waiting.at[anchors, chosen].set(False), coefficients

    # Adding `fixed * 0` gives the mask the same mapped axes as the distances, under `shard_map`.
    start = (positive + fixed * 0 > 0, fixed * 0)
    _, coefficients = jax.lax.while_loop(lambda carry: carry[0].any(), mine, start)
    total = jnp.sum(coefficients * distances + margin * jnp.maximum(coefficients, 0))
    return total / jnp.maximum(positive.sum(), 1)
