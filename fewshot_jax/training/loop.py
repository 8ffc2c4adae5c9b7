"""The one training loop: steps, logging, validation, checkpoints, and stopping on request."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import chex
import jax
import numpy as np
import optax

from fewshot_jax._runtime import backend, terminal
from fewshot_jax._runtime.checks import explained
from fewshot_jax._runtime.terminal import log
from fewshot_jax.errors import FewshotError
from fewshot_jax.training import checkpoints, devices
from fewshot_jax.training.runs import Stage
from fewshot_jax.training.step import State, Weights
from fewshot_jax.training.task import Task, feed


class Interrupted(KeyboardInterrupt):
    """Training stopped on request, after saving a checkpoint."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


@contextlib.contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Yields the signals received so far. A third one stops the program where it is."""
    received: list[int] = []

    def receive(number: int, _: Any) -> None:
        received.append(number)
        if len(received) > 2:  # `make` and `timeout` pass on a signal that we also got.
            raise KeyboardInterrupt

    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    earlier = {number: signal.signal(number, receive) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)


_CHECKPOINT_SECONDS = 60


class Validation(NamedTuple):
    scores: Callable[[Weights], dict[str, float]]  # the first picks the best weights
    every: int  # 0 for never
    keep_best: bool


NO_VALIDATION = Validation(lambda _: {}, 0, False)


class Progress(NamedTuple):
    """All that a checkpoint holds. Batches are a function of the step, so it is their position."""

    state: State
    step: Any
    seconds: Any
    best: Weights | None
    best_score: Any


class _Spans(Sequence[range]):
    """The steps from `start` to `end`, cut at every multiple of `length` and of each period."""

    def __init__(self, start: int, end: int, length: int, periods: list[int]) -> None:
        multiples = (np.arange(start + p - start % p, end, p) for p in [length, *periods] if p)
        # An array, because a list of ranges would take gigabytes in the longest runs.
        self._cuts = np.unique(np.concatenate([[start, max(start, end)], *multiples]))
        if not backend.is_cpu():  # Its programs take `length` steps, or one.
            sizes = np.diff(self._cuts)
            single = np.flatnonzero(np.repeat(sizes < length, sizes))
            self._cuts = np.union1d(self._cuts, start + single)

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def __getitem__(self, index: Any) -> Any:
        return range(self._cuts[index], self._cuts[index + 1])


def first_steps(task: Task) -> list[float]:
    """Numbers that tell one method from another: the size and a few steps' losses."""
    state, take_steps = task.compiled()
    size, found = sum(leaf.size for leaf in jax.tree.leaves(state)), []
    before, state = state.weights.trained, devices.replicate(state)
    for inputs in feed(task, [range(1), range(1, 2)], task.steps_a_dispatch):
        state, loss = take_steps(state, *inputs)
        found.append(float(loss))
    moved = optax.tree.norm(optax.tree.sub(jax.device_get(state.weights.trained), before))
    return [size, *found, float(moved)]


def _start(state: State, stage: Stage, keep_best: bool, variables: Any) -> Progress:
    if variables is not None:
        given = Weights.of(state.weights.variables | dict(variables), state.weights.loss_variables)
        with explained(lambda: "`variables` does not have the module's names and shapes."):
            chex.assert_trees_all_equal_shapes(given, state.weights)
        state = state._replace(weights=jax.device_get(given))
    best = state.weights if keep_best else None
    progress = Progress(state, np.int32(0), np.float32(0), best, np.float32(-np.inf))
    if stage.checkpoints and (step := checkpoints.latest(stage.checkpoints)):
        progress = checkpoints.restore(stage.checkpoints, step, progress)
        log.info(f"Resuming {stage.name} from step {step}.")
    return devices.from_primary(progress)


def _require_finite(values: Any, step: int) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(values)):
        raise FewshotError(
            f"The loss is no longer finite at step {step}. Any earlier checkpoints are intact. "
            "Check the data for NaN, or start again with a lower learning rate."
        )


def fit(
    task: Task,
    stage: Stage,
    validation: Validation = NO_VALIDATION,
    variables: Any = None,
    shown: bool = True,
) -> tuple[Weights, float]:
    """Train from the stage's last checkpoint, if any. Returns the weights and the seconds spent."""
    began = saved_at = time.monotonic()
    checkpoint_every, length = stage.run.options.checkpoint_every, task.steps_a_dispatch
    state, take_steps = task.compiled()
    state, start, earlier, best, best_score = _start(state, stage, validation.keep_best, variables)
    stage.run.rewind(stage.name, int(start))
    log_every = length * min(max(task.steps // (50 * length), 1), 500 // length)
    spans = _Spans(
        int(start), task.steps, length, [log_every, validation.every, checkpoint_every or 0]
    )
    state, zero_totals = devices.replicate(state), jax.tree.map(np.zeros_like, state.totals)
    running: Any = None
    detail = ""

    def seconds() -> float:
        return float(earlier) + time.monotonic() - began

    bar = terminal.progress(stage.name, task.steps, int(start), shown)
    with stop_requests() as signals, bar as show:
        for span, inputs in zip(spans, feed(task, spans, length), strict=True):
            step, previous = int(span.stop), running
            state, running = take_steps(state, *inputs)
            jax.block_until_ready(previous)  # Keeps the host one dispatch ahead, and no more.

            validating = validation.every and _due(step, validation.every, task.steps)
            if validating or _due(step, log_every, task.steps):
                totals = jax.device_get(state.totals)
                _require_finite(totals, step)
                count = totals.pop("steps")
                values = {name: float(total / count) for name, total in totals.items()}
                state = state._replace(totals=devices.replicate(zero_totals))
                if validating and devices.is_primary():
                    weights = devices.kept(state.weights)
                    values |= (scores := validation.scores(weights))
                    score = np.nan_to_num(np.float32(next(iter(scores.values()))), nan=-1e38)
                    if validation.keep_best and score > best_score:
                        best, best_score = weights, score
                stage.run.log(stage.name, step, values)
                detail = f"loss {values['loss']:.4f}"
            show(step, detail)

            late = not checkpoint_every and time.monotonic() - saved_at > _CHECKPOINT_SECONDS
            stop, overdue = devices.any_host(bool(signals), late)
            last = stage.keeps_last_step and step == task.steps
            if stop or overdue or last or (checkpoint_every and step % checkpoint_every == 0):
                on_host = jax.device_get(state)
                _require_finite((on_host.weights, on_host.totals), step)
                if stage.checkpoints:
                    progress = Progress(
                        on_host,
                        np.int32(step),
                        np.float32(seconds()),
                        jax.device_get(best),
                        best_score,
                    )
                    checkpoints.save(stage.checkpoints, step, progress)
                saved_at = time.monotonic()
            if stop:
                devices.any_host(stop)  # No host leaves before the checkpoint is whole.
                again = (
                    "Make the same call" if stage.keeps_last_step else "Add --resume to the command"
                )
                message = f"Stopped and saved at step {step}. {again} to go on."
                number = signals[0] if signals else signal.SIGTERM
                raise Interrupted(
                    message if stage.checkpoints else f"Stopped at step {step}.", number
                )

    kept = validation.keep_best and validation.every
    final: Any = jax.device_get(best if kept else state.weights)
    final = devices.from_primary(final) if kept else final
    _require_finite(final, task.steps)
    return final, seconds()


def _due(step: int, period: int, last: int) -> bool:
    return step % period == 0 or step == last
