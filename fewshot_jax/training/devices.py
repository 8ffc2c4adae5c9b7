"""Everything that knows about devices and hosts: `pmap`, shards, and agreement between hosts."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from fewshot_jax._runtime import backend

AXIS = "devices"
Tree = TypeVar("Tree")


def is_primary() -> bool:
    """Whether this host writes the results."""
    return jax.process_index() == 0


def padded_size(rows: int) -> int:
    return rows + -rows % jax.device_count()


def host_rows(rows: int) -> slice:
    """This host's part of a padded global batch."""
    share = rows // jax.process_count()
    return slice(jax.process_index() * share, (jax.process_index() + 1) * share)


def device_rows(x: Array) -> Array:
    """Inside a mapped function: this device's part of a padded global batch."""
    share = len(x) // jax.device_count()
    return jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(AXIS) * share, share)


@functools.cache
def _placer() -> Callable[..., Any]:
    return jax.pmap(lambda x, _: x, AXIS, in_axes=(None, 0), out_axes=None)


def replicate(tree: Tree) -> Tree:
    """A copy on every device, placed as `parallel` returns it, so that it compiles once."""
    return _placer()(tree, np.zeros(jax.local_device_count(), np.int32))


def kept(tree: Tree) -> Tree:
    """A copy of replicated arrays that outlives the next step, and stays on an accelerator."""
    if backend.is_cpu():
        return jax.tree.map(np.array, tree)
    return jax.tree.map(lambda x: jax.device_put(x.addressable_data(0), may_alias=False), tree)


def parallel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Map `function(state, shared, shards)` over all devices. Only `shards` is split.

    The state's buffers are reused for the result, which must be the same on every device.
    """
    return jax.pmap(function, AXIS, in_axes=(None, None, 0), out_axes=None, donate_argnums=0)


def any_host(*flags: bool) -> list[bool]:
    """For each flag, whether some host has raised it."""
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(0).tolist()


def from_primary(tree: Tree) -> Tree:
    return tree if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(tree)
