"""What the training jobs share: their folder, their starting weights, and how they end."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fewshot_jax._runtime import backend, storage, terminal
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.data.sources import Source
from fewshot_jax.data.splits import Split
from fewshot_jax.embedding.model import Model
from fewshot_jax.embedding.model_file import load_model
from fewshot_jax.errors import FewshotError
from fewshot_jax.recipes.settings import BackboneRecipe, Recipe
from fewshot_jax.reporting import sections
from fewshot_jax.reporting.page import Section, write_page
from fewshot_jax.training import devices, loop
from fewshot_jax.training.loop import Interrupted, stop_requests
from fewshot_jax.training.runs import Run, Stage, open_run
from fewshot_jax.training.settings import RunOptions
from fewshot_jax.training.step import Weights
from fewshot_jax.training.task import Task

_CHECKED_IMAGES = 256


def initial_model(init: str) -> Model:
    model = load_model(None if init == "shipped" else init)
    if getattr(model, "backbone", None):
        raise FewshotError(f"--init: {model.name} is a pretrained backbone. Pass it as --backbone.")
    if not isinstance(model.inputs, Preprocessing):
        raise FewshotError(
            f"--init: {model.name} comes from `train`. Pass it there, as `variables`."
        )
    return model


def _pretrained(recipe: Recipe) -> dict[str, Any] | None:
    if recipe.init is None:
        return None
    model = initial_model(recipe.init)
    saved = model.network.architecture.flat() | model.preprocessing.flat()
    for name in saved.keys() - {"dropout", "initializer", "framing", "white"}:
        if saved[name] != (asked := recipe.flat()[name]):
            raise FewshotError(f"--init: {model.name} has {name} {saved[name]}, not {asked}.")
    return model.variables


def _checksums(data: Dataset) -> dict[str, str]:
    """Streamed images are too many to read twice, so a sample stands for them."""
    rows = np.linspace(0, len(data) - 1, min(len(data), _CHECKED_IMAGES)).astype(int)
    pixels = {"pixel_sample": data.images[rows]}
    if isinstance(data.images, np.ndarray):
        pixels["pixels"] = data.images
    return {
        "labels": storage.digest(data.class_names, {"": data.labels})[:12],
        **{name: storage.digest("", {"": each})[:12] for name, each in pixels.items()},
    }


@contextlib.contextmanager
def training_run(
    command: str,
    recipe: Recipe | BackboneRecipe,
    style: Preprocessing,
    steps: int,
    source: Source,
    split: Split,
    options: RunOptions,
) -> Iterator[Run]:
    config = {
        "command": command,
        "dataset": source.name,
        **_checksums(split.train),
        **recipe.flat(),
        "steps": steps,
    }
    if not devices.is_primary():
        yield Run(None, config, options)
        return
    with open_run(config, options) as run:
        terminal.note(f"{source.name}: {split.description}.")
        if isinstance(recipe, BackboneRecipe):
            scratch = "unlabelled" if source.unlabelled else "fast"
            terminal.note(
                f"Starting from {recipe.backbone}; --recipe {scratch} trains from scratch."
            )
        terminal.note(
            f"Treated as {source.kind}: {style.size}×{style.size}×{style.channels}, "
            f"{style.framing} framing. {steps:,} steps on {backend.description()}, "
            f"into {run.folder}"
        )
        yield run


def make_or_reopen(run: Run, file_name: str, make: Callable[[], Model]) -> Any:
    """The saved model, made first unless a resumed run has it. None on other hosts."""
    path = run.folder / file_name if run.folder else None
    [finished] = devices.any_host(bool(path and path.exists()))
    if not finished:
        model = make()
        if path:
            training = {**run.config, "dataset": Path(run.config["dataset"]).name}
            replace(model, training=training | model.training).save(path)
    return path and load_model(path)


def train_or_reopen(
    recipe: Recipe,
    task: Task,
    stage: Stage,
    file_name: str,
    validate: Callable[[Weights], dict[str, float]],
    build: Callable[[Weights, dict[str, Any]], Model],
) -> Any:
    with contextlib.ExitStack() as stack:
        signals: list[int] = []

        def make() -> Any:
            nonlocal signals
            validation = loop.Validation(validate, recipe.validate_every, recipe.keep_best)
            trained, seconds = loop.fit(task, stage, validation, _pretrained(recipe))
            signals = stack.enter_context(stop_requests())  # Finish saving first.
            return stage.run.folder and build(trained, {"seconds": seconds})

        model = make_or_reopen(stage.run, file_name, make)
    if signals:
        raise Interrupted(f"Stopped, with {file_name} saved. Add --resume to go on.", signals[0])
    return model


def collapse_warnings(name: str, accuracy: float, chance: float, images: float) -> list[str]:
    """A warning if guessing could have reached this accuracy on so many images."""
    luck = max(2 * (chance * (1 - chance) / images) ** 0.5, 0.1 * chance)
    # A handful of images proves nothing, but a high score on them is no sign of a collapse.
    if accuracy > chance + min(luck, (1 - chance) / 2):
        return []
    return [
        f"Warning: {name} has collapsed or not learned. Its accuracy of {accuracy:.1%} over the "
        f"classes cannot be told from chance ({chance:.1%}). Try more --steps or another "
        "--learning-rate."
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
