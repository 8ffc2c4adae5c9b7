"""Losses that classify an embedding among prototypes, other rows, or learned class vectors."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from fewshot_jax.losses import _arrays
from fewshot_jax.losses._arrays import AxisName, masked_mean
from fewshot_jax.losses.distances import cosine_similarity, squared_l2_by_products


def prototypical_loss(
    support: ArrayLike,
    support_labels: ArrayLike,
    queries: ArrayLike,
    query_labels: ArrayLike,
    *,
    axis_name: AxisName = None,
) -> Array:
    """Cross-entropy of queries under minus the squared distance to class means (Snell, 2017).

    `support` is (m, k) and `queries` (n, k), with any integer labels. Queries of a class without
    support are ignored. With `axis_name`, both sets are split over the devices.

    >>> round(float(prototypical_loss([[0.0], [2.0]], [7, 9], [[1.0]], [7])), 4)
    0.6931
    """
    support, queries = _arrays.same_width(support=support, queries=queries)
    known, asked = _arrays.class_labels(support_labels=support_labels, query_labels=query_labels)
    _arrays.per_row("support_labels", known, "support", support)
    _arrays.per_row("query_labels", asked, "queries", queries)
    support, known, queries, asked = _arrays.gathered((support, known, queries, asked), axis_name)
    origin = jax.lax.stop_gradient(support.mean(0))
    # A class's prototype stands at its first support row, so the class count need not be static.
    classmates = known[:, None] == known
    first = classmates.argmax(1)
    sums = jax.ops.segment_sum(support - origin, first, len(support))
    distances = squared_l2_by_products(queries - origin, sums / classmates.sum(1, keepdims=True))
    logits = jnp.where(first == jnp.arange(len(support)), -distances, -jnp.inf)
    own = asked[:, None] == known
    each = optax.losses.softmax_cross_entropy_with_integer_labels(logits, own.argmax(1))
    return masked_mean(each, own.any(1))


def supervised_contrastive_loss(
    embeddings: ArrayLike,
    labels: ArrayLike,
    *,
    temperature: float = 0.1,
    axis_name: AxisName = None,
) -> Array:
    """Mean cross-entropy of each row's classmates among all other rows (Khosla et al., 2020).

    `embeddings` (n, k) are compared by cosine. Rows without a classmate are no anchors.

    >>> round(float(supervised_contrastive_loss([[1.0], [1.0], [1.0]], [0, 0, 1])), 4)
    0.6931
    """
    embeddings, labels = _arrays.labelled_batch(embeddings, labels, axis_name)
    logits = cosine_similarity(embeddings) / _arrays.number("temperature", temperature, "above 0")
    positive, _ = _arrays.pair_masks(labels)
    count = positive.sum(1, dtype=logits.dtype)
    others = jnp.where(jnp.eye(len(labels), dtype=bool), -1e30, logits)
    attraction = jnp.where(positive, logits, 0).sum(1) / jnp.maximum(count, 1)
    return masked_mean(jax.nn.logsumexp(others, 1) - attraction, count > 0)


def cosine_softmax_loss(
    embeddings: ArrayLike,
    labels: ArrayLike,
    class_vectors: ArrayLike,
    *,
    scale: float = 30.0,
    margin: float = 0.1,
    axis_name: AxisName = None,
) -> Array:
    """Mean cross-entropy of scale · (cosine − margin at the true class) (CosFace; Wang, 2018).

    `embeddings` is (n, k), `labels` (n,), and `class_vectors` (classes, k) is learned. A label
    outside the table is refused, or gives NaN where it is traced.

    >>> round(float(cosine_softmax_loss([[1.0, 1.0]], [0], jnp.eye(2), margin=0.0)), 4)
    0.6931
    """
    embeddings, vectors = _arrays.same_width(embeddings=embeddings, class_vectors=class_vectors)
    labels = _arrays.table_rows(labels, len(vectors))
    _arrays.per_row("labels", labels, "embeddings", embeddings)
    scale = _arrays.number("scale", scale, "above 0")
    margin = _arrays.number("margin", margin, "finite")
    own = labels[:, None] == jnp.arange(len(vectors))
    logits = scale * (cosine_similarity(embeddings, vectors) - margin * own)
    each = optax.losses.softmax_cross_entropy_with_integer_labels(logits, labels)
    return _arrays.batch_mean(each, axis_name)
