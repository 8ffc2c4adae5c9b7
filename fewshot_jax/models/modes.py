"""Running any Flax module in training or in inference, whatever it calls the switch."""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
from jax import Array

from fewshot_jax.models.convolution import with_fast_layers

ROW_DROPOUT = "row_dropout"  # the random stream that each row's seed is folded into


class TrainingRows(NamedTuple):
    """What the step knows of its rows. A callable that takes `training_rows` is given this.

    A module that takes it is given only one device's rows, and sums over `axis_name` itself.
    """

    seeds: Array  # one a row, so that a row's randomness does not depend on its device
    weights: Array  # 0 for padding
    axis_name: Hashable | None = None
    labels: Any = None  # the sampler's, which count each orientation of a class as a class
    orientations: Any = None
    step: Any = None  # the number of the step, from 0


def is_ours(module: Any) -> bool:
    """Whether the module, and each module that it holds, is one of this library's."""
    return type(module).__module__.startswith("fewshot_jax.") and all(
        is_ours(field) for field in vars(module).values() if isinstance(field, nn.Module)
    )


def offered(function: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """The options that `function` has a parameter for."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in options.items() if name in parameters}


def switches(function: Callable[..., Any], train: bool) -> dict[str, bool]:
    """The arguments that put `function` in training or in inference."""
    names = dict.fromkeys(("train", "training", "is_training"), train)
    return offered(function, **names, deterministic=not train)


@contextlib.contextmanager
def _overridden(layer: nn.Module, **attributes: Any) -> Iterator[None]:
    earlier = {name: getattr(layer, name) for name in attributes}
    vars(layer).update(attributes)
    try:
        yield
    finally:
        vars(layer).update(earlier)


def _is_bound(axis_name: Any) -> bool:
    """If not, there is no axis, or that of its author's own `pmap`: both mean the whole batch."""
    try:
        return jax.lax.axis_size(axis_name) > 0
    except NameError:
        return False


def set_nnx_mode(model: Any, train: bool) -> None:
    from flax import nnx

    (model.train if train else model.eval)()
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, nnx.BatchNorm) and not _is_bound(layer.axis_name):
            layer.axis_name = None


class _Mode(NamedTuple):
    """Makes stock layers follow `train`, unless they are frozen."""

    train: bool
    rows: TrainingRows | None

    def intercept(self, call: Any, arguments: Any, options: Any, context: Any) -> Any:
        layer = context.module
        if context.method_name == "__call__":
            if isinstance(layer, nn.BatchNorm):
                return self._batch_norm(layer, call, *arguments, **options)
            if isinstance(layer, nn.Dropout):
                return self._dropout(layer, call, *arguments, **options)
            if "nnx_class" in vars(layer):  # Flax's bridge, which is slow to import by name.
                options = options | {"nnx_method": partial(self._nnx, options.get("nnx_method"))}
        return call(*arguments, **options)

    def _batch_norm(
        self, layer: Any, call: Any, x: Array, use_running_average: Any = None, **options: Any
    ) -> Array:
        frozen = bool(use_running_average or layer.use_running_average) or not self.train
        whole_batch = self.rows.axis_name if self.rows else None
        axis_name = layer.axis_name if _is_bound(layer.axis_name) else whole_batch
        with _overridden(layer, use_running_average=frozen, axis_name=axis_name):
            return call(x, **options)

    def _dropout(
        self, layer: Any, call: Any, inputs: Array, deterministic: Any = None, rng: Any = None
    ) -> Array:
        frozen = bool(deterministic or layer.deterministic) or not self.train
        with _overridden(layer, deterministic=frozen):
            if frozen or rng is not None or self.rows is None or not layer.has_rng(ROW_DROPOUT):
                return call(inputs, rng=rng)
            # Like its augmentation, a row's mask follows from its seed, where rows can be told.
            key, seeds = layer.make_rng(ROW_DROPOUT), self.rows.seeds
            shared = 0 in [axis % inputs.ndim for axis in layer.broadcast_dims]
            if shared or len(inputs) % len(seeds):
                return call(inputs, rng=key)
            each = jax.vmap(lambda x, seed: call(x, rng=jax.random.fold_in(key, seed)))
            by_row = inputs.reshape(len(seeds), -1, *inputs.shape[1:])
            return each(by_row, seeds).reshape(inputs.shape)

    def _nnx(self, method: Any, model: Any, /, *arguments: Any, **options: Any) -> Any:
        set_nnx_mode(model, self.train)
        call = partial(method, model) if callable(method) else getattr(model, method or "__call__")
        given = inspect.signature(call).bind_partial(*arguments, **options).arguments
        missing = {name: on for name, on in switches(call, self.train).items() if name not in given}
        return call(*arguments, **options, **missing)


def in_mode(module: Any, run: Callable[..., Any], *inputs: Any, train: bool, **offers: Any) -> Any:
    """`run(*inputs)`, which is the module's `apply` or `init`, in training or in inference.

    The module is also given those of `offers` that it has a parameter for.
    """
    mode = switches(module.__call__, train)
    options = mode | offered(module.__call__, **offers)

    def call() -> Any:
        try:
            return run(*inputs, **options)
        except TypeError, ValueError:
            if not mode:
                raise
            # `nn.remat` and `nn.jit` may know a static switch only by its position.
            bound = inspect.signature(module.__call__).bind(*inputs, **options)
            bound.apply_defaults()
            return run(*bound.args, **bound.kwargs)

    with nn.intercept_methods(_Mode(train, offers.get("training_rows")).intercept):
        return call() if is_ours(module) else with_fast_layers(call)


def infer(module: nn.Module, variables: Any, inputs: Any) -> Any:
    """Each row on its own, with no noise."""
    apply = partial(module.apply, variables, rngs=jax.random.key(0))
    return in_mode(module, apply, inputs, train=False)
