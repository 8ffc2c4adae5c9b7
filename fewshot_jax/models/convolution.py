"""Convolution as matrix products, and the one place that picks how.

Images here are (height, width, batch, channels). With the pixels outermost, a spatial transform is
one wide matrix product and needs no transposition.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from fewshot_jax.models import transforms
from fewshot_jax.models.fusion import materialize
from fewshot_jax.models.pooling import max_of, max_pool
from fewshot_jax.models.products import mix, product
from fewshot_jax.models.transforms import Axis

Pair = tuple[int, int]
Padding = tuple[Pair, Pair]

_MAX_UNFOLDED_CHANNELS = 4
# Below this many outputs a channel, transforming the kernel costs more than it saves.
_MIN_TRANSFORMED_OUTPUTS = 512
# Multiply-adds that a CPU does in the time it takes to write one number and read it again.
_MEMORY_COST = 40


def convolve(
    images: Array, kernel: Array, strides: Pair, padding: Padding, pool: bool, dtype: DTypeLike
) -> Array:
    """Convolve, then max-pool 2x2 if `pool`, by the fastest method for this shape and platform."""
    # An exported model's batch size is a symbol, which nothing can be planned for.
    on_cpu = jax.default_backend() == "cpu" and isinstance(images.shape[2], int)
    if on_cpu and images.shape[-1] <= _MAX_UNFOLDED_CHANNELS:
        return unfolded(images, kernel, strides, padding, pool, dtype)
    plan = _plan(images.shape, kernel.shape, padding) if on_cpu and strides == (1, 1) else None
    if plan:
        # Always float32: Winograd amplifies rounding, and memory, not arithmetic, is the limit.
        outputs = transformed(images.astype(jnp.float32), kernel, *plan)
    else:
        layouts = ("HWNC", "HWIO", "HWNC")
        outputs = jax.lax.conv_general_dilated(
            images.astype(dtype), kernel.astype(dtype), strides, padding, dimension_numbers=layouts
        )
    return max_pool(outputs) if pool else outputs


def unfolded(
    images: Array, kernel: Array, strides: Pair, padding: Padding, pool: bool, dtype: DTypeLike
) -> Array:
    """One product with the image's patches: best for the few channels of a first layer."""
    images = jnp.pad(images.astype(dtype), (*padding, (0, 0), (0, 0)))
    height, width, batch, channels = images.shape
    if pool:
        # The four outputs of a pooling window share one larger patch: a quarter of the unfolding.
        down, right = (((0, stride), (stride, 0)) for stride in strides)
        shifted = [jnp.pad(kernel, (y, x, (0, 0), (0, 0))) for y in down for x in right]
        kernel, strides = jnp.concatenate(shifted, -1), (2 * strides[0], 2 * strides[1])
    ys, xs = (
        np.arange(extent)[:, None] + np.arange(0, size - extent + 1, stride)
        for size, extent, stride in zip((height, width), kernel.shape[:2], strides, strict=True)
    )
    pixels = ys[:, None, None, :, None] * width + xs[None, :, None, None, :]
    planes = np.arange(channels)[:, None, None] * height * width
    # Left fused, whatever made the images would be computed again for every patch.
    patches = materialize(images.transpose(3, 0, 1, 2).reshape(-1, batch))[
        (pixels + planes).ravel()
    ]
    kernel = kernel.reshape(-1, kernel.shape[-1])
    outputs = product(patches.reshape(len(kernel), -1).T, kernel, dtype)
    if pool:
        outputs = max_of(outputs.reshape(len(outputs), 4, -1), (1,))
    return materialize(outputs.reshape(ys.shape[1], xs.shape[1], batch, -1))


Method = Callable[[Axis, Axis], transforms.Transform]


def transformed(images: Array, kernel: Array, method: Method, height: Axis, width: Axis) -> Array:
    """Stride-1 convolution in the domain of `method`, where it is one product a point."""
    transform = method(height, width)
    *_, batch, channels = images.shape
    features = kernel.shape[-1]
    row_points, column_points, taps = transform.kernel.shape
    groups = row_points * height.tiles

    x = mix(transform.rows, materialize(images).reshape(height.size, -1))
    x = mix(transform.columns, x.reshape(groups, -1, batch * channels))
    w = mix(transform.kernel.reshape(-1, taps), kernel.reshape(taps, -1))
    # Repeating the kernel for each row of tiles is cheaper than transposing the images.
    w = jnp.repeat(w.reshape(row_points, 1, -1), height.tiles, axis=1)
    points = groups * column_points
    y = product(x.reshape(points, -1, channels), w.reshape(points, channels, features), x.dtype)
    y = mix(transform.columns_back, y.reshape(groups, -1, batch * features))
    y = mix(transform.rows_back, y.reshape(transform.rows_back.shape[1], -1))
    return materialize(y.reshape(height.outputs, width.outputs, batch, features))


@functools.cache
def _plan(
    shape: tuple[int, ...], kernel_shape: tuple[int, ...], padding: Padding
) -> tuple[Method, Axis, Axis] | None:
    """The cheapest method and tiling by a count of work, or None where direct is cheaper."""
    *_, batch, channels = shape
    features = kernel_shape[-1]
    whole = [Axis(shape[i], kernel_shape[i], *padding[i], tile=1) for i in range(2)]
    outputs = whole[0].outputs * whole[1].outputs * batch
    taps = kernel_shape[0] * kernel_shape[1]
    if outputs < _MIN_TRANSFORMED_OUTPUTS or taps == 1:
        return None

    def cost(plan: tuple[Method, Axis, Axis]) -> float:
        method, height, width = plan
        products, parts = (1.5, 2) if method is transforms.fourier else (1, 1)
        points = products * height.points * width.points * height.tiles
        spatial = parts * width.size + height.size + 2 * _MEMORY_COST
        per_row = channels * features + (channels + features) * spatial
        return points * (width.tiles * batch * per_row + channels * features * 2 * _MEMORY_COST)

    def tilings(axis: Axis) -> list[Axis]:
        tiles = {-(-axis.outputs // count) for count in range(1, axis.outputs + 1)}
        return [axis._replace(tile=tile) for tile in sorted(tiles)]

    best = min(
        (
            (method, height, width)
            for height in tilings(whole[0])
            for width in tilings(whole[1])
            for method in (transforms.winograd, transforms.fourier)
            if method is transforms.fourier
            or max(height.points, width.points) <= transforms.MAX_WINOGRAD_POINTS
        ),
        key=cost,
    )
    return best if cost(best) < outputs * taps * channels * (features + 2 * _MEMORY_COST) else None
