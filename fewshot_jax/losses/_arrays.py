"""What the losses share: checks of their arguments, and small numerical pieces.

Values that can be seen are checked on the host, so a compiled loss pays nothing for it.
"""

from collections.abc import Hashable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from fewshot_jax._runtime.fusion import fence

AxisName = Hashable | None


def floats(name: str, x: ArrayLike) -> Array:
    """`x` in float32 or wider: half precision overflows in squares and sums."""
    try:
        x = jnp.asarray(x)
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{name}` must be an array of real numbers: {error}") from error
    if jnp.iscomplexobj(x):
        raise TypeError(f"`{name}` must be real, but has type {x.dtype} and shape {x.shape}")
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def matrix(name: str, x: ArrayLike) -> Array:
    x = floats(name, x)
    if x.ndim != 2 or 0 in x.shape:
        raise ValueError(f"`{name}` must have shape (rows, width), but has shape {x.shape}")
    return x


def require_shapes(fitting: bool, need: str, **arrays: Array) -> None:
    if not fitting:
        shapes = " and ".join(f"`{name}` has shape {x.shape}" for name, x in arrays.items())
        raise ValueError(f"{shapes}, but they must have {need}")


def same_shape(**arrays: ArrayLike) -> list[Array]:
    checked = {name: matrix(name, x) for name, x in arrays.items()}
    require_shapes(len({x.shape for x in checked.values()}) == 1, "the same shape", **checked)
    return list(checked.values())


def same_width(**arrays: ArrayLike) -> list[Array]:
    checked = {name: matrix(name, x) for name, x in arrays.items()}
    require_shapes(len({x.shape[1] for x in checked.values()}) == 1, "the same width", **checked)
    return list(checked.values())


def per_row(name: str, values: Array, rows_name: str, rows: Array) -> Array:
    both = {name: values, rows_name: rows}
    require_shapes(values.shape == rows.shape[:1], f"one entry of `{name}` a row", **both)
    return values


def gathered(batch: Any, axis_name: AxisName) -> Any:
    """The rows of every device along `axis_name`."""
    return batch if axis_name is None else jax.lax.all_gather(batch, axis_name, tiled=True)


def batch_mean(values: Array, axis_name: AxisName) -> Array:
    return values.mean() if axis_name is None else jax.lax.pmean(values.mean(), axis_name)


def pair_masks(labels: Array) -> tuple[Array, Array]:
    """Which pairs of distinct rows share a class, and which do not."""
    same = labels[:, None] == labels
    return same & ~jnp.eye(len(labels), dtype=bool), ~same


def masked_mean(values: Array, mask: Array) -> Array:
    """The mean where `mask` holds; zero where it holds nowhere."""
    return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(dtype=values.dtype), 1)


def safe_sqrt(x: Array) -> Array:
    """A square root whose gradient at zero is zero."""
    zero = x <= 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, x)))


def dot(a: Array, b: Array) -> Array:
    # GPUs and TPUs would otherwise round float32 operands to fewer bits.
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


@jax.custom_jvp
def gram(x: Array) -> Array:
    """`x @ x.T`, whose symmetry saves one of the two products in its gradient."""
    # The barrier keeps a caller's transposition out of the product, where it is slow on a CPU.
    x = jax.lax.optimization_barrier(x)
    return dot(x, x.T)


@gram.defjvp
def _gram_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    half = dot(tangents[0], primals[0].T)
    return gram(*primals), half + _transposed(half)


@jax.custom_jvp
def inner(a: Array, b: Array) -> Array:
    """`a @ b.T`, whose gradient has no product with a transposed left side."""
    return dot(a, b.T)


@inner.defjvp
def _inner_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    a, b = primals
    return inner(a, b), dot(tangents[0], b.T) + _transposed(dot(tangents[1], a.T))


def _transposed(x: Array) -> Array:
    # Fused into a sum or a product, the transposition would take many times as long on a CPU.
    return fence(fence(x).T)


def visible(x: Any) -> np.ndarray | None:
    """The values, before JAX narrows them; None where they are traced or lie on other hosts."""
    for leaf in jax.tree.leaves(x):
        if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_addressable", True):
            return None
    return np.asarray(x)


def _require(name: str, need: str, values: np.ndarray, valid: np.ndarray) -> None:
    if not valid.all():
        raise ValueError(f"`{name}` must be {need}, but holds {values[~valid][0]}")


def _integers(name: str, labels: ArrayLike) -> Any:
    seen = visible(labels)
    values = jnp.asarray(labels) if seen is None else seen
    if values.dtype.kind not in "iu":
        raise TypeError(f"`{name}` must be integers, but has type {values.dtype}")
    return values


def class_labels(**labels: ArrayLike) -> list[Array]:
    """Labels that are only compared. Those too wide for JAX are renumbered, all together."""
    given = [_integers(name, values) for name, values in labels.items()]
    seen = [x for x in given if isinstance(x, np.ndarray)]
    if any((x.astype(np.int32) != x).any() for x in seen):
        if len(seen) == len(given):
            # As Python integers, because NumPy would join int64 and uint64 as floats.
            classes = np.unique(np.concatenate([x.astype(object).ravel() for x in seen]))
            given = [np.searchsorted(classes, x.astype(object)) for x in seen]
        elif any((np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype)) != x).any() for x in seen):
            names = " and ".join(f"`{name}`" for name in labels)
            raise ValueError(f"{names} must fit in 32 bits where one of them is traced")
    return [jnp.asarray(x) for x in given]


def labelled_batch(
    embeddings: ArrayLike, labels: ArrayLike, axis_name: AxisName, name: str = "embeddings"
) -> tuple[Array, Array]:
    """Checked rows and their labels, gathered from every device along `axis_name`."""
    rows, [classes] = matrix(name, embeddings), class_labels(labels=labels)
    return gathered((rows, per_row("labels", classes, name, rows)), axis_name)


def table_rows(labels: ArrayLike, count: int, weights: ArrayLike | None = None) -> Array:
    """Labels that pick from `count` rows. One outside them that is not refused becomes `count`."""
    values = _integers("labels", labels)
    if isinstance(values, np.ndarray):
        inside = (values >= 0) & (values < count)
        counted = np.ones(values.shape) if weights is None else visible(weights)
        if counted is not None and counted.shape == values.shape:
            _require("labels", f"from 0 to {count - 1}", values, inside | (counted == 0))
        return jnp.asarray(np.where(inside, values.astype(np.int32), count))
    values = values.astype(int)  # `count` may not fit the labels' own type.
    return jnp.where((values >= 0) & (values < count), values, count)


def row_weights(weights: ArrayLike, rows_name: str, rows: Array) -> Array:
    checked = per_row("weights", floats("weights", weights), rows_name, rows)
    if (seen := visible(weights)) is not None:
        valid = (seen >= 0) & (seen.astype(float) <= np.finfo(checked.dtype).max)
        _require("weights", "finite and not negative", seen, valid)
    return jnp.where(checked < 0, jnp.nan, checked)


def sameness(same: ArrayLike) -> Array:
    """From 0 for different classes to 1 for the same, also where it is written as ±1."""
    checked = floats("same", same)
    if (seen := visible(same)) is not None and not np.isin(seen, (-1, 1)).all():
        _require("same", "from 0 to 1, or all ±1", seen, (seen >= 0) & (seen <= 1))
    checked = jnp.where(checked == -1, 0, checked)
    return jnp.where((checked < 0) | (checked > 1), jnp.nan, checked)


def number(name: str, value: Any, need: Literal["finite", "at least 0", "above 0"]) -> Any:
    """One number, which may be traced, as a learned temperature is."""
    if np.size(value) != 1:
        raise ValueError(f"`{name}` must be one number, but has shape {np.shape(value)}")
    if (seen := visible(value)) is not None:
        seen = seen.astype(float)
        bounds = {"finite": True, "at least 0": seen >= 0, "above 0": seen > 0}
        _require(name, "finite", seen, np.isfinite(seen))
        _require(name, need, seen, np.asarray(bounds[need]))
    return jnp.reshape(value, ()) if np.ndim(value) else value
