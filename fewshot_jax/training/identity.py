"""What makes a call of `train` the same run as an earlier call, so that it may resume it."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax

from fewshot_jax._runtime import backend, storage
from fewshot_jax._runtime.terminal import log
from fewshot_jax.data import rows
from fewshot_jax.data.dataset import LazyImages
from fewshot_jax.training import devices, step
from fewshot_jax.training.task import Task, feed

_SAMPLED_STEPS, _SAMPLED_LAZY_ROWS, _SAMPLED_BYTES = 1000, 256, 1 << 30
_DIGESTS = {
    "data": "`inputs` or `labels` hold other numbers",
    "variables": "`variables` hold other numbers",
    "sampler": "`sampler` gives other batches",
}


def _digest(tree: Any) -> str:
    """Of every array's numbers. A huge or lazy array is sampled, since reading it all is slow."""
    sampled = {}
    for number, leaf in enumerate(jax.tree.leaves(tree)):
        if isinstance(leaf, LazyImages):
            sampled[str(number)] = leaf[:: max(len(leaf) // _SAMPLED_LAZY_ROWS, 1)]
        else:
            array = np.atleast_1d(leaf)
            sampled[str(number)] = array[:: max(array.nbytes // _SAMPLED_BYTES, 1)]
    return storage.digest("", sampled)[:12]


def _program(function: Callable[..., Any], *arguments: Any) -> tuple[str, Any]:
    """A digest of the function as it is traced for one device, with all its constants."""
    on_one_device = jax.vmap(function, None, axis_name=devices.AXIS, axis_size=1)
    traced = jax.jit(lambda *given: jax.tree.map(lambda x: x[0], on_one_device(*given)))
    lowered = traced.lower(*arguments)
    return hashlib.sha256(lowered.as_text().encode()).hexdigest()[:12], lowered.out_info


def _with_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """Only the gradient shows a `stop_gradient` or a custom rule."""

    def total(*arguments: Any) -> tuple[Any, Any]:
        outputs = function(*arguments)
        return sum(jnp.abs(x).astype(jnp.float32).sum() for x in jax.tree.leaves(outputs)), outputs

    return jax.grad(total, has_aux=True, allow_int=True)


def _programs(task: Task) -> dict[str, str]:
    """A digest for each part of the step, under the name that a message gives it."""
    method, first, key = task.method, task.sampler(0).rows, jax.random.key(0)
    inputs, labels = rows.take((task.inputs, task.labels), first)
    described, optimizer = step.placeholder_rows(len(first)), step.plain_optimizer(method)
    state = jax.eval_shape(partial(step.init_state, method), inputs, labels, 0)
    weights = state.weights

    def update(params: Any, grads: Any, optimizer_state: Any, loss: Any) -> Any:
        extras = {"value": loss, "grad": grads, "value_fn": optax.tree.norm}
        return optimizer.init(params), optimizer.update(grads, optimizer_state, params, **extras)

    def initial(inputs: Any, labels: Any, seed: Any) -> Any:
        return step.init_state(method, inputs, labels, seed).weights

    def score(learned: Any, *others: Any) -> Any:
        return step.apply_loss(method, *learned, *others)

    found = {}
    found["`augment`"], augmented = _program(partial(step.augmented, method), inputs, described)
    forward = _with_gradient(partial(step.apply_module, method))
    found["`module`"], (_, (features, _)) = _program(
        forward, weights.variables, augmented, described, key
    )
    learned = weights.loss_variables, features
    found["`loss`"], _ = _program(_with_gradient(score), learned, labels, described, key)
    found["`optimizer`"], _ = _program(
        update, weights.trained, weights.trained, state.optimizer, state.totals["loss"]
    )
    found["an initializer of the weights"], _ = _program(initial, inputs, labels, 0)
    return found


def _tracer() -> str:
    """All that a traced program depends on besides the caller's code."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    ours = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    others = ", ".join(f"{each.__name__} {each.__version__}" for each in (jax, flax, optax))
    return f"fewshot-jax {ours}, {others}, on {'a CPU' if backend.is_cpu() else 'an accelerator'}"


def _first_steps(task: Task) -> list[float]:
    """The number of values in the state, and the mean loss after one step and after two."""
    state, take_steps = task.compiled()
    found = [sum(leaf.size for leaf in jax.tree.leaves(state))]
    state = devices.replicate(state)
    for inputs in feed(task, [range(1), range(1, 2)], task.steps_a_dispatch):
        state, loss = take_steps(state, *inputs)
        found.append(float(loss))
    return found


def describe(task: Task, variables: Any, own_sampler: bool, **settings: Any) -> dict[str, Any]:
    """The run's config.json. Nothing in it but rounding depends on the number of devices."""
    some_steps = np.linspace(0, task.steps - 1, min(task.steps, _SAMPLED_STEPS)).astype(int)
    batches = [task.sampler(int(each)).rows for each in some_steps] if own_sampler else []
    return {
        "command": "train",
        **{name: getattr(task, name) for name in ("steps", "batch_size", "seed")},
        **settings,
        "data": _digest((task.inputs, task.labels)),
        "variables": _digest(variables),
        "sampler": _digest(batches),
        "traced_by": _tracer(),
        "programs": _programs(task),
        "first_steps": _first_steps(task),
    }


def differences(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Why the call described by `now` is not the earlier run. What that did not record may vary."""
    changed = [
        _DIGESTS.get(name, f"`{name}` was {earlier[name]}, and is {value}")
        for name, value in now.items()
        if name not in ("traced_by", "programs", "first_steps")
        and earlier.get(name, value) != value
    ]
    if changed:
        return changed
    if earlier.get("traced_by") == now["traced_by"]:
        # A change in one part can change the shapes that the later parts see.
        parts = [
            name for name, each in now["programs"].items() if each != earlier["programs"][name]
        ]
        return [f"{name} is not the one that it was begun with" for name in parts[:1]]
    # Other versions trace the same code differently, and format 2 kept no programs.
    if not np.allclose(earlier["first_steps"][:3], now["first_steps"], 1e-2, 1e-6, equal_nan=True):
        return ["`module`, `loss`, `augment` or `optimizer` gives other losses in the first steps"]
    log.warning(
        f"This run was begun by {earlier.get('traced_by', 'an earlier release')}, so its module, "
        "loss, augmentation and optimiser could be compared only by their first two steps."
    )
    return []
