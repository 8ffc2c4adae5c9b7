"""Max-pooling whose gradient is one pass over the outputs."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fewshot_jax.models.fusion import materialize


def max_pool(images: Array) -> Array:
    """2x2 max-pool of (height, width, batch, channels). An odd last row or column is dropped."""
    height, width = images.shape[0] // 2, images.shape[1] // 2
    windows = images[: 2 * height, : 2 * width].reshape(height, 2, width, 2, -1)
    return materialize(max_of(windows, (1, 3)).reshape(height, width, *images.shape[2:]))


def max_of(x: Array, axes: tuple[int, ...]) -> Array:
    """The maximum over a few short axes. The first of tied entries gets the whole gradient."""
    window = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
    return materialize(_window_max(materialize(x), window)).squeeze(axes)


def _forward(x: Array, window: tuple[int, ...]) -> tuple[Array, Array]:
    choices = [[slice(i, i + 1) for i in range(n)] if n > 1 else [slice(None)] for n in window]
    best, *others = (x[index] for index in itertools.product(*choices))
    winner = jnp.zeros(best.shape, jnp.int8)
    for place, other in enumerate(others, 1):
        winner = jnp.where(other > best, jnp.int8(place), winner)
        best = jnp.maximum(best, other)
    return best, winner


def _backward(window: tuple[int, ...], winner: Array, g: Array) -> tuple[Array]:
    places = np.arange(np.prod(window), dtype=np.int8).reshape(window)
    return (jnp.where(materialize(winner) == places, g, 0),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _window_max(x: Array, window: tuple[int, ...]) -> Array:
    return _forward(x, window)[0]


_window_max.defvjp(_forward, _backward)
