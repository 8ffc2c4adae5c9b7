"""Checks of shapes and types, and the small numerical pieces that the losses share."""

from collections.abc import Hashable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from fewshot_jax._runtime.checks import explained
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
    with explained(
        lambda: f"`{name}` must have shape (rows, width), but has shape {x.shape}", ValueError
    ):
        chex.assert_rank(x, 2)
        chex.assert_equal(0 in x.shape, False)
    return x


def needing(need: str, **arrays: Array) -> Any:
    """A block of Chex assertions about these arrays, whose failure names them."""

    def message() -> str:
        shapes = " and ".join(f"`{name}` has shape {x.shape}" for name, x in arrays.items())
        return f"{shapes}, but they must have {need}"

    return explained(message, ValueError)


def same_shape(**arrays: ArrayLike) -> list[Array]:
    checked = {name: matrix(name, x) for name, x in arrays.items()}
    with needing("the same shape", **checked):
        chex.assert_equal_shape(list(checked.values()))
    return list(checked.values())


def same_width(**arrays: ArrayLike) -> list[Array]:
    checked = {name: matrix(name, x) for name, x in arrays.items()}
    with needing("the same width", **checked):
        chex.assert_equal_shape_suffix(list(checked.values()), 1)
    return list(checked.values())


def per_row(name: str, values: Array, rows_name: str, rows: Array) -> Array:
    with needing(f"one entry of `{name}` a row", **{name: values, rows_name: rows}):
        chex.assert_shape(values, rows.shape[:1])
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
    # Fused into the sum, the transposition would take twenty times as long on a CPU.
    return gram(*primals), half + fence(fence(half).T)
