"""A picture's colours as a few numbers. A self-supervised backbone has learned to ignore them."""

import jax.numpy as jnp
import numpy as np
from jax import Array

HUES, LEVELS = 12, 2
_POOL = 2


def histogram(images: Array) -> Array:
    """(n, height, width, 3) in [0, 1] to (n, hues × levels): unit length; less if all is grey."""
    x = images[:, ::_POOL, ::_POOL].reshape(images.shape[0], -1, 3)
    red, green, blue = x[..., 0], x[..., 1], x[..., 2]
    a, b = red - (green + blue) / 2, (green - blue) * 0.75**0.5
    chroma, light = jnp.hypot(a, b), x.max(-1)
    angles = 2 * np.pi * np.arange(HUES)[:, None] / HUES
    nearness = (a[:, None] * np.cos(angles) + b[:, None] * np.sin(angles)) / (
        chroma[:, None] + 1e-6
    )
    hues = jnp.maximum(nearness, 0) ** 16 * jnp.maximum(chroma - 0.08, 0)[:, None]
    counts = (hues @ jnp.stack([light, 1 - light], -1)).reshape(x.shape[0], -1) / x.shape[1]
    return jnp.sqrt(counts / (counts.sum(1, keepdims=True) + 1e-3))
