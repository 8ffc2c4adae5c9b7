"""The one training loop: steps, logging, validation and checkpoints."""

import functools
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from fewshot_jax import terminal
from fewshot_jax.errors import FewshotError
from fewshot_jax.runs import Run
from fewshot_jax.settings import Recipe
from fewshot_jax.training import checkpoints, devices
from fewshot_jax.training.feed import feed
from fewshot_jax.training.interrupts import Interrupted, stop_requests
from fewshot_jax.training.step import State, Task, Weights, build_step, init_state

# Named accuracies; the first one picks the best weights.
Validate = Callable[[Weights], dict[str, float]]

_CHECKPOINT_SECONDS = 60
_ACCELERATOR_STEPS_A_DISPATCH = 50
# Enough to hide the cost of a dispatch, and few enough for Ctrl-C to be answered at once.
_CPU_STEPS_A_DISPATCH, _CPU_PIXELS_A_DISPATCH = 10, 1_400_000


class Progress(NamedTuple):
    """All that a checkpoint holds. Batches are a function of the step, so it is their position."""

    state: State
    step: Any
    seconds: Any
    best: Weights | None
    best_score: Any


def steps_a_dispatch(recipe: Recipe) -> int:
    if devices.are_accelerators():
        return _ACCELERATOR_STEPS_A_DISPATCH
    pixels = recipe.batch_size * recipe.preprocessing.size**2
    return min(max(_CPU_PIXELS_A_DISPATCH // pixels, 1), _CPU_STEPS_A_DISPATCH)


class _Spans(Sequence[range]):
    """The steps from `start` to `end`, cut at every multiple of each period."""

    def __init__(self, start: int, end: int, periods: list[int]) -> None:
        multiples = (np.arange(start + p - start % p, end, p) for p in periods if p)
        # An array, because a list of ranges would take gigabytes in the longest runs.
        self._cuts = np.unique(np.concatenate([[start, max(start, end)], *multiples]))

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def __getitem__(self, index: Any) -> Any:
        return range(self._cuts[index], self._cuts[index + 1])


def _start(task: Task, run: Run, stage: str, pretrained: dict[str, Any] | None) -> Progress:
    state = jax.device_get(jax.jit(functools.partial(init_state, task))(task.recipe.seed))
    if pretrained:
        encoder, stats = pretrained["params"], pretrained.get("batch_stats", {})
        state = state._replace(weights=Weights(encoder, state.weights.head, stats))
    best = state.weights if task.recipe.keep_best else None
    progress = Progress(state, np.int32(0), np.float32(0), best, np.float32(-1))
    if run.folder and (step := checkpoints.latest(run.folder / "checkpoints" / stage)):
        progress = checkpoints.restore(run.folder / "checkpoints" / stage, step, progress)
        terminal.note(f"Resuming {stage} from step {step}.")
    return devices.from_primary(progress)


def _require_finite(values: Any, step: int) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(values)):
        raise FewshotError(
            f"The loss is no longer finite at step {step}. Any earlier checkpoints are intact. "
            "Start again with a lower --learning-rate."
        )


def train(
    task: Task, run: Run, stage: str, validate: Validate, pretrained: dict[str, Any] | None = None
) -> tuple[Weights, float]:
    """Train from the stage's last checkpoint, if any. Returns the weights and the seconds spent."""
    began = saved_at = time.monotonic()
    recipe, checkpoint_every = task.recipe, run.options.checkpoint_every
    length = steps_a_dispatch(recipe)
    state, start, earlier_seconds, best, best_score = _start(task, run, stage, pretrained)
    run.rewind(stage, int(start))
    log_every = length * min(max(task.steps // (50 * length), 1), 500 // length)
    periods = [length, log_every, recipe.validate_every, checkpoint_every or 0]
    spans = _Spans(int(start), task.steps, periods)
    take_steps, state = build_step(task), devices.replicate(state)
    zero_totals = jax.tree.map(np.zeros_like, state.totals)
    running, detail = None, ""

    def seconds() -> float:
        return float(earlier_seconds) + time.monotonic() - began

    with stop_requests() as signals, terminal.progress(stage, task.steps, int(start)) as show:
        for span, inputs in zip(spans, feed(task, spans, length), strict=True):
            step, previous = span.stop, running
            state, running = take_steps(state, *inputs)
            jax.block_until_ready(previous)  # Keeps the host one dispatch ahead, and no more.

            validating = recipe.validate_every and _due(step, recipe.validate_every, task.steps)
            if validating or _due(step, log_every, task.steps):
                totals = jax.device_get(state.totals)
                _require_finite(totals, step)
                count = totals.pop("steps")
                values = {name: float(total / count) for name, total in totals.items()}
                state = state._replace(totals=devices.replicate(zero_totals))
                if validating and run.folder:
                    weights = jax.tree.map(np.array, state.weights)
                    values |= (accuracies := validate(weights))
                    score = np.float32(next(iter(accuracies.values())))
                    if recipe.keep_best and score > best_score:
                        best, best_score = weights, score
                run.log(stage, step, values)
                detail = f"loss {values['loss']:.4f}"
            show(step, detail)

            late = not checkpoint_every and time.monotonic() - saved_at > _CHECKPOINT_SECONDS
            stop, overdue = devices.any_host(bool(signals), late)
            if stop or overdue or (checkpoint_every and step % checkpoint_every == 0):
                on_host = jax.device_get(state)
                _require_finite(on_host, step)
                if run.folder:
                    progress = Progress(
                        on_host, np.int32(step), np.float32(seconds()), best, best_score
                    )
                    checkpoints.save(run.folder / "checkpoints" / stage, step, progress)
                saved_at = time.monotonic()
            if stop:
                devices.any_host(stop)  # No host leaves before the checkpoint is whole.
                message = f"Stopped and saved at step {step}. Add --resume to the command to go on."
                raise Interrupted(message, signals[0] if signals else signal.SIGTERM)

    weights = best if best is not None and best_score >= 0 else jax.device_get(state.weights)
    _require_finite(weights, task.steps)
    return weights, seconds()


def _due(step: int, period: int, last: int) -> bool:
    return step % period == 0 or step == last
