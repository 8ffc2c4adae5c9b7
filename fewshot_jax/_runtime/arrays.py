"""For arithmetic that NumPy runs on the host and JAX traces for an export, from the same lines."""

from typing import Any

import numpy as np


def namespace(x: Any) -> Any:
    """`numpy`, or `jax.numpy` for a JAX array."""
    return x.__array_namespace__()


def unit_rows(x: Any) -> Any:
    """The last axis scaled to unit length. A zero row stays zero."""
    return x / namespace(x).linalg.norm(x, axis=-1, keepdims=True).clip(1e-30)


def widened(x: Any) -> Any:
    """In float64 on the host. An export stays in float32, which every device has."""
    return x.astype(np.float64) if isinstance(x, np.ndarray) else x
