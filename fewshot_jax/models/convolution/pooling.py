"""Max-pooling whose gradient is one pass over the outputs. The first of tied entries gets it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fewshot_jax._runtime.fusion import materialize


def max_pool(images: Array) -> Array:
    """2x2 max-pool of (height, width, batch, channels). An odd last row or column is dropped."""
    height, width = images.shape[0] // 2, images.shape[1] // 2
    windows = images[: 2 * height, : 2 * width].reshape(height, 2, width, 2, -1)
    pooled = materialize(_window_max(materialize(windows)))
    return materialize(pooled.reshape(height, width, *images.shape[2:]))


def max_pool_batch_first(images: Array) -> Array:
    """`max_pool` of (batch, height, width, channels)."""
    count, height, width, channels = images.shape
    rows = images[:, : height - height % 2].reshape(-1, width, 1, channels)
    return max_pool(rows).reshape(count, height // 2, width // 2, channels)


def max_of_four(candidates: Sequence[Array]) -> Array:
    """The element-wise maximum of four arrays of one shape."""
    # Flat, because a loop over rows of fewer than 64 numbers is unrolled and not vectorised.
    flat = [materialize(each.ravel()) for each in candidates]
    return materialize(_max_of_four(flat)).reshape(candidates[0].shape)


def _best_and_winner(candidates: Sequence[Array]) -> tuple[Array, Array]:
    best, *others = candidates
    winner = jnp.zeros(best.shape, jnp.int8)
    for place, other in enumerate(others, 1):
        winner = jnp.where(other > best, jnp.int8(place), winner)
        best = jnp.maximum(best, other)
    return best, materialize(winner)


def _in_windows(windows: Array) -> tuple[Array, Array]:
    return _best_and_winner([windows[:, y, None, :, x, None] for y in (0, 1) for x in (0, 1)])


_PLACES = np.arange(4, dtype=np.int8)

_window_max = jax.custom_vjp(lambda windows: _in_windows(windows)[0])
_window_max.defvjp(
    _in_windows, lambda winner, g: (jnp.where(winner == _PLACES.reshape(2, 1, 2, 1), g, 0),)
)

_max_of_four = jax.custom_vjp(lambda candidates: _best_and_winner(candidates)[0])
_max_of_four.defvjp(
    _best_and_winner, lambda winner, g: ([jnp.where(winner == place, g, 0) for place in _PLACES],)
)
