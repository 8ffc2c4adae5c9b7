"""Running any Linen module in training or in inference, whatever it calls the switch."""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fewshot_jax._runtime import backend
from fewshot_jax.models import convolution

SHARED_RNG = "shared_by_devices"


class TrainingRows(NamedTuple):
    """What the step knows of its rows. A callable that takes `training_rows` is given this."""

    seeds: Array  # one a row, so that a row's randomness does not depend on its device
    weights: Array  # 0 for padding
    axis_name: Hashable | None = None
    labels: Any = None  # the sampler's, which count each orientation of a class as a class
    orientations: Any = None


def is_ours(module: Any) -> bool:
    return type(module).__module__.startswith("fewshot_jax.models")


def offered(function: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """The options that `function` has a parameter for."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in options.items() if name in parameters}


def switches(module: nn.Module, train: bool, **more: Any) -> dict[str, Any]:
    names = dict.fromkeys(("train", "training", "is_training"), train)
    return offered(module.__call__, **names, deterministic=not train, **more)  # type: ignore[operator]


@contextlib.contextmanager
def _with(module: nn.Module, **attributes: Any) -> Iterator[None]:
    earlier = {name: getattr(module, name) for name in attributes}
    vars(module).update(attributes)
    try:
        yield
    finally:
        vars(module).update(earlier)


def _own_rows(layer: Callable[[Array], Array], x: Array, rows: TrainingRows, size: int) -> Array:
    """`layer` on the `size` real rows of all devices, then this device's part of that."""
    everything = jax.lax.all_gather(x, rows.axis_name, tiled=True)
    y = layer(everything[: size * len(x) // len(rows.seeds)])
    y = jnp.pad(y, [(0, len(everything) - len(y))] + [(0, 0)] * (y.ndim - 1))
    return jax.lax.dynamic_slice_in_dim(y, jax.lax.axis_index(rows.axis_name) * len(x), len(x))


def stock_layers(train: bool, rows: TrainingRows | None = None, size: int = 0) -> Any:
    """A context in which `nn.BatchNorm` and `nn.Dropout` follow `train` unless frozen.

    With this device's `rows` of a batch of `size`, they act as on the whole batch on one device.
    On a CPU, `nn.Conv` convolves as `FastConv` does, unless it was told how to.
    """

    def intercept(call: Any, arguments: Any, options: Any, context: Any) -> Any:
        layer = context.module
        if isinstance(layer, nn.Conv) and layer.conv_general_dilated is None and backend.is_cpu():
            with _with(layer, conv_general_dilated=convolution.in_place_of_xla):
                return call(*arguments, **options)
        if context.method_name != "__call__" or not isinstance(layer, nn.BatchNorm | nn.Dropout):
            return call(*arguments, **options)
        norm = isinstance(layer, nn.BatchNorm)
        switch = "use_running_average" if norm else "deterministic"
        names = ("x", switch) if norm else ("inputs", switch, "rng")
        options = dict(zip(names, arguments, strict=False)) | options
        x, frozen = options.pop(names[0]), options.pop(switch, None) or getattr(layer, switch)
        with _with(layer, **{switch: bool(frozen) or not train}):
            if getattr(layer, switch) or rows is None:
                return call(x, **options)
            by_row = len(x) % len(rows.seeds) == 0
            if norm:
                padded = size % jax.lax.axis_size(rows.axis_name) and options.get("mask") is None
                with _with(layer, axis_name=None if padded and by_row else rows.axis_name):
                    if padded and by_row:
                        return _own_rows(lambda x: call(x, **options), x, rows, size)
                    return call(x, **options)
            if not by_row or options.get("rng") is not None or not layer.has_rng(SHARED_RNG):
                return call(x, **options)
            key = layer.make_rng(SHARED_RNG)
            if 0 in [axis % x.ndim for axis in layer.broadcast_dims]:
                return call(x, rng=key)
            each = jax.vmap(lambda x, seed: call(x, rng=jax.random.fold_in(key, seed)))
            return each(x.reshape(len(rows.seeds), -1, *x.shape[1:]), rows.seeds).reshape(x.shape)

    return nn.intercept_methods(intercept)


def infer(module: nn.Module, variables: Any, inputs: Any) -> Any:
    """Each row on its own, with no noise."""
    with stock_layers(train=False):
        return module.apply(
            variables, inputs, **switches(module, train=False), rngs=jax.random.key(0)
        )
