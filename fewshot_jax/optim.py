"""Optax schedules and optimisers: Koch's SGD with settings for each layer, and Muon."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fewshot_jax.errors import FewshotError
from fewshot_jax.losses._arrays import dot, gram

__all__ = [
    "LayerSettings",
    "l2_penalty",
    "layerwise_sgd",
    "matrices",
    "momentum_ramp",
    "momentum_sgd",
    "muon",
    "per_layer",
    "step_decay",
    "warmup_and_decay",
]


def step_decay(initial: float = 1e-3, rate: float = 0.99, every: int = 5000) -> optax.Schedule:
    """A learning rate that is multiplied by `rate` every `every` steps.

    >>> [round(float(step_decay()(step)), 6) for step in (4999, 5000)]
    [0.001, 0.00099]
    """
    return optax.exponential_decay(initial, every, rate, staircase=True)


def momentum_ramp(
    initial: float = 0.5, increment: float = 0.01, every: int = 5000, final: float = 0.9
) -> optax.Schedule:
    """A momentum that rises by `increment` every `every` steps, up to `final`.

    >>> [round(float(momentum_ramp()(step)), 2) for step in (0, 5000, 500_000)]
    [0.5, 0.51, 0.9]
    """
    return lambda step: jnp.minimum(initial + increment * (step // every), final)


def momentum_sgd(
    learning_rate: optax.ScalarOrSchedule, momentum: optax.ScalarOrSchedule
) -> optax.GradientTransformation:
    """SGD as Keras has it: v ← momentum · v − rate · gradient, then w ← w + v.

    `optax.sgd` scales the whole velocity by the current rate, which differs once the rate changes.
    """
    velocity = optax.inject_hyperparams(optax.trace, static_args=("nesterov",))(decay=momentum)
    return optax.chain(optax.scale_by_learning_rate(learning_rate), velocity)


def l2_penalty(strength: float) -> optax.GradientTransformation:
    """Add the gradient of strength · Σw² for every matrix or kernel. Biases go free."""
    return optax.add_decayed_weights(2 * strength, mask=matrices)


def matrices(params: Any) -> Any:
    """An Optax mask of the parameters that have two or more axes."""
    return jax.tree.map(lambda leaf: jnp.ndim(leaf) > 1, params)


def per_layer(
    layers: Mapping[str, optax.GradientTransformation], default: optax.GradientTransformation
) -> optax.GradientTransformation:
    """Give each parameter the transformation of the innermost name on its path in `layers`."""

    def names(path: tuple[Any, ...]) -> list[str]:
        return [jax.tree_util.keystr((key,), simple=True) for key in reversed(path)]

    def labels(params: Any) -> Any:
        known = {name for path, _ in jax.tree.leaves_with_path(params) for name in names(path)}
        if unknown := set(layers) - known:
            raise FewshotError(f"The parameters have no layer named {min(unknown)!r}.")
        return jax.tree.map_with_path(
            lambda path, _: next((name for name in names(path) if name in layers), ""), params
        )

    return optax.partition({**layers, "": default}, labels)


class LayerSettings(NamedTuple):
    """One layer's initial learning rate, final momentum, and λ in the penalty λΣw²."""

    rate: float = 1e-3
    momentum: float = 0.9
    penalty: float = 0.0


def layerwise_sgd(
    layers: Mapping[str, LayerSettings],
    default: LayerSettings = LayerSettings(),  # noqa: B008  (immutable)
    *,
    every: int = 5000,
) -> optax.GradientTransformation:
    """Koch's SGD with a rate, final momentum and penalty for each named layer.

    Every layer follows `step_decay` and `momentum_ramp` with period `every`.

    >>> params = {"conv": {"kernel": jnp.ones((1, 1))}, "head": {"kernel": jnp.ones((1, 1))}}
    >>> optimizer = layerwise_sgd({"conv": LayerSettings(rate=0.5)}, LayerSettings(rate=0.25))
    >>> updates, _ = optimizer.update(params, optimizer.init(params), params)
    >>> updates["conv"]["kernel"].item(), updates["head"]["kernel"].item()
    (-0.5, -0.25)
    """

    def sgd(settings: LayerSettings) -> optax.GradientTransformation:
        rate = step_decay(settings.rate, every=every)
        momentum = momentum_ramp(every=every, final=settings.momentum)
        return optax.chain(l2_penalty(settings.penalty), momentum_sgd(rate, momentum))

    return per_layer({name: sgd(settings) for name, settings in layers.items()}, sgd(default))


def warmup_and_decay(peak: float, steps: int, warmup: float = 0.1) -> optax.Schedule:
    """A rate that rises for the share `warmup` of `steps`, then falls straight to zero."""
    turn = int(warmup * steps)
    rise, fall = (
        optax.linear_schedule(peak / 25, peak, turn),
        optax.linear_schedule(peak, 0, steps - turn),
    )
    return optax.join_schedules([rise, fall], [turn])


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
