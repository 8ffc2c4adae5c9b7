"""Matrix products on XLA's fast CPU path, and convolution as one product with the images' patches.

That path wants both operands of one type. Automatic differentiation does not keep to that, and it
finds a kernel's gradient transposed, which the optimiser would then read across its rows. So the
backward products are written out. Images are (height, width, batch, channels).
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from fewshot_jax._runtime.fusion import materialize
from fewshot_jax.models.convolution.pooling import max_of_four

Pair = tuple[int, int]
Padding = tuple[Pair, Pair]


def mix(matrix: np.ndarray, x: Array) -> Array:
    """`matrix @ x` for a constant matrix; leading axes of `x` are a batch."""

    def apply(matrix: np.ndarray, x: Array) -> Array:
        constant = jnp.asarray(np.ascontiguousarray(matrix, x.dtype))
        return jnp.broadcast_to(constant, x.shape[:-2] + matrix.shape) @ x

    mixed = jax.custom_vjp(functools.partial(apply, matrix))
    mixed.defvjp(lambda x: (apply(matrix, x), None), lambda _, g: (apply(matrix.T, g),))
    return mixed(x)


def _matmul(a: Array, b: Array, dtype: DTypeLike) -> Array:
    return jnp.matmul(a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def product(a: Array, b: Array, dtype: DTypeLike) -> Array:
    """`a @ b`, multiplied in `dtype` and accumulated in float32."""
    return _matmul(a, b, dtype)


def _backward(dtype: DTypeLike, operands: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    a, b = operands
    return _matmul(g, b.mT, dtype).astype(a.dtype), _matmul(a.mT, g, dtype).astype(b.dtype)


product.defvjp(lambda a, b, dtype: (_matmul(a, b, dtype), (a, b)), _backward)


def shifted(images: Array, kernel: Array, strides: Pair, padding: Padding) -> Array:
    """One product with a shifted copy of the images for each tap: for strides and tiny inputs."""
    images = materialize(jnp.pad(images, (*padding, (0, 0), (0, 0))))
    height, width = (images.shape[i] - kernel.shape[i] + 1 for i in range(2))
    copies = [
        jax.lax.slice(
            images, (y, x, 0, 0), (y + height, x + width, *images.shape[2:]), (*strides, 1, 1)
        )
        for y, x in np.ndindex(kernel.shape[:2])
    ]
    patches = materialize(jnp.concatenate(copies, -1))
    depth = patches.shape[-1]
    outputs = product(patches.reshape(-1, depth), kernel.reshape(depth, -1), images.dtype)
    return materialize(outputs.reshape(*patches.shape[:3], -1))


def unfolded(images: Array, kernel: Array, strides: Pair, padding: Padding, pool: bool) -> Array:
    """One product with the image's patches: best for the few channels of a first layer."""
    images = jnp.pad(images, (*padding, (0, 0), (0, 0)))
    height, width, batch, channels = images.shape
    kernels = [kernel]
    if pool:
        # The four outputs of a pooling window share one larger patch: a quarter of the unfolding.
        down, right = (((0, stride), (stride, 0)) for stride in strides)
        kernels = [jnp.pad(kernel, (y, x, (0, 0), (0, 0))) for y in down for x in right]
        strides = 2 * strides[0], 2 * strides[1]
    ys, xs = (
        np.arange(extent)[:, None] + np.arange(0, size - extent + 1, stride)
        for size, extent, stride in zip((height, width), kernels[0].shape[:2], strides, strict=True)
    )
    pixels = ys[:, None, None, :, None] * width + xs[None, :, None, None, :]
    planes = np.arange(channels)[:, None, None] * height * width
    # Left fused, whatever made the images would be computed again for every patch.
    patches = materialize(images.transpose(3, 0, 1, 2).reshape(-1, batch))[
        (pixels + planes).ravel()
    ]
    patches = materialize(patches.reshape(-1, ys.shape[1] * xs.shape[1] * batch)).T
    each = [product(patches, k.reshape(-1, kernel.shape[-1]), images.dtype) for k in kernels]
    outputs = max_of_four(each) if pool else each[0]
    return materialize(outputs.reshape(ys.shape[1], xs.shape[1], batch, -1))
