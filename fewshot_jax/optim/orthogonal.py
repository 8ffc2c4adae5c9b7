"""Muon's update (Jordan et al., 2024): momentum with its singular values brought near one."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fewshot_jax.losses._arrays import dot, gram
from fewshot_jax.optim.koch import matrices

_POLYNOMIAL, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5


def _factor(x: Array) -> Array:
    """The square matrix by which Newton-Schulz multiplies a tall `x`, with the scale of Adam.

    Optax's version multiplies the whole matrix twice an iteration. Iterating on the small Gram
    matrix gives the same result with two such products in all, and a third of the time on a CPU.
    """
    a, b, c = _POLYNOMIAL
    moment = gram(x.T)
    norm = jnp.sqrt(jnp.trace(moment)) + 1e-8
    moment, identity = moment / norm**2, jnp.eye(len(moment))
    total = identity
    for iteration in range(_ITERATIONS):
        factor = a * identity + b * moment + c * dot(moment, moment)
        total = dot(total, factor) if iteration else factor
        moment = dot(dot(factor, moment), factor)
    return total * (0.2 * len(x) ** 0.5 / norm)


def _shared_out(matrices: list[Array], axis_name: Hashable) -> list[Array]:
    """Every matrix's `_factor`, each worked out by one device, with the work evenly spread."""
    costs = [(len(x) + 4 * _ITERATIONS * x.shape[1]) * x.shape[1] ** 2 for x in matrices]
    shares: list[list[int]] = [[] for _ in range(jax.lax.axis_size(axis_name))]
    for index in sorted(range(len(matrices)), key=lambda index: -costs[index]):
        min(shares, key=lambda share: sum(costs[each] for each in share)).append(index)

    def work(share: list[int]) -> list[Array]:
        return [
            _factor(x) if index in share else jnp.zeros((x.shape[1],) * 2)
            for index, x in enumerate(matrices)
        ]

    branches = [functools.partial(work, share) for share in shares]
    return jax.lax.psum(jax.lax.switch(jax.lax.axis_index(axis_name), branches), axis_name)


def orthogonalize(updates: Any, axis_name: Hashable | None = None) -> Any:
    """Newton-Schulz on each kernel of a tree, seen as (inputs, outputs).

    With `axis_name`, the devices along it must hold the same updates, and share the work.
    """
    kernels, tree = jax.tree.flatten(updates)
    flat = [kernel.reshape(-1, kernel.shape[-1]) for kernel in kernels]
    tall = [x if len(x) >= x.shape[1] else x.T for x in flat]
    factors = list(map(_factor, tall)) if axis_name is None else _shared_out(tall, axis_name)
    return jax.tree.unflatten(
        tree,
        [
            (dot(x, factor) if len(x) >= x.shape[1] else dot(factor, x)).reshape(kernel.shape)
            for kernel, x, factor in zip(kernels, flat, factors, strict=True)
        ],
    )


def muon(
    learning_rate: optax.ScalarOrSchedule,
    momentum: float = 0.9,
    weight_decay: float = 0.0,
    *,
    mask: Callable[[Any], Any] = matrices,
    axis_name: Hashable | None = None,
) -> optax.GradientTransformation:
    """Muon for the parameters in `mask`, by default all of two or more axes; AdamW for the rest."""
    orthogonal = optax.chain(
        optax.trace(momentum, nesterov=True),
        optax.stateless(lambda updates, _: orthogonalize(updates, axis_name)),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )
    adamw = optax.adamw(learning_rate, momentum, 0.99, weight_decay=weight_decay, mask=matrices)
    return optax.partition(
        {"kernel": orthogonal, "": adamw},
        lambda params: jax.tree.map(lambda chosen: "kernel" if chosen else "", mask(params)),
    )
