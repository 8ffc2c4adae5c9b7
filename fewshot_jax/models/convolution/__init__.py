"""The one place that picks how to convolve: on a CPU, always as matrix products.

There, images are (height, width, batch, channels). With the pixels outermost, a spatial transform
is one wide matrix product and needs no transposition.
"""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from fewshot_jax._runtime import backend
from fewshot_jax._runtime.fusion import materialize
from fewshot_jax.models.convolution import transforms
from fewshot_jax.models.convolution.patches import Padding, Pair, shifted, unfolded
from fewshot_jax.models.convolution.pooling import max_pool
from fewshot_jax.models.convolution.transforms import Axis, Method, transformed

Layout = Literal["NHWC", "HWNC"]
_MAX_UNFOLDED_CHANNELS = 4
# Below this many outputs a channel, transforming the kernel costs more than it saves.
_MIN_TRANSFORMED_OUTPUTS = 512
# Multiply-adds that a CPU does in the time it takes to write one number and read it again.
_MEMORY_COST = 40
# On a few images, reading the kernel is most of the work, and small tiles keep it small.
_MAX_READY_PIXELS, _READY_TILE = 2048, 4


def fastest_layout(batch: Any) -> Layout:
    """For a stack of convolutions. An exported model's batch is a symbol, and runs anywhere."""
    return "HWNC" if backend.is_cpu() and isinstance(batch, int) else "NHWC"


def convolve(
    images: Array,
    kernel: Array,
    strides: Pair,
    padding: Any,
    layout: Layout,
    pool: bool = False,
    dtype: DTypeLike = jnp.float32,
    ready: Array | None = None,
) -> Array:
    """Convolve, then max-pool 2x2 if `pool`, by the fastest method for this shape and platform.

    `ready` is `winograd_kernel(kernel)`, where the kernel no longer changes.
    """
    if isinstance(padding, str):
        sides = images.shape[layout.index("H") :][:2]
        padding = jax.lax.padtype_to_pads(sides, kernel.shape[:2], strides, padding)
    (top, bottom), (left, right) = [(padding,) * 2] * 2 if isinstance(padding, int) else padding
    padding = (int(top), int(bottom)), (int(left), int(right))
    if fastest_layout(images.shape[layout.index("N")]) == "NHWC":
        operands = images.astype(dtype), kernel.astype(dtype)
        names = layout, "HWIO", layout
        outputs = jax.lax.conv_general_dilated(*operands, strides, padding, dimension_numbers=names)
        window = [1 + (axis in "HW") for axis in layout]
        if pool:
            return jax.lax.reduce_window(outputs, -np.inf, jax.lax.max, window, window, "VALID")
        return outputs
    if layout == "HWNC":
        return _by_products(images, kernel, strides, padding, pool, dtype, ready)
    images = materialize(images).transpose(1, 2, 0, 3)
    outputs = _by_products(images, kernel, strides, padding, pool, dtype, ready)
    return materialize(outputs.transpose(2, 0, 1, 3))


def in_place_of_xla(
    images: Array, kernel: Array, strides: Any, padding: Any, **options: Any
) -> Array:
    """For `nn.Conv`'s `conv_general_dilated`. What `convolve` cannot do is left to XLA."""
    dilations = [*options["lhs_dilation"], *options["rhs_dilation"]]
    plain = max(*dilations, options["feature_group_count"]) == 1 and options["precision"] is None
    grows = isinstance(padding, str) or np.min(padding) >= 0
    if (
        images.ndim != 4
        or not plain
        or not grows
        or images.dtype not in (jnp.float32, jnp.bfloat16)
    ):
        return jax.lax.conv_general_dilated(images, kernel, strides, padding, **options)
    outputs = convolve(images, kernel, tuple(strides), padding, "NHWC", dtype=images.dtype)
    return outputs.astype(images.dtype)


def _by_products(
    images: Array,
    kernel: Array,
    strides: Pair,
    padding: Padding,
    pool: bool,
    dtype: DTypeLike,
    ready: Array | None,
) -> Array:
    if images.shape[-1] <= _MAX_UNFOLDED_CHANNELS:
        return unfolded(images, kernel, strides, padding, pool, dtype)
    if strides == (1, 1) and ready is not None and np.prod(images.shape[:3]) <= _MAX_READY_PIXELS:
        axes = (Axis(images.shape[i], 3, *padding[i], _READY_TILE) for i in range(2))
        outputs = transformed(images.astype(jnp.float32), ready, transforms.winograd, *axes)
    elif strides == (1, 1) and (plan := _plan(images.shape, kernel.shape, padding)):
        # Always float32: Winograd amplifies rounding, and memory, not arithmetic, is the limit.
        outputs = transformed(images.astype(jnp.float32), kernel.astype(jnp.float32), *plan)
    else:
        outputs = shifted(images, kernel, strides, padding, dtype)
    return max_pool(outputs) if pool else outputs


def winograd_kernel(kernel: np.ndarray) -> np.ndarray | None:
    """A 3x3 kernel in Winograd's domain, as (points, channels, features); None for others."""
    if kernel.shape[:-2] != (3, 3) or kernel.shape[2] <= _MAX_UNFOLDED_CHANNELS:
        return None
    axis = Axis(_READY_TILE, 3, 1, 1, _READY_TILE)
    matrix = transforms.winograd(axis, axis).kernel.reshape(-1, 9).astype(np.float32)
    return (matrix @ kernel.reshape(9, -1)).reshape(-1, *kernel.shape[2:])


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
