"""Embedding any number of rows with a bounded number of compilations."""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fewshot_jax import losses
from fewshot_jax._runtime import backend
from fewshot_jax.data.augment import all_orientations
from fewshot_jax.models.heads import pair_logits

_BATCH_PIXELS, _ACCELERATOR_FACTOR = 48 * 32 * 32, 64
_BATCHES_A_DEVICE = 16


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def embed_batch(network: nn.Module, views: int, unit: bool, weights: Any, images: Array) -> Array:
    """uint8 (n, side, side, c) → (n, views × features), of unit length if `unit`."""
    variables, whitening = weights
    x = images / np.float32(255)
    if views > 1:
        x = all_orientations(x).reshape(-1, *x.shape[1:])
    features: Any = network.apply(variables, x)
    # Whitening magnifies faint directions, and with them an accelerator's rounding.
    features = (
        features if whitening is None else jnp.matmul(features, whitening, precision="highest")
    )
    features = losses.normalize(features) / views**0.5 if unit else features
    return features.reshape(images.shape[0], -1)


def largest_batch(on_a_cpu: int) -> int:
    """A CPU is fastest on what fits its caches; an accelerator needs far more to be kept busy."""
    return on_a_cpu if backend.is_cpu() else on_a_cpu * _ACCELERATOR_FACTOR


def batch_sizes(side: int, views: int) -> list[int]:
    """The only sizes that are compiled, smallest first."""
    usual = max(_BATCH_PIXELS // side**2, 16 if side <= 128 else 4) // views
    return sorted({1, max(usual // 8, 1), usual, largest_batch(usual)})


def on_each_device(weights: Any) -> Callable[[Any], Any]:
    """From a device to the weights there, which are copied once."""

    @functools.cache
    def placed(device: Any) -> Any:
        with jax.ensure_compile_time_eval():
            return jax.device_put(weights, device)

    return placed


def in_batches(
    embed: Callable[[Any, Any], Any], read: Callable[[slice], Any], count: int, sizes: list[int]
) -> Any:
    """`embed(device, batch)` over `count` rows. Devices take turns while the host reads on."""
    # Each device compiles the program for itself, which only enough batches repay.
    result, devices = None, jax.local_devices()[: max(count // sizes[-1] // _BATCHES_A_DEVICE, 2)]
    sizes = (
        sizes[-1:] if count > sizes[-1] else sizes
    )  # A last, small batch is not worth compiling.
    running: collections.deque[tuple[int, Any]] = collections.deque()

    def padded(x: np.ndarray) -> np.ndarray:
        size = next(size for size in sizes if size >= len(x))
        return x if size == len(x) else np.resize(x, (size, *x.shape[1:]))

    for start, device in zip(range(0, max(count, 1), sizes[-1]), itertools.cycle(devices)):
        batch = jax.tree.map(padded, read(slice(start, start + sizes[-1])))
        outputs = (
            embed(device, batch)
            if count
            else jax.eval_shape(lambda x, d=device: embed(d, x), batch)
        )
        if result is None:
            result = jax.tree.map(lambda x: np.empty((count, *x.shape[1:]), x.dtype), outputs)
        running.append((start, outputs))
        while count and len(running) > (2 * len(devices) if start + sizes[-1] < count else 0):
            first, outputs = running.popleft()
            for whole, part in zip(*map(jax.tree.leaves, (result, outputs)), strict=True):
                whole[first : first + len(part)] = np.asarray(part)[: count - first]
    return result


@functools.partial(jax.jit, static_argnums=0)
def compare_episodes(head: str, params: Any, queries: Array, support: Array) -> Array:
    return jax.vmap(functools.partial(pair_logits, head, params))(queries, support)
