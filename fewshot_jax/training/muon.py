"""Muon's update (Jordan et al., 2024): momentum with its singular values brought near one."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fewshot_jax.losses._arrays import dot, gram

_POLYNOMIAL, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5


def orthogonalize(update: Array) -> Array:
    """Newton-Schulz on a kernel seen as (inputs, outputs), scaled to the size of an Adam step.

    Optax's version multiplies the whole matrix twice an iteration. Iterating on the small Gram
    matrix gives the same result with two such products in all, and a third of the time on a CPU.
    """
    x = update.reshape(-1, update.shape[-1])
    tall = x.shape[0] >= x.shape[1]
    x = (x if tall else x.T) / (jnp.linalg.norm(x) + 1e-8)
    a, b, c = _POLYNOMIAL
    moment = gram(x.T)
    identity = total = jnp.eye(len(moment))
    for iteration in range(_ITERATIONS):
        factor = a * identity + b * moment + c * dot(moment, moment)
        total = dot(total, factor) if iteration else factor
        moment = dot(dot(factor, moment), factor)
    x = dot(x, total * (0.2 * len(x) ** 0.5))
    return (x if tall else x.T).reshape(update.shape)


def muon(
    rate: optax.Schedule, momentum: float, weight_decay: float
) -> optax.GradientTransformation:
    return optax.chain(
        optax.trace(momentum, nesterov=True),
        optax.stateless(lambda updates, _: jax.tree.map(orthogonalize, updates)),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(rate),
    )
