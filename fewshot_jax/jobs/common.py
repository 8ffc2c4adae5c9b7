"""What the training jobs share: their folder, their starting weights, and how they end."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from fewshot_jax import storage, terminal
from fewshot_jax.data.sources import Source
from fewshot_jax.data.splits import Split
from fewshot_jax.errors import FewshotError
from fewshot_jax.model import Model, load_model
from fewshot_jax.reporting import sections
from fewshot_jax.reporting.page import Section, write_page
from fewshot_jax.runs import Run, open_run
from fewshot_jax.settings import Recipe, RunOptions
from fewshot_jax.training import devices, loop
from fewshot_jax.training.interrupts import Interrupted, stop_requests
from fewshot_jax.training.step import Task, Weights


def initial_model(init: str) -> Model:
    return load_model(None if init == "shipped" else init)


def _pretrained(recipe: Recipe) -> dict[str, Any] | None:
    if recipe.init is None:
        return None
    model = initial_model(recipe.init)
    saved = model.architecture.flat() | model.preprocessing.flat()
    for name in saved.keys() - {"dropout", "initializer", "framing"}:
        if saved[name] != (asked := recipe.flat()[name]):
            raise FewshotError(f"--init: {model.name} has {name} {saved[name]}, not {asked}.")
    return model.variables


@contextlib.contextmanager
def training_run(
    command: str, task: Task, source: Source, split: Split, options: RunOptions
) -> Iterator[Run]:
    config = {
        "command": command,
        "dataset": source.name,
        "labels": storage.digest(split.train.class_names, {"": split.train.labels})[:12],
        **task.recipe.flat(),
        "steps": task.steps,
    }
    if not devices.is_primary():
        yield Run(None, config, options)
        return
    with open_run(config, options) as run:
        style = task.recipe.preprocessing
        terminal.note(f"{source.name}: {split.description}.")
        terminal.note(
            f"Treated as {source.kind}: {style.size}×{style.size}×{style.channels}, "
            f"{style.framing} framing. {task.steps:,} steps on {jax.device_count()} "
            f"{jax.default_backend()} device(s), into {run.folder}"
        )
        yield run


def train_or_reopen(
    task: Task,
    run: Run,
    stage: str,
    file_name: str,
    validate: loop.Validate,
    build: Callable[[Weights, dict[str, Any]], Model],
) -> Any:
    """The stage's saved model, trained first unless a resumed run has it. None on other hosts."""
    path = run.folder / file_name if run.folder else None
    [finished] = devices.any_host(bool(path and path.exists()))
    if not finished:
        weights, seconds = loop.train(task, run, stage, validate, _pretrained(task.recipe))
        if path:
            with stop_requests() as signals:  # Finish saving first.
                training = {**run.config, "dataset": Path(run.config["dataset"]).name}
                build(weights, training | {"seconds": seconds}).save(path)
            if signals:
                raise Interrupted(f"Stopped, with {path} saved. Add --resume to go on.", signals[0])
    return path and load_model(path)


def collapse_warnings(name: str, accuracy: dict[str, float], chance: float) -> list[str]:
    if accuracy["mean"] > max(chance + accuracy["interval"], 1.1 * chance):
        return []
    return [
        f"Warning: {name} has collapsed or not learned. Its accuracy of {accuracy['mean']:.1%} "
        f"cannot be told from chance ({chance:.1%}). Try more --steps or another --learning-rate."
    ]


def finish(
    run: Run, results: dict[str, Any], report: Callable[[], list[Section]]
) -> dict[str, Any]:
    """Write `results.json` and the report."""
    folder, config = run.folder or Path(), run.config
    for warning in results.get("warnings", ()):
        terminal.note(warning)
    storage.write_json(folder / "results.json", results)
    if run.options.report:
        title = f"{config['command']} on {Path(config['dataset']).name}"
        notes = [results["data"], *results.get("warnings", ())]
        write_page(folder / "report.html", title, notes, [*report(), sections.settings(config)])
    return results | {"folder": str(folder)}
