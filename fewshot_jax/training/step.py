"""The one training step, as a pure function of the state and a batch."""

import inspect
import uuid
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
from fewshot_jax.errors import FewshotError
from fewshot_jax.models import convolution, modes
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

    @property
    def by_device(self) -> bool:
        """Whether the module is written for one device's rows. Any other sees the whole batch."""
        call = self.module.__call__  # type: ignore[operator]
        return modes.is_ours(self.module) or bool(modes.offered(call, training_rows=None))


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
    def of(cls, variables: Any, loss_variables: Any) -> Weights:
        def lasting(tree: Any) -> bool:  # What `sow` collects is a tuple that only grows.
            nodes = jax.tree.leaves(tree, lambda node: isinstance(node, tuple))
            return not any(isinstance(node, tuple) for node in nodes)

        # `nn.with_partitioning` boxes arrays with their axes. Here every device holds them whole.
        plain = jax.tree.map(
            lambda x: x.value if isinstance(x, nn.Partitioned) else nn.meta.unbox(x),
            (variables, loss_variables),
            is_leaf=lambda x: isinstance(x, nn.meta.AxisMetadata),
        )
        own, head = (
            {name: tree for name, tree in each.items() if name == "params" or lasting(tree)}
            for each in plain
        )
        named = own.pop("params", {}), head.pop("params", {}), own.pop("batch_stats", {})
        return cls(*named, {"encoder": own, "head": head})

    @property
    def trained(self) -> Any:
        """What the optimiser sees: the module's own tree, unless the loss learns too."""
        return {"encoder": self.encoder, "head": self.head} if self.head else self.encoder

    def with_trained(self, params: Any) -> Weights:
        return self._replace(**params) if self.head else self._replace(encoder=params)


class State(NamedTuple):
    weights: Weights
    optimizer: optax.OptState
    totals: Metrics  # since the last log line; kept here so that no step waits for the host


def placeholder_rows(count: int) -> TrainingRows:
    """Stands for a batch's description outside a step."""
    ones = jnp.ones(count, jnp.int32)
    return TrainingRows(ones, ones.astype(jnp.float32), None, 0 * ones, 0 * ones, 0 * ones[0])


def augmented(method: Method, inputs: Any, rows: TrainingRows) -> Any:
    if (augment := method.augment) is None:
        return inputs
    if modes.offered(augment, training_rows=rows):
        return augment(inputs, training_rows=rows)

    def one(seed: Array, row: Any) -> Any:
        alone = augment(jax.random.key(seed), jax.tree.map(lambda x: x[None], row))
        if any(jnp.shape(x)[:1] != (1,) for x in jax.tree.leaves(alone)):
            raise FewshotError(
                "`augment` must return one row for the one that it is given, but returns shapes "
                f"{jax.tree.map(jnp.shape, alone)}. For two augmented copies, return a tuple, "
                "which the module is then given, or let `sampler` give each row twice."
            )
        return jax.tree.map(lambda x: x[0], alone)

    return jax.vmap(one)(rows.seeds, inputs)


def _loss_inputs(loss: Any, features: Any, labels: Any) -> tuple[Any, ...]:
    parameters = inspect.signature(loss).parameters.values()
    required = {each.name for each in parameters if each.default is each.empty}
    wanted = labels is not None or len(required - {"step", "train", "training_rows"}) > 1
    return (features, labels) if wanted else (features,)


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


def _run(
    module: nn.Module, variables: Any, rngs: Any, *inputs: Any, **offers: Any
) -> tuple[Any, Any]:
    """In training: the outputs, and the variables after it. Variables of None are initialised."""
    if variables is None:
        init = partial(module.init_with_output, rngs)
        return modes.in_mode(module, init, *inputs, train=True, **offers)
    # A new name keeps `nn.jit` from reusing an earlier trace, which holds that step's rows.
    mutable = [*(name for name in variables if name != "params"), uuid.uuid4().hex]
    apply = partial(module.apply, variables, rngs=rngs, mutable=mutable)
    outputs, updated = modes.in_mode(module, apply, *inputs, train=True, **offers)
    return outputs, {**variables, **updated}


def apply_module(
    method: Method, variables: Any, inputs: Any, rows: TrainingRows, key: Array
) -> tuple[Any, Any]:
    """The features, and the module's variables with their new statistics."""
    device = 0 if rows.axis_name is None else jax.lax.axis_index(rows.axis_name)
    rngs = _streams(jax.random.fold_in(key, 2 + device), **{modes.ROW_DROPOUT: key})
    return _run(method.module, variables, rngs, inputs, training_rows=rows)


def apply_loss(
    method: Method, variables: Any, features: Any, labels: Any, rows: TrainingRows, key: Array
) -> tuple[Metrics, Any]:
    """The metrics, and the loss's variables with their new statistics."""
    offers = {"training_rows": rows, "step": rows.step}
    if isinstance(loss := method.loss, nn.Module):
        inputs = _loss_inputs(loss.__call__, features, labels)  # type: ignore[operator]
        result, variables = _run(loss, variables, _streams(key), *inputs, **offers)
        return _metrics(result), variables
    options = modes.offered(loss, train=True, **offers)
    return _metrics(loss(*_loss_inputs(loss, features, labels), **options)), {}


def plain_optimizer(method: Method) -> optax.GradientTransformationExtraArgs:
    """The optimiser, with any random keys in its state as integers, which a file can hold."""
    optimizer = optax.with_extra_args_support(method.optimizer)

    def is_key(x: Any) -> bool:
        return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)

    def plain(state: Any) -> Any:
        return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, state)

    def typed(x: Array, like: Any) -> Array:
        return jax.random.wrap_key_data(x, dtype=like.dtype) if is_key(like) else x

    def update(grads: Any, state: Any, params: Any = None, **extras: Any) -> tuple[Any, Any]:
        state = jax.tree.map(typed, state, jax.eval_shape(optimizer.init, params))
        updates, state = optimizer.update(grads, state, params, **extras)
        return updates, plain(state)

    return optax.GradientTransformationExtraArgs(lambda p: plain(optimizer.init(p)), update)


def init_state(method: Method, inputs: Any, labels: Any, seed: Array | int) -> State:
    """From a few rows of `inputs` and a whole batch of `labels`."""
    # This generator compiles in a third of the default one's time.
    module_key, loss_key = jax.random.split(jax.random.key(seed, impl="rbg"))
    inputs = augmented(method, inputs, placeholder_rows(len(jax.tree.leaves(inputs)[0])))
    features, variables = _run(method.module, None, _streams(module_key), inputs)
    size = method.batch_size
    features = jax.tree.map(lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), features)
    metrics, learned = apply_loss(method, None, features, labels, placeholder_rows(size), loss_key)
    weights = Weights.of(variables, learned)
    totals = {name: jnp.zeros((), jnp.float32) for name in [*metrics, "steps"]}
    state = State(weights, plain_optimizer(method).init(weights.trained), totals)
    # Weakly typed numbers would change type in the first step, and compile it again.
    return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), state)


def objective(
    method: Method, weights: Weights, batch: Batch, inputs: Any, labels: Any
) -> Callable[[Any], tuple[Array, tuple[Weights, Metrics]]]:
    """The whole batch's loss as a function of `weights.trained`, with new statistics and metrics.

    `batch` and `labels` are the padded global ones. So are `inputs`, unless `method.by_device`.
    """

    def described(batch: Batch, axis_name: str | None) -> TrainingRows:
        counted = batch.weights.astype(jnp.float32)
        return TrainingRows(batch.seeds, counted, axis_name, batch.labels, batch.orientations)

    def unpadded(tree: Any) -> Any:
        return jax.tree.map(lambda x: x[: method.batch_size], tree)

    if method.by_device:
        own = described(Batch(*map(devices.device_rows, batch)), devices.AXIS)
    else:
        batch = devices.everywhere(batch)
        own, inputs = devices.split_rows(unpadded((described(batch, None), inputs)))
    whole, labels = unpadded((batch, labels))
    inputs = augmented(method, inputs, own)
    key = jax.random.fold_in(jax.random.key(batch.seeds[0]), 0)

    def value(params: Any) -> tuple[Array, tuple[Weights, Metrics]]:
        # Features are small. With all of them on every device, any loss is the global batch's.
        if method.by_device:
            now = weights.with_trained(devices.with_mean_gradient(params))
            features, variables = apply_module(method, now.variables, inputs, own, key)
            features = unpadded(jax.tree.map(devices.all_rows, features))
        else:
            now = weights.with_trained(params)
            with convolution.batch_split_over(devices.mesh()):
                features, variables = apply_module(method, now.variables, inputs, own, key)
            features = devices.everywhere(devices.split_rows(features))
        rows = described(whole, None)._replace(step=whole.step[0])
        metrics, learned = apply_loss(method, now.loss_variables, features, labels, rows, key)
        return metrics["loss"], (Weights.of(variables, learned), metrics)

    return value


def build_step(method: Method) -> Callable[[State, Any, Any], tuple[State, Array]]:
    """`step(state, (resident inputs or None, packed batches, labels), streamed inputs)`, mapped.

    It takes a step for each packed batch that is not padding, and also returns a scalar to wait on.
    """
    optimizer = plain_optimizer(method)

    def one(state: State, batch: Batch, inputs: Any, labels: Any) -> State:
        params = state.weights.trained
        loss = objective(method, state.weights, batch, inputs, labels)
        grads, (weights, metrics) = jax.grad(loss, has_aux=True)(params)
        # Line searches and plateau schedules ask for these.
        extras = {"value": metrics["loss"], "grad": grads, "value_fn": lambda p: loss(p)[0]}
        updates, optimizer_state = optimizer.update(grads, state.optimizer, params, **extras)
        updated = optax.apply_updates(params, updates)
        totals = jax.tree.map(jnp.add, state.totals, metrics | {"steps": np.float32(1)})
        # A batch that `optax.apply_if_finite` skips must not reach the statistics or the log.
        for _, finite in optax.tree.get_all_with_path(optimizer_state, "last_finite"):
            before = state.weights, state.totals
            weights, totals = optax.tree.where(finite, (weights, totals), before)
        new = State(weights.with_trained(updated), optimizer_state, totals)
        return jax.tree.map(lambda old, x: jnp.asarray(x, old.dtype), state, new)

    def step(state: State, shared: Any, streamed: Any) -> tuple[State, Array]:
        resident, batches, all_labels = shared
        if not method.by_device:  # From (devices, steps, rows, ...) to (steps, all rows, ...).
            streamed = jax.tree.map(
                lambda x: x.swapaxes(0, 1).reshape(len(batches), -1, *x.shape[3:]), streamed
            )
        each_step = batches, streamed, all_labels

        def advance(state: State, packed: Array, inputs: Any, labels: Any) -> State:
            batch = Batch(*packed)
            if resident is not None:
                own = (devices.device_rows if method.by_device else devices.split_rows)(batch.rows)
                inputs = jax.tree.map(lambda x: x[own], resident)
            state = one(state, batch, inputs, labels)
            return state if method.by_device else devices.everywhere(state)

        def numbered(number: Array, state: State) -> State:
            return advance(state, *jax.tree.map(lambda x: x[number], each_step))

        # An accelerator would ask the host whether a loop of unknown length has ended.
        if backend.is_cpu():
            count = Batch(*batches.swapaxes(0, 1)).weights.any(1).sum()
            state = jax.lax.fori_loop(0, count, numbered, state)
        else:
            state, _ = jax.lax.scan(lambda s, given: (advance(s, *given), None), state, each_step)
        return state, state.totals["loss"] / state.totals["steps"]

    return devices.parallel(step) if method.by_device else devices.partitioned(step)
