"""The one training step, as a pure function of the state and a batch."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from fewshot_jax._runtime import backend
from fewshot_jax._runtime.checks import explained
from fewshot_jax.data.samplers import Batch
from fewshot_jax.models import modes
from fewshot_jax.models.convolution.pooling import with_fast_pooling
from fewshot_jax.models.modes import TrainingRows
from fewshot_jax.training import devices

Metrics = dict[str, Array]


class Method(NamedTuple):
    """All that is compiled into the step."""

    module: nn.Module
    loss: Any  # a function or a Flax module
    optimizer: optax.GradientTransformation
    augment: Callable[..., Any] | None
    batch_size: int


class Weights(NamedTuple):
    encoder: Any  # the module's parameters
    head: Any  # the loss's
    batch_stats: Any  # the module's
    others: Any  # by "encoder" and "head": every other collection

    @property
    def variables(self) -> dict[str, Any]:
        stats = {"batch_stats": self.batch_stats} if self.batch_stats else {}
        return {"params": self.encoder, **stats, **self.others["encoder"]}

    @property
    def loss_variables(self) -> dict[str, Any]:
        return {"params": self.head, **self.others["head"]}

    @classmethod
    def of(cls, variables: Any, loss_variables: Any) -> "Weights":
        def lasting(tree: Any) -> bool:  # What `sow` collects is a tuple that only grows.
            nodes = jax.tree.leaves(tree, lambda node: isinstance(node, tuple))
            return not any(isinstance(node, tuple) for node in nodes)

        own, head = (
            {name: tree for name, tree in each.items() if name == "params" or lasting(tree)}
            for each in (variables, loss_variables)
        )
        named = own.pop("params", {}), head.pop("params", {}), own.pop("batch_stats", {})
        return cls(*named, {"encoder": own, "head": head})

    @property
    def trained(self) -> Any:
        """What the optimiser sees: the module's own tree, unless the loss learns too."""
        return {"encoder": self.encoder, "head": self.head} if self.head else self.encoder

    def with_trained(self, params: Any) -> "Weights":
        return self._replace(**params) if self.head else self._replace(encoder=params)


class State(NamedTuple):
    weights: Weights
    optimizer: optax.OptState
    totals: Metrics  # since the last log line; kept here so that no step waits for the host


def _augmented(augment: Any, inputs: Any, rows: TrainingRows) -> Any:
    if augment is None:
        return inputs
    if modes.offered(augment, training_rows=rows):
        return augment(inputs, training_rows=rows)

    def one(seed: Array, row: Any) -> Any:
        alone = augment(jax.random.key(seed), jax.tree.map(lambda x: x[None], row))
        return jax.tree.map(lambda x: x[0], alone)

    return jax.vmap(one)(rows.seeds, inputs)


def _loss_arguments(loss: Any, features: Any, labels: Any, rows: TrainingRows) -> tuple[Any, Any]:
    call = loss.__call__ if isinstance(loss, nn.Module) else loss
    parameters = inspect.signature(call).parameters.values()
    wanted = labels is not None or sum(each.default is each.empty for each in parameters) > 1
    options = modes.offered(call, training_rows=rows, train=True)
    return (features, labels) if wanted else (features,), options


def _metrics(result: Any) -> Metrics:
    metrics = dict(result) if isinstance(result, dict) else {"loss": result}
    shapes = jax.tree.map(jnp.shape, result)
    with explained(
        lambda: f"The loss must return a scalar, or a dict with one as 'loss': {shapes}"
    ):
        chex.assert_equal("loss" in metrics, True)
        chex.assert_trees_all_equal_structs(metrics, dict.fromkeys(metrics, 0))
        chex.assert_rank(list(metrics.values()), 0)
    return {name: jnp.asarray(value, jnp.float32) for name, value in metrics.items()}


def _streams(key: Array, **more: Array) -> dict[str, Array]:
    """Flax draws any stream that is not named here from "params"."""
    return {"params": key, "dropout": jax.random.fold_in(key, 1), **more}


def init_state(method: Method, inputs: Any, labels: Any, seed: Array | int) -> State:
    """From a few rows of `inputs` and a whole batch of `labels`."""
    module, loss, size = method.module, method.loss, method.batch_size
    # This generator compiles in a third of the default one's time.
    module_key, loss_key = jax.random.split(jax.random.key(seed, impl="rbg"))

    def some_rows(count: int) -> TrainingRows:
        ones = jnp.ones(count, jnp.int32)
        return TrainingRows(ones, ones.astype(jnp.float32), None, 0 * ones, 0 * ones)

    inputs = _augmented(method.augment, inputs, some_rows(len(jax.tree.leaves(inputs)[0])))
    with modes.stock_layers(train=True):
        features, variables = module.init_with_output(
            _streams(module_key), inputs, **modes.switches(module, train=True)
        )
        features = jax.tree.map(lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), features)
        arguments, options = _loss_arguments(loss, features, labels, some_rows(size))
        if isinstance(loss, nn.Module):
            result, loss_variables = loss.init_with_output(
                _streams(loss_key), *arguments, **options
            )
        else:
            result, loss_variables = loss(*arguments, **options), {}
    weights = Weights.of(variables, loss_variables)
    totals = {name: jnp.zeros((), jnp.float32) for name in [*_metrics(result), "steps"]}
    state = State(weights, method.optimizer.init(weights.trained), totals)
    # Weakly typed numbers would change type in the first step, and compile it again.
    return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), state)


@jax.custom_vjp
def _shared(params: Any) -> Any:
    """Gathering the features sums every device's copy of the gradient; this takes their mean."""
    return params


_shared.defvjp(lambda params: (params, None), lambda _, g: (jax.lax.pmean(g, devices.AXIS),))


def objective(
    method: Method, weights: Weights, batch: Batch, inputs: Any, labels: Any
) -> Callable[[Any], tuple[Array, tuple[Weights, Metrics]]]:
    """On each device, from its own `inputs` and the padded global `batch` and `labels`: the whole
    batch's loss as a function of `weights.trained`, with the new statistics and the metrics."""
    module, loss, size = method.module, method.loss, method.batch_size

    def described(batch: Batch, axis_name: str | None) -> TrainingRows:
        counted = batch.weights.astype(jnp.float32)
        return TrainingRows(batch.seeds, counted, axis_name, batch.labels, batch.orientations)

    own = described(Batch(*map(devices.device_rows, batch)), devices.AXIS)
    whole, labels = jax.tree.map(lambda x: x[:size], (batch, labels))
    inputs = _augmented(method.augment, inputs, own)
    key = jax.random.fold_in(jax.random.key(batch.seeds[0]), 0)
    own_key = jax.random.fold_in(key, 2 + jax.lax.axis_index(devices.AXIS))

    def run(each: nn.Module, variables: Any, *arguments: Any, **options: Any) -> tuple[Any, Any]:
        mutable = [name for name in variables if name != "params"]
        result, updated = each.apply(variables, *arguments, mutable=mutable, **options)
        return result, {**variables, **updated}

    def value(params: Any) -> tuple[Array, tuple[Weights, Metrics]]:
        now = weights.with_trained(_shared(params))
        with modes.stock_layers(True, own, size):
            options = modes.switches(module, train=True, training_rows=own)
            rngs = _streams(own_key, **{modes.SHARED_RNG: key})
            forward = partial(run, module, now.variables, inputs, rngs=rngs, **options)
            stock = backend.is_cpu() and not modes.is_ours(module)
            features, variables = with_fast_pooling(forward) if stock else forward()
        # Features are small. With all of them on every device, any loss is the global batch's.
        features = jax.lax.all_gather(features, devices.AXIS, tiled=True)
        features = jax.tree.map(lambda x: x[:size], features)
        arguments, options = _loss_arguments(loss, features, labels, described(whole, None))
        if isinstance(loss, nn.Module):
            with modes.stock_layers(train=True):
                result, learned = run(
                    loss, now.loss_variables, *arguments, rngs=_streams(key), **options
                )
        else:
            result, learned = loss(*arguments, **options), {}
        metrics = _metrics(result)
        return metrics["loss"], (Weights.of(variables, learned), metrics)

    return value


def build_step(method: Method) -> Callable[[State, Any, Any], tuple[State, Array]]:
    """`step(state, (resident inputs or None, packed batches, labels), streamed inputs)`, mapped.

    It takes a step for each packed batch that is not padding, and also returns a scalar to wait on.
    """
    optimizer = optax.with_extra_args_support(method.optimizer)

    def one(state: State, batch: Batch, inputs: Any, labels: Any) -> State:
        params, loss = (
            state.weights.trained,
            objective(method, state.weights, batch, inputs, labels),
        )
        grads, (weights, metrics) = jax.grad(loss, has_aux=True)(params)
        # Line searches and plateau schedules ask for these.
        extras = {"value": metrics["loss"], "grad": grads, "value_fn": lambda p: loss(p)[0]}
        updates, optimizer_state = optimizer.update(grads, state.optimizer, params, **extras)
        weights = weights.with_trained(optax.apply_updates(params, updates))
        totals = jax.tree.map(jnp.add, state.totals, metrics | {"steps": np.float32(1)})
        new = State(weights, optimizer_state, totals)
        return jax.tree.map(lambda old, x: jnp.asarray(x, old.dtype), state, new)

    def step(state: State, shared: Any, streamed: Any) -> tuple[State, Array]:
        resident, batches, all_labels = shared
        each_step = batches, streamed, all_labels

        def advance(state: State, packed: Array, inputs: Any, labels: Any) -> State:
            batch = Batch(*packed)
            if resident is not None:
                inputs = jax.tree.map(lambda x: x[devices.device_rows(batch.rows)], resident)
            return one(state, batch, inputs, labels)

        def numbered(number: Array, state: State) -> State:
            return advance(state, *jax.tree.map(lambda x: x[number], each_step))

        # An accelerator would ask the host whether a loop of unknown length has ended.
        if backend.is_cpu():
            count = Batch(*batches.swapaxes(0, 1)).weights.any(1).sum()
            state = jax.lax.fori_loop(0, count, numbered, state)
        else:
            state, _ = jax.lax.scan(lambda s, given: (advance(s, *given), None), state, each_step)
        return state, state.totals["loss"] / state.totals["steps"]

    return devices.parallel(step)
