"""The H-score and its forms. They are scores: maximise them, or minimise their negative."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from fewshot_jax.losses import _arrays
from fewshot_jax.losses._arrays import AxisName, gram, inner


class _Rows(NamedTuple):
    """How the rows of a batch count: their weights, and the devices that hold them."""

    weights: Array  # (n, 1)
    axis_name: AxisName

    def everywhere(self, x: Array) -> Array:
        return x if self.axis_name is None else jax.lax.psum(x, self.axis_name)

    @property
    def total(self) -> Array:
        total = self.everywhere(self.weights.sum())
        return jnp.where(total > 0, total, 1)

    def mean(self, x: Array) -> Array:
        return self.everywhere((self.weights * x).sum(0)) / self.total

    def moment_scale(self, ddof: int) -> Array:
        """Per-row factors that turn XᵀX into the second moment with divisor n − ddof."""
        # One row's worth: 1 for masks and counts, less for weights that sum to one.
        divisor = self.total - ddof * jnp.minimum(self.mean(self.weights), 1)
        divisor = jnp.where(divisor > 1e-6 * self.total, divisor, self.total)
        return _arrays.safe_sqrt(self.weights / divisor)


def _hscore(
    sides: Sequence[Array],
    center: bool,
    ddof: int,
    weights: ArrayLike | None,
    axis_name: AxisName,
    nested: bool = False,
) -> Array:
    """The H-score summed over all pairs of sides, from one second moment a side."""
    n, k = sides[0].shape
    if weights is None:
        rows = _Rows(jnp.ones((n, 1), sides[0].dtype), axis_name)
    else:
        rows = _Rows(_arrays.row_weights(weights, "f", sides[0])[:, None], axis_name)
        sides = [jnp.where(rows.weights == 0, 0, side) for side in sides]
    scale = rows.moment_scale(_arrays.number("ddof", ddof, "at least 0"))
    centred = [side - rows.mean(side) for side in sides]
    sides = centred if center else sides
    # Column i is in k − i of the nested prefixes; a pair of columns is in as many as the later one.
    prefixes = jnp.arange(k, 0, -1) if nested else jnp.ones(k)
    cross = sum(rows.mean(f * g) for f, g in itertools.combinations(centred, 2)) * prefixes
    if k >= n and axis_name is None and not nested:
        # ⟨FᵀF, GᵀG⟩ = ‖FGᵀ‖², which is then cheaper. Centred, its diagonal holds the other term.
        products = jnp.stack([inner(f, g) for f, g in itertools.combinations(sides, 2)])
        terms = -((products * scale * scale.T) ** 2) / 2
        if center:
            return jnp.sum(terms + products * jnp.eye(n) * rows.weights / rows.total)
        return jnp.sum(cross) + jnp.sum(terms)
    moments = [rows.everywhere(gram((side * scale).T)) for side in sides]
    overlap = sum(f * g for f, g in itertools.combinations(moments, 2))
    return jnp.sum(cross) - jnp.sum(overlap * jnp.minimum(prefixes[:, None], prefixes)) / 2


def hscore(
    f: ArrayLike,
    g: ArrayLike,
    *,
    center: bool = False,
    ddof: int = 1,
    weights: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """The H-score, cov(f, g) summed over columns − ½⟨Λ_f, Λ_g⟩ (Xu and Huang, 2020).

    Args:
        f: (n, k) features of the input.
        g: (n, k) features of the label, or of a second input.
        center: build the second moments Λ from centred features. The author's script does not.
        ddof: Λ divides by n − ddof, or by n where that is not positive.
        weights: (n,) non-negative. A 0 masks a row, whatever it holds; a 2 counts it twice.
        axis_name: a mapped axis over which the rows are split; the score is the whole batch's.

    >>> f = [[1, 0], [0, 2], [-1, 1], [2, -1]]
    >>> g = [[1, 1], [0, 1], [-2, 0], [1, -1]]
    >>> round(float(hscore(f, g)), 4)
    -1.125
    """
    return _hscore(_arrays.same_shape(f=f, g=g), center, ddof, weights, axis_name)


def neg_hscore(
    f: ArrayLike,
    g: ArrayLike,
    *,
    center: bool = False,
    ddof: int = 1,
    weights: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """Minus `hscore`: the loss to minimise."""
    return -hscore(f, g, center=center, ddof=ddof, weights=weights, axis_name=axis_name)


def nested_hscore(
    f: ArrayLike,
    g: ArrayLike,
    *,
    center: bool = False,
    ddof: int = 1,
    weights: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """The sum of `hscore` over the first 1, 2, …, k columns (Xu and Zheng, 2024).

    At its maximum the columns are ordered by their correlation. Arguments as for `hscore`.

    >>> f = [[1.0, 0.0], [-1.0, 0.0]]
    >>> round(float(nested_hscore(f, f, ddof=0)), 4)
    1.0
    """
    return _hscore(_arrays.same_shape(f=f, g=g), center, ddof, weights, axis_name, nested=True)


def label_hscore(
    f: ArrayLike,
    labels: ArrayLike,
    table: ArrayLike,
    *,
    nested: bool = False,
    center: bool = False,
    ddof: int = 1,
    weights: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """`hscore` of `f` (n, k) against the rows of `table` (classes, k) that `labels` (n,) pick.

    A label outside the table is refused, or gives NaN where traced, unless its row has weight zero.

    >>> round(float(label_hscore([[1.0], [-1.0]], [0, 1], [[1.0], [-1.0]], ddof=0)), 4)
    0.5
    """
    f, table = _arrays.same_width(f=f, table=table)
    labels = _arrays.per_row("labels", _arrays.table_rows(labels, len(table), weights), "f", f)
    g = table.at[labels].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)
    return _hscore([f, g], center, ddof, weights, axis_name, nested)


def two_view_hscore(
    a: ArrayLike,
    b: ArrayLike,
    *,
    nested: bool = False,
    center: bool = True,
    ddof: int = 1,
    weights: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """The H-score as a siamese objective: `a` and `b` (n, k) embed two examples of each class.

    One encoder makes both sides, so each pair counts in both orders and the moments are pooled.

    >>> round(float(two_view_hscore([[1.0], [-1.0]], [[1.0], [-1.0]], ddof=0)), 4)
    0.5
    """
    a, b = _arrays.same_shape(a=a, b=b)
    if weights is not None:
        weights = jnp.tile(_arrays.row_weights(weights, "a", a), 2)
    sides = [jnp.concatenate([a, b]), jnp.concatenate([b, a])]
    return _hscore(sides, center, ddof, weights, axis_name, nested)


def multimodal_hscore(
    views: Sequence[ArrayLike],
    *,
    center: bool = True,
    ddof: int = 1,
    weights: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """Soft-HGR (Wang et al., 2019): `hscore` summed over the unordered pairs of (n, k) `views`.

    >>> x = [[1.0], [-1.0]]
    >>> round(float(multimodal_hscore([x, x, x], ddof=0)), 4)
    1.5
    """
    if len(views) < 2:
        raise ValueError(f"`views` must hold at least 2 arrays, but holds {len(views)}")
    checked = _arrays.same_shape(**{f"views[{i}]": view for i, view in enumerate(views)})
    return _hscore(checked, center, ddof, weights, axis_name)
