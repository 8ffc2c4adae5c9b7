"""Losses on pairs: given ones, or all that a labelled batch holds."""

import chex
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from fewshot_jax.losses import _arrays, _values
from fewshot_jax.losses._arrays import AxisName, masked_mean
from fewshot_jax.losses.distances import squared_l2_by_products


def siamese_loss(logits: ArrayLike, same: ArrayLike, *, axis_name: AxisName = None) -> Array:
    """Mean binary cross-entropy of pair `logits`; `same` is 1 or True for one class (Koch, 2015).

    >>> round(float(siamese_loss([0.0, 0.0], [True, False])), 4)
    0.6931
    """
    logits, given = _arrays.floats("logits", logits), _arrays.floats("same", same)
    with _arrays.needing("the same shape", logits=logits, same=given):
        chex.assert_equal_shape([logits, given])
    each = optax.losses.sigmoid_binary_cross_entropy(logits, _values.sameness(same))
    return _arrays.batch_mean(each, axis_name)


def _intrusion(squared: Array, margin: float) -> Array:
    margin = _values.number("margin", margin, "at least 0")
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
    same = _arrays.per_row("same", _values.sameness(same), "a", a)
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
    logits, labels = _values.labelled_batch(logits, labels, axis_name, "logits")
    need = "shapes (n, n) and (n,)" + ("" if axis_name is None else " over all devices")
    with _arrays.needing(need, logits=logits, labels=labels):
        chex.assert_shape(logits, (len(labels), len(labels)))
    each = optax.losses.sigmoid_binary_cross_entropy(logits, labels[:, None] == labels)
    return _balanced(each, each, labels)


def all_pairs_contrastive_loss(
    embeddings: ArrayLike, labels: ArrayLike, *, margin: float = 1.0, axis_name: AxisName = None
) -> Array:
    """`contrastive_loss` over all pairs of `embeddings` (n, k); the two kinds weigh half each.

    >>> float(all_pairs_contrastive_loss([[0.0], [2.0], [7.0]], [0, 0, 1]))
    1.0
    """
    embeddings, labels = _values.labelled_batch(embeddings, labels, axis_name)
    squared = squared_l2_by_products(embeddings)
    return _balanced(squared, _intrusion(squared, margin), labels) / 2
