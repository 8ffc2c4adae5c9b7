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
from fewshot_jax._runtime import backend, terminal
from fewshot_jax.data import rows
from fewshot_jax.data.augment import all_orientations
from fewshot_jax.models.heads import pair_logits

_BATCH_PIXELS, _ACCELERATOR_DOUBLINGS = 96 * 32 * 32, 5
_BATCH_NUMBERS, _MAX_BATCH = 1 << 18, 1024
_BATCHES_A_DEVICE = 16


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def embed_pixels(network: nn.Module, views: int, unit: bool, weights: Any, images: Array) -> Array:
    """uint8 (n, side, side, c) → (n, views × features), of unit length if `unit`."""
    variables, whitening = weights
    x = images / np.float32(255)
    if views > 1:
        x = all_orientations(x).reshape(-1, *x.shape[1:])
    features: Any = network.apply(variables, x)
    if whitening is not None:
        # Whitening magnifies faint directions, and with them an accelerator's rounding.
        features = jnp.matmul(features, whitening, precision="highest")
    if unit:
        features = losses.normalize(features) / views**0.5
    return features.reshape(images.shape[0], -1) if views > 1 else features


def _with_larger(sizes: set[int]) -> list[int]:
    """A CPU is fastest on what fits its caches, and an accelerator needs far more to be kept busy.

    There the sizes double, so that no batch is mostly padding.
    """
    doublings = 0 if backend.is_cpu() else _ACCELERATOR_DOUBLINGS
    return sorted(sizes | {max(sizes) << count for count in range(doublings + 1)})


def sizes_for_images(side: int, views: int) -> list[int]:
    """The only batch sizes that are compiled, smallest first."""
    usual = max(_BATCH_PIXELS // side**2, 16 if side <= 128 else 4) // views or 1
    return _with_larger({1, max(usual // 8, 1), usual})


def sizes_for_arrays(example: Any) -> list[int]:
    """`sizes_for_images`, for rows like those of this batch."""
    numbers = sum(np.prod(x.shape[1:], dtype=int) for x in jax.tree.leaves(example))
    return _with_larger({8, int(np.clip(_BATCH_NUMBERS // max(numbers, 1), 16, _MAX_BATCH))})


def on_each_device(weights: Any) -> Callable[[Any], Any]:
    """From a device to the weights there, which are copied once."""

    @functools.cache
    def placed(device: Any) -> Any:
        with jax.ensure_compile_time_eval():
            return jax.device_put(weights, device)

    return placed


def in_batches(
    program: Callable[[Any, Any], Any],
    weights_on: Callable[[Any], Any],
    inputs: Any,
    sizes: list[int],
    progress: bool = False,
) -> Any:
    """`program(weights, batch)` over all rows. Devices take turns while the host reads on."""
    count = rows.count(inputs)
    size = next((size for size in sizes if size >= count), sizes[-1])
    # Each device compiles the program for itself, which only enough batches repay.
    devices = jax.local_devices()[: max(count // size // _BATCHES_A_DEVICE, 2)]

    def batch(start: int) -> Any:
        part = rows.take(inputs, slice(start, start + size))
        if start + size <= count:
            return part
        return jax.tree.map(lambda x: np.resize(x, (size, *x.shape[1:])), part)

    def allocate(like: Any) -> Any:
        return jax.tree.map(lambda x: np.empty((count, *x.shape[1:]), x.dtype), like)

    if not count:
        return allocate(jax.eval_shape(program, weights_on(devices[0]), batch(0)))
    result = None
    running: collections.deque[tuple[int, Any]] = collections.deque()
    lengthy = progress and count > _BATCHES_A_DEVICE * size
    with terminal.progress("embedding", count, shown=None if lengthy else False) as show:
        for start, device in zip(range(0, count, size), itertools.cycle(devices)):
            running.append((start, program(weights_on(device), batch(start))))
            while len(running) > (2 * len(devices) if start + size < count else 0):
                first, outputs = running.popleft()
                result = allocate(outputs) if result is None else result
                for whole, part in zip(*map(jax.tree.leaves, (result, outputs)), strict=True):
                    whole[first : first + size] = np.asarray(part)[: count - first]
                show(min(first + size, count), "")
    return result


@functools.partial(jax.jit, static_argnums=0)
def compare_episodes(head: str, params: Any, queries: Array, support: Array) -> Array:
    return jax.vmap(functools.partial(pair_logits, head, params))(queries, support)
