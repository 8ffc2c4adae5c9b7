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

from fewshot_jax._runtime import backend, terminal
from fewshot_jax._runtime.checks import explained
from fewshot_jax._runtime.terminal import log
from fewshot_jax.errors import FewshotError
from fewshot_jax.training import checkpoints, devices
from fewshot_jax.training.runs import Stage
from fewshot_jax.training.step import State, Weights
from fewshot_jax.training.task import Task, feed, require_independent_rows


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
    """The steps of each dispatch from `start` to `end`. One ends at each multiple of a period."""

    def __init__(self, start: int, end: int, longest: int, periods: list[int]) -> None:
        # A CPU's one program takes any number of steps. An accelerator has one for `length` steps
        # and one for a single step, so `length` must divide the shortest period almost evenly.
        shortest = end if backend.is_cpu() else min([end, *periods])
        self.length = longest if backend.is_cpu() else shortest // -(-shortest // longest)
        regular = np.arange(0, end, shortest)[:, None] + np.arange(0, shortest, self.length)
        multiples = [np.arange(0, end, period) for period in periods]
        # An array, because a list of ranges would take gigabytes in the longest runs.
        cuts = np.concatenate([[start, end], regular.ravel(), *multiples])
        self._cuts = np.unique(cuts.clip(start, max(start, end)))
        if not backend.is_cpu():
            sizes = np.diff(self._cuts)
            single = np.flatnonzero(np.repeat(sizes < self.length, sizes))
            self._cuts = np.union1d(self._cuts, start + single)

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def __getitem__(self, index: Any) -> Any:
        return range(self._cuts[index], self._cuts[index + 1])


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
    checkpoint_every = stage.run.options.checkpoint_every
    state, take_steps = task.compiled()
    state, start, earlier, best, best_score = _start(state, stage, validation.keep_best, variables)
    require_independent_rows(task, state.weights.variables)
    stage.run.rewind(stage.name, int(start))
    periods = [period for period in (validation.every, checkpoint_every) if period]
    spans = _Spans(int(start), task.steps, task.steps_a_dispatch, periods)
    # About fifty lines in a run, and no more than 500 steps apart.
    log_every = spans.length * min(max(task.steps // (50 * spans.length), 1), 500 // spans.length)
    state, zero_totals = devices.replicate(state), jax.tree.map(np.zeros_like, state.totals)
    running: Any = None
    detail = ""

    def seconds() -> float:
        return float(earlier) + time.monotonic() - began

    bar = terminal.progress(stage.name, task.steps, int(start), shown)
    with stop_requests() as signals, bar as show:
        for span, inputs in zip(spans, feed(task, spans, spans.length), strict=True):
            step, previous = int(span.stop), running
            state, running = take_steps(state, *inputs)
            jax.block_until_ready(previous)  # Keeps the host one dispatch ahead, and no more.

            validating = validation.every and _due(span, validation.every, task.steps)
            if validating or _due(span, log_every, task.steps):
                totals = jax.device_get(state.totals)
                count = totals.pop("steps")  # It is zero if the optimiser skipped every batch.
                _require_finite(totals if count else jax.device_get(state.weights), step)
                values = {name: float(total / count) for name, total in totals.items() if count}
                state = state._replace(totals=devices.replicate(zero_totals))
                if validating and devices.is_primary():
                    weights = devices.snapshot(state.weights)
                    scores = validation.scores(weights)
                    values |= scores
                    score = np.nan_to_num(np.float32(next(iter(scores.values()))), nan=-1e38)
                    if validation.keep_best and score > best_score:
                        best, best_score = weights, score
                stage.run.log(stage.name, step, values)
                detail = f"loss {values['loss']:.4f}" if count else "batches skipped"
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
                raise Interrupted(_stopped(stage, step), signals[0] if signals else signal.SIGTERM)

    if validation.keep_best and validation.every:
        final: Any = devices.from_primary(jax.device_get(best))  # Only the first host validates.
    else:
        final = jax.device_get(state.weights)
    _require_finite(final, task.steps)
    return final, seconds()


def _stopped(stage: Stage, step: int) -> str:
    if not stage.checkpoints:
        return f"Stopped at step {step}."
    again = "Make the same call" if stage.keeps_last_step else "Add --resume to the command"
    return f"Stopped and saved at step {step}. {again} to go on."


def _due(span: range, period: int, last: int) -> bool:
    """Whether these steps reach a multiple of `period`, or the last step."""
    return span.stop // period > span.start // period or span.stop == last
