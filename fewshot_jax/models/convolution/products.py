"""Matrix products whose gradients also take XLA's fast CPU path.

That path wants the left operand untransposed and both operands of one type. Automatic
differentiation keeps to neither, so the backward products are written out.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike


def mix(matrix: np.ndarray, x: Array) -> Array:
    """`matrix @ x` for a constant matrix; leading axes of `x` are a batch."""

    def apply(matrix: np.ndarray, x: Array) -> Array:
        constant = jnp.asarray(np.ascontiguousarray(matrix, x.dtype))
        return jnp.broadcast_to(constant, x.shape[:-2] + matrix.shape) @ x

    mixed = jax.custom_vjp(functools.partial(apply, matrix))
    mixed.defvjp(lambda x: (apply(matrix, x), None), lambda _, g: (apply(matrix.T, g),))
    return mixed(x)


def _matmul(a: Array, b: Array, dtype: DTypeLike) -> Array:
    # The barrier stops XLA from folding a transposition of `a` into the product.
    a = jax.lax.optimization_barrier(a.astype(dtype))
    return jnp.matmul(a, b.astype(dtype), preferred_element_type=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def product(a: Array, b: Array, dtype: DTypeLike) -> Array:
    """`a @ b`, multiplied in `dtype` and accumulated in float32."""
    return _matmul(a, b, dtype)


def _backward(dtype: DTypeLike, operands: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    a, b = operands
    return _matmul(g, b.mT, dtype).astype(a.dtype), _matmul(a.mT, g, dtype).astype(b.dtype)


product.defvjp(lambda a, b, dtype: (_matmul(a, b, dtype), (a, b)), _backward)
