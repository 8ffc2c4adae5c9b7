"""Losses on pairs and triplets: given ones, or those that a labelled batch holds."""

from typing import Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from fewshot_jax.losses import _arrays
from fewshot_jax.losses._arrays import AxisName, masked_mean
from fewshot_jax.losses.distances import squared_l2_by_products


def siamese_loss(logits: ArrayLike, same: ArrayLike, *, axis_name: AxisName = None) -> Array:
    """Mean binary cross-entropy of pair `logits`; `same` is 1 or True for one class (Koch, 2015).

    >>> round(float(siamese_loss([0.0, 0.0], [True, False])), 4)
    0.6931
    """
    logits, given = _arrays.floats("logits", logits), _arrays.floats("same", same)
    _arrays.require_shapes(logits.shape == given.shape, "the same shape", logits=logits, same=given)
    each = optax.losses.sigmoid_binary_cross_entropy(logits, _arrays.sameness(same))
    return _arrays.batch_mean(each, axis_name)


def _intrusion(squared: Array, margin: float) -> Array:
    margin = _arrays.number("margin", margin, "at least 0")
    return jnp.maximum(margin - _arrays.safe_sqrt(squared), 0) ** 2


def contrastive_loss(
    a: ArrayLike, b: ArrayLike, same: ArrayLike, *, margin: float = 1.0, axis_name: AxisName = None
) -> Array:
    """Mean of ½d² for same-class pairs and ½max(0, margin − d)² for others (Hadsell et al., 2006).

    `a` and `b` are (n, k), `same` is (n,), and d is the Euclidean distance between paired rows.

    >>> float(contrastive_loss([[0.0], [0.0]], [[2.0], [0.5]], [1, 0]))
    1.0625
    """
    a, b = _arrays.same_shape(a=a, b=b)
    same = _arrays.per_row("same", _arrays.sameness(same), "a", a)
    squared = jnp.sum((a - b) ** 2, 1)
    each = same * squared + (1 - same) * _intrusion(squared, margin)
    return _arrays.batch_mean(each, axis_name) / 2


def _balanced(if_same: Array, if_different: Array, labels: Array) -> Array:
    positive, negative = _arrays.pair_masks(labels)
    return (masked_mean(if_same, positive) + masked_mean(if_different, negative)) / 2


def all_pairs_siamese_loss(
    logits: ArrayLike, labels: ArrayLike, *, axis_name: AxisName = None
) -> Array:
    """`siamese_loss` over the (n, n) `logits` of a batch with integer `labels` (n,).

    Same-class and different-class pairs weigh half each. The diagonal is ignored. With `axis_name`,
    each device gives its own rows' labels, and their logits against the rows of all devices.

    >>> round(float(all_pairs_siamese_loss(jnp.zeros((3, 3)), [0, 0, 1])), 4)
    0.6931
    """
    logits, labels = _arrays.labelled_batch(logits, labels, axis_name, "logits")
    need = "shapes (n, n) and (n,)" + ("" if axis_name is None else " over all devices")
    _arrays.require_shapes(logits.shape[1] == len(labels), need, logits=logits, labels=labels)
    each = optax.losses.sigmoid_binary_cross_entropy(logits, labels[:, None] == labels)
    return _balanced(each, each, labels)


def all_pairs_contrastive_loss(
    embeddings: ArrayLike, labels: ArrayLike, *, margin: float = 1.0, axis_name: AxisName = None
) -> Array:
    """`contrastive_loss` over all pairs of `embeddings` (n, k); the two kinds weigh half each.

    >>> float(all_pairs_contrastive_loss([[0.0], [2.0], [7.0]], [0, 0, 1]))
    1.0
    """
    embeddings, labels = _arrays.labelled_batch(embeddings, labels, axis_name)
    squared = squared_l2_by_products(embeddings)
    return _balanced(squared, _intrusion(squared, margin), labels) / 2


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
    embeddings, labels = _arrays.labelled_batch(embeddings, labels, axis_name)
    margin = _arrays.number("margin", margin, "at least 0")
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
