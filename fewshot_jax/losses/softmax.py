"""Losses that classify an embedding among prototypes, other rows, or learned class vectors."""

from collections.abc import Callable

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
    queries: ArrayLike | None = None,
    query_labels: ArrayLike | None = None,
    *,
    axis_name: AxisName = None,
) -> Array:
    """Cross-entropy of queries under minus the squared distance to class means (Snell, 2017).

    `support` is (m, k) and `queries` (n, k), with any integer labels. Queries of a class without
    support are ignored. With `axis_name`, both sets are split over the devices. Without `queries`,
    as `train` calls it, each class's first row is its query, and its other rows are its support.

    >>> round(float(prototypical_loss([[0.0], [2.0]], [7, 9], [[1.0]], [7])), 4)
    0.6931
    """
    if (alone := queries is None) != (query_labels is None):
        raise ValueError("`queries` and `query_labels` must be given together")
    queries = support if queries is None else queries
    query_labels = support_labels if query_labels is None else query_labels
    support, queries = _arrays.same_width(support=support, queries=queries)
    known, asked = _arrays.class_labels(support_labels=support_labels, query_labels=query_labels)
    _arrays.per_row("support_labels", known, "support", support)
    _arrays.per_row("query_labels", asked, "queries", queries)
    support, known, queries, asked = _arrays.gathered((support, known, queries, asked), axis_name)
    origin = jax.lax.stop_gradient(support.mean(0))
    # A class's prototype stands at its first support row, so the class count need not be static.
    classmates = known[:, None] == known
    first = classmates.argmax(1)
    is_first = first == jnp.arange(len(support))
    counted = ~is_first if alone else jnp.ones_like(is_first)
    sums = jax.ops.segment_sum(
        jnp.where(counted[:, None], support - origin, 0), first, len(support)
    )
    counts = (classmates & counted).sum(1)
    distances = squared_l2_by_products(queries - origin, sums / jnp.maximum(counts, 1)[:, None])
    logits = jnp.where(is_first & (counts > 0), -distances, -1e30)
    own = (asked[:, None] == known) & (counts > 0)
    each = optax.losses.softmax_cross_entropy_with_integer_labels(logits, own.argmax(1))
    return masked_mean(each, own.any(1) & is_first if alone else own.any(1))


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


def _to_class_vectors(
    embeddings: ArrayLike, labels: ArrayLike, vectors: ArrayLike, name: str
) -> tuple[Array, Array]:
    """The cosines (n, classes), and a mask of each row's own class."""
    embeddings, vectors = _arrays.same_width(embeddings=embeddings, **{name: vectors})
    labels = _arrays.table_rows(labels, len(vectors))
    _arrays.per_row("labels", labels, "embeddings", embeddings)
    return cosine_similarity(embeddings, vectors), labels[:, None] == jnp.arange(len(vectors))


def _with_margin(
    cosines: Array, own: Array, harder: Callable[[Array], Array], scale: float, axis_name: AxisName
) -> Array:
    """Mean cross-entropy of the scaled cosines, with `harder(cosine)` at the true class."""
    scale = _arrays.number("scale", scale, "above 0")
    true = scale * harder(jnp.where(own, cosines, 0).sum(1))
    each = jax.nn.logsumexp(jnp.where(own, true[:, None], scale * cosines), 1) - true
    return _arrays.batch_mean(jnp.where(own.any(1), each, jnp.nan), axis_name)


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
    cosines, own = _to_class_vectors(embeddings, labels, class_vectors, "class_vectors")
    margin = _arrays.number("margin", margin, "finite")
    return _with_margin(cosines, own, lambda cosine: cosine - margin, scale, axis_name)


def arcface_loss(
    embeddings: ArrayLike,
    labels: ArrayLike,
    class_vectors: ArrayLike,
    *,
    scale: float = 64.0,
    margin: float = 0.5,
    axis_name: AxisName = None,
) -> Array:
    """Mean cross-entropy of scale · cos(angle + margin at the true class) (Deng et al., 2019).

    The margin is in radians. Shapes and labels are as for `cosine_softmax_loss`.

    >>> round(float(arcface_loss([[1.0, 1.0]], [0], jnp.eye(2), margin=0.0)), 4)
    0.6931
    """
    cosines, own = _to_class_vectors(embeddings, labels, class_vectors, "class_vectors")
    margin = _arrays.number("margin", margin, "at least 0")

    def widened(cosine: Array) -> Array:
        turned = cosine * jnp.cos(margin) - _arrays.safe_sqrt(1 - cosine**2) * jnp.sin(margin)
        # Past 180° the cosine would rise again, so there the margin is subtracted instead.
        return jnp.where(cosine >= -jnp.cos(margin), turned, cosine - margin * jnp.sin(margin))

    return _with_margin(cosines, own, widened, scale, axis_name)


def _log_one_plus_sum_exp(exponents: Array, mask: Array, axis: int) -> Array:
    """log(1 + Σ exp) over the entries in `mask`, without overflow."""
    exponents = jnp.where(mask, exponents, -jnp.inf)
    top = jax.lax.stop_gradient(exponents.max(axis, initial=0))
    return top + jnp.log(jnp.exp(-top) + jnp.exp(exponents - jnp.expand_dims(top, axis)).sum(axis))


def proxy_anchor_loss(
    embeddings: ArrayLike,
    labels: ArrayLike,
    proxies: ArrayLike,
    *,
    scale: float = 32.0,
    margin: float = 0.1,
    axis_name: AxisName = None,
) -> Array:
    """Each class's proxy draws its own rows in and pushes the others away (Kim et al., 2020).

    `proxies` (classes, k) is learned, and `scale` is the paper's alpha. Labels are as for
    `cosine_softmax_loss`.

    >>> round(float(proxy_anchor_loss([[0.0, 1.0]], [0], [[1.0, 0.0]], margin=0.0)), 4)
    0.6931
    """
    cosines, own = _arrays.gathered(
        _to_class_vectors(embeddings, labels, proxies, "proxies"), axis_name
    )
    scale = _arrays.number("scale", scale, "above 0")
    margin = _arrays.number("margin", margin, "at least 0")
    pull = _log_one_plus_sum_exp(scale * (margin - cosines), own, 0)
    push = _log_one_plus_sum_exp(scale * (margin + cosines), ~own, 0)
    return jnp.where(own.any(1).all(), masked_mean(pull, own.any(0)) + push.mean(), jnp.nan)


def multi_similarity_loss(
    embeddings: ArrayLike,
    labels: ArrayLike,
    *,
    alpha: float = 2.0,
    beta: float = 50.0,
    base: float = 0.5,
    axis_name: AxisName = None,
) -> Array:
    """Soft maxima of how far classmates' cosines fall below `base`, and others' rise above it.

    This is the weighting of Wang et al. (2019), over all pairs: `alpha` sharpens it for classmates,
    and `beta` for others.

    >>> round(float(multi_similarity_loss([[1.0], [1.0]], [0, 0], alpha=1.0, base=1.0)), 4)
    0.6931
    """
    embeddings, labels = _arrays.labelled_batch(embeddings, labels, axis_name)
    alpha, beta = _arrays.number("alpha", alpha, "above 0"), _arrays.number("beta", beta, "above 0")
    excess = cosine_similarity(embeddings) - _arrays.number("base", base, "finite")
    positive, negative = _arrays.pair_masks(labels)
    pull = _log_one_plus_sum_exp(-alpha * excess, positive, 1) / alpha
    return jnp.mean(pull + _log_one_plus_sum_exp(beta * excess, negative, 1) / beta)
