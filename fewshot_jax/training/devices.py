"""Everything that knows about devices and hosts: splitting batches, and agreement between hosts."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fewshot_jax._runtime import backend
from fewshot_jax._runtime.fusion import fence

AXIS = "devices"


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


@jax.custom_vjp
def all_rows(x: Array) -> Array:
    """Inside a mapped function: every device's rows, for a loss that each computes alike."""
    return jax.lax.all_gather(x, AXIS, tiled=True)


# Equal losses have equal gradients, so their sum over the devices needs no exchange.
all_rows.defvjp(lambda x: (all_rows(x), None), lambda _, g: (jax.device_count() * device_rows(g),))


def _mean[Tree](tree: Tree) -> Tree:
    if jax.process_count() == 1:
        return jax.lax.pmean(tree, AXIS)
    # Between hosts, even the smallest exchange is slow, so all the arrays go as one.
    flat, restore = ravel_pytree(jax.tree.map(lambda x: fence(x.ravel()), tree))
    means = restore(jax.lax.pmean(flat, AXIS))
    return jax.tree.map(lambda mean, x: fence(mean).reshape(x.shape), means, tree)


@jax.custom_vjp
def with_mean_gradient[Tree](params: Tree) -> Tree:
    """Inside a mapped function: the identity, whose gradient is the mean of all devices'."""
    return params


with_mean_gradient.defvjp(lambda params: (params, None), lambda _, g: (_mean(g),))


@functools.cache
def _placer() -> Callable[..., Any]:
    return jax.pmap(lambda x, _: x, AXIS, in_axes=(None, 0), out_axes=None)


def replicate[Tree](tree: Tree) -> Tree:
    """A copy on every device, placed as `parallel` returns it, so that it compiles once."""
    return _placer()(tree, np.zeros(jax.local_device_count(), np.int32))


def snapshot[Tree](tree: Tree) -> Tree:
    """A copy of replicated arrays that outlives the next step, and stays on an accelerator."""
    if backend.is_cpu():
        return jax.tree.map(np.array, tree)
    return jax.tree.map(lambda x: jax.device_put(x.addressable_data(0), may_alias=False), tree)


def parallel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Map `function(state, shared, shards)` over all devices. Only `shards` is split.

    The state's buffers are reused for the result, which must be the same on every device.
    """
    return jax.pmap(function, AXIS, in_axes=(None, None, 0), out_axes=None, donate_argnums=0)


def mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), (AXIS,))


def split_rows[Tree](tree: Tree) -> Tree:
    """Inside a `partitioned` function: keep each row on one device."""
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh(), PartitionSpec(AXIS)))


def everywhere[Tree](tree: Tree) -> Tree:
    """Inside a `partitioned` function: keep a whole copy on every device."""
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh(), PartitionSpec()))


def partitioned(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `parallel`, but `function` is given all devices' shards, and the compiler splits its work.

    Its result is therefore that of one device, whatever it computes.
    """
    devices, specs = mesh(), (PartitionSpec(), PartitionSpec(), PartitionSpec(AXIS))
    placed = tuple(NamedSharding(devices, spec) for spec in specs)
    compiled = jax.jit(function, in_shardings=placed, out_shardings=placed[0], donate_argnums=0)

    def over_hosts(*arguments: Any) -> Any:
        joined = multihost_utils.host_local_array_to_global_array(arguments, devices, specs)
        results = compiled(*joined)
        return multihost_utils.global_array_to_host_local_array(results, devices, specs[0])

    return compiled if jax.process_count() == 1 else over_hosts


def any_host(*flags: bool) -> list[bool]:
    """For each flag, whether some host has raised it."""
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(0).tolist()


def from_primary[Tree](tree: Tree) -> Tree:
    return tree if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(tree)
