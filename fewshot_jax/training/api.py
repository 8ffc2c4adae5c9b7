"""`train`: from a caller's module, loss and arrays to the one loop."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

from fewshot_jax import optim
from fewshot_jax.data import rows, samplers
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.embedding.inputs import ArrayInputs
from fewshot_jax.embedding.model import Model
from fewshot_jax.errors import FewshotError
from fewshot_jax.models import modes
from fewshot_jax.models.from_nnx import as_linen
from fewshot_jax.models.heads import LabelHScore, LogLoss
from fewshot_jax.training import devices, identity, loop
from fewshot_jax.training.runs import Run, Stage, open_run
from fewshot_jax.training.settings import MAX_STEPS, RunOptions
from fewshot_jax.training.step import Weights
from fewshot_jax.training.task import Task

_DEFAULT_RATE, _VALIDATIONS, _SAMPLE_ROWS = 3e-3, 10, 256


def _whole_number(name: str, value: Any, low: int, high: int) -> int:
    if not isinstance(value, Integral) or not low <= int(value) <= high:
        raise FewshotError(f"`{name}` must be a whole number from {low} to {high:,}, not {value}.")
    return int(value)


def _numbered(labels: np.ndarray) -> np.ndarray:
    """Names, and numbers too wide for JAX, become their places in sorted order."""
    kind = labels.dtype.kind
    too_wide = kind in "iu" and (labels.astype(jax.dtypes.result_type(labels)) != labels).any()
    if kind in "OUS" or too_wide:
        return np.unique(labels, return_inverse=True)[1].reshape(labels.shape)
    return labels


def _by_class(labels: Any, size: int, examples: int, seed: int) -> samplers.Sampler:
    if not isinstance(labels, np.ndarray) or labels.ndim != 1:
        raise FewshotError("`examples_per_class` needs `labels` of shape (rows,).")
    examples = _whole_number("examples_per_class", examples, 1, size)
    data, names = Dataset.named(labels, labels), ("`batch_size`", "`examples_per_class`")
    return samplers.classes(data, size, examples, 1, 0, seed, names)


def _require_classes(labels: Any, loss: LabelHScore | LogLoss) -> None:
    need = f"`labels` must be text or whole numbers from 0 to {loss.classes - 1}"
    if not isinstance(labels, np.ndarray) or labels.ndim != 1 or labels.dtype.kind not in "iu":
        raise FewshotError(f"{need}, one a row, for {type(loss).__name__}.")
    if len(outside := labels[(labels < 0) | (labels >= loss.classes)]):
        raise FewshotError(
            f"{need} for {type(loss).__name__}({loss.classes}), but a class has the number "
            f"{outside[0]}. Leave such rows out, or give the loss more classes."
        )


def train(
    module: Any,
    loss: Any,
    inputs: Any,
    labels: Any = None,
    *,
    steps: int,
    batch_size: int = 128,
    optimizer: optax.GradientTransformation | None = None,
    examples_per_class: int | None = None,
    augment: Callable[..., Any] | None = None,
    validate: Callable[[Model], Any] | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    validate_every: int | None = None,
    keep_best: bool = False,
    sampler: Callable[[int], Any] | None = None,
    variables: dict[str, Any] | None = None,
    progress: bool = True,
) -> Model:
    """Train any Flax module on any loss, over every device and host.

    Args:
        module: called with a batch of `inputs`, and with `train` if it takes that. An NNX
            module starts from its own weights, and is not changed.
        loss: `loss(features, labels)` of the whole batch: a scalar, or a dict of scalars with the
            key "loss". The parameters of a Flax module are learned too. It is given `step`, from
            0, if it takes that.
        inputs, labels: arrays, lists of rows, or pytrees of those, with a row an example. Labels
            that are text are numbered in sorted order.
        steps, batch_size: the batch is the total over all devices, and at most all the rows.
        optimizer: by default AdamW, warming up to 0.003 and decaying to zero.
        examples_per_class: draw each batch class by class, this many rows of each. Smaller
            classes are left out.
        augment: `augment(key, inputs)`, in JAX. Each call gets a batch of one row and its own key.
        validate: `validate(trained)`: a score, or a dict of them, for the history.
        out: a folder for checkpoints and the log. The same call resumes; another is refused.
        validate_every: steps between validations; by default a tenth of them.
        keep_best: return the weights whose first validation score was highest.
        sampler: `sampler(step)` gives a batch's row numbers, in place of shuffled epochs.
        variables: the module's initial variables, for fine-tuning.
        progress: show progress on stderr.

    >>> from fewshot_jax.models import MLP
    >>> x = np.linspace(-1, 1, 64)[:, None]
    >>> square = lambda f, y: ((f - y) ** 2).mean()
    >>> trained = train(MLP((32,), 1), square, x, abs(x), steps=400, progress=False)
    >>> round(trained.embed([[-0.5]]).item(), 1)
    0.5
    """
    module, loss = as_linen(module), as_linen(loss)
    if not isinstance(module, nn.Module):
        raise FewshotError(f"`module` must be an instance of a Flax module, not {module!r}.")
    if keep_best and not validate:
        raise FewshotError("`keep_best` needs `validate`.")
    inputs = rows.numeric("inputs", inputs)
    if not (count := rows.count(inputs)):
        raise FewshotError("`inputs` has no rows.")
    labels = labels if labels is None else rows.checked("labels", labels, count)
    steps = _whole_number("steps", steps, 1, MAX_STEPS)
    seed = _whole_number("seed", seed, 0, 2**31 - 1)
    size = _whole_number("batch_size", batch_size, 1, 2**24)
    if sampler:
        sample = samplers.described(sampler, count, size, seed)
    elif examples_per_class is not None:
        sample = _by_class(labels, size, examples_per_class, seed)
    else:
        size = min(size, count)
        sample = samplers.full_batches(count, size, seed)
    labels = jax.tree.map(_numbered, labels)
    if isinstance(loss, LabelHScore | LogLoss):
        _require_classes(labels, loss)
    if not isinstance(loss, nn.Module):
        loss = partial(loss, **modes.offered(loss, examples_per_class=examples_per_class))
    optimizer = optimizer or optax.adamw(optim.warmup_and_decay(_DEFAULT_RATE, steps))
    task = Task(module, loss, inputs, labels, steps, size, optimizer, sample, augment, seed)
    every = (validate_every or max(steps // _VALIDATIONS, 1)) if validate else 0

    spaced = np.linspace(0, count - 1, min(count, _SAMPLE_ROWS)).astype(int)
    described = ArrayInputs.of(rows.take(inputs, spaced))
    infer = jax.jit(partial(modes.infer, module))

    with contextlib.ExitStack() as stack:
        run = Run(None, {}, RunOptions())
        if out is not None:
            settings = {"examples_per_class": examples_per_class, "keep_best": bool(keep_best)}
            if keep_best:  # Only then does validation change the result.
                settings["validate_every"] = every
            config = identity.describe(task, variables, bool(sampler), **settings)
            if devices.is_primary():
                options = RunOptions(Path(out), resume=True)
                run = stack.enter_context(open_run(config, options, identity.differences))
        stage = Stage(run, "train", keeps_last_step=out is not None)

        def trained(weights: Weights) -> Model:
            return Model(
                network=module,
                variables=weights.variables,
                inputs=described,
                loss_variables=weights.loss_variables,
                history=stage.history(),
                infer=infer,
            )

        def scores(weights: Weights) -> dict[str, float]:
            assert validate
            found = validate(trained(weights))
            named = found if isinstance(found, dict) else {"validation": found}
            return {name: float(score) for name, score in named.items()}

        validation = loop.Validation(scores, every, keep_best)
        return trained(loop.fit(task, stage, validation, variables, progress)[0])
