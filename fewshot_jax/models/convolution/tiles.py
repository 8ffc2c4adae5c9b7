"""Convolution of (height, width, batch, channels) by tiles, in Winograd's or Fourier's domain."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from fewshot_jax._runtime.fusion import materialize
from fewshot_jax.models.convolution import transforms
from fewshot_jax.models.convolution.products import mix, product
from fewshot_jax.models.convolution.transforms import Axis

Method = Callable[[Axis, Axis], transforms.Transform]


def transformed(images: Array, kernel: Array, method: Method, height: Axis, width: Axis) -> Array:
    """Stride-1 convolution in the domain of `method`, where it is one product a point.

    A kernel with three axes is in that domain already.
    """
    transform = method(height, width)
    *_, batch, channels = images.shape
    features = kernel.shape[-1]
    row_points, column_points, taps = transform.kernel.shape
    groups = row_points * height.tiles

    x = mix(transform.rows, materialize(images).reshape(height.size, -1))
    x = mix(transform.columns, x.reshape(groups, -1, batch * channels))
    if kernel.ndim == 3:
        x = x.reshape(row_points, height.tiles, column_points, -1).swapaxes(1, 2)
        y = product(x.reshape(len(kernel), -1, channels), kernel, x.dtype)
        y = y.reshape(row_points, column_points, height.tiles, -1).swapaxes(1, 2)
    else:
        w = mix(transform.kernel.reshape(-1, taps), kernel.reshape(taps, -1))
        # Repeating the kernel for each row of tiles is cheaper than transposing many images.
        w = jnp.repeat(w.reshape(row_points, 1, -1), height.tiles, axis=1)
        w = materialize(w.reshape(groups * column_points, channels, features))
        y = product(x.reshape(len(w), -1, channels), w, x.dtype)
    y = mix(transform.columns_back, y.reshape(groups, -1, batch * features))
    y = mix(transform.rows_back, y.reshape(transform.rows_back.shape[1], -1))
    return materialize(y.reshape(height.outputs, width.outputs, batch, features))
