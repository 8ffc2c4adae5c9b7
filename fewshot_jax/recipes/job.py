"""The one training job: train each model of a plan, save it, measure it, and write the report."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from fewshot_jax._runtime import backend, storage, terminal
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.data.sources import Source
from fewshot_jax.data.splits import Split
from fewshot_jax.embedding.model import FILE_NAME, Model
from fewshot_jax.embedding.model_file import load_model
from fewshot_jax.errors import FewshotError
from fewshot_jax.recipes import classifiers, encoders, results
from fewshot_jax.recipes.settings import (
    BackboneClassifier,
    BackboneEncoder,
    BackboneRecipe,
    MCRRecipe,
    SiameseRecipe,
    TrainingRecipe,
)
from fewshot_jax.recipes.tasks import Training
from fewshot_jax.training import devices, loop, runs
from fewshot_jax.training.loop import Interrupted, stop_requests
from fewshot_jax.training.runs import Run, Stage
from fewshot_jax.training.settings import RunOptions
from fewshot_jax.training.step import Weights

_CHECKED_IMAGES = 256


class Plan(Protocol):
    """What differs between the kinds of recipe. Making one splits the data, and trains nothing."""

    split: Split
    preprocessing: Preprocessing
    steps: int

    def training(self, name: str) -> Training | None:
        """What the loop needs for the model of this name, or None if it has no weights to train."""

    def finish(self, name: str, weights: Any) -> Model:
        """The model with those trained `Weights`, its head and its calibration."""

    def embed_held_out(self, model: Model) -> np.ndarray: ...


_PLANS: dict[type, Any] = {
    MCRRecipe: classifiers.FromScratch,
    BackboneClassifier: classifiers.OnBackbone,
    SiameseRecipe: encoders.FromScratch,
    BackboneEncoder: encoders.OnBackbone,
}


def file_names(recipe: TrainingRecipe) -> dict[str, str]:
    """The name of each model that the recipe trains, with its file in the run's folder."""
    if recipe.command == "train-siamese":
        return {"siamese": FILE_NAME}
    if recipe.loss == "both":
        return {"hscore": FILE_NAME, "logloss": "logloss.safetensors"}
    return {recipe.loss: FILE_NAME}


def run(recipe: TrainingRecipe, source: Source, options: RunOptions) -> results.Results | None:
    """Train, and fill the run's folder. Returns the results on the first host, else None."""
    plan: Plan = _PLANS[type(recipe)](recipe, source, options)
    files = file_names(recipe)
    with _opened(recipe, source, plan, options) as opened:
        for name, file_name in files.items():
            _train_and_save(plan, Stage(opened, name), file_name)
        if opened.folder is None:
            return None
        # What is measured is what was saved, whether the run was resumed or not.
        models = {name: load_model(opened.folder / file) for name, file in files.items()}
        measure = results.of_classifiers if recipe.command == "train-mcr" else results.of_encoder
        return measure(opened, plan.split, models, plan.embed_held_out)


def _checksums(data: Dataset) -> dict[str, str]:
    """What a resumed run must find again. Of streamed images, only a sample is read."""
    rows = np.linspace(0, len(data) - 1, min(len(data), _CHECKED_IMAGES)).astype(int)
    pixels = {"pixel_sample": data.images[rows]}
    if isinstance(data.images, np.ndarray):
        pixels["pixels"] = data.images
    return {
        "labels": storage.digest(data.class_names, {"": data.labels})[:12],
        **{name: storage.digest("", {"": each})[:12] for name, each in pixels.items()},
    }


@contextlib.contextmanager
def _opened(
    recipe: TrainingRecipe, source: Source, plan: Plan, options: RunOptions
) -> Iterator[Run]:
    """Claim the run's folder, and say what will be trained. Only the first host has a folder."""
    config: dict[str, Any] = {"command": recipe.command, "dataset": source.name}
    config |= _checksums(plan.split.train) | recipe.flat() | {"steps": plan.steps}
    if not devices.is_primary():
        yield Run(None, config, options)
        return
    with runs.open_run(config, options) as opened:
        terminal.note(f"{source.name}: {plan.split.description}.")
        if isinstance(recipe, BackboneRecipe):
            other = "unlabelled" if source.unlabelled else "fast"
            terminal.note(f"Starting from {recipe.backbone}; --recipe {other} trains from scratch.")
        images = plan.preprocessing
        terminal.note(
            f"Treated as {source.kind}: {images.size}×{images.size}×{images.channels}, "
            f"{images.framing} framing. {plan.steps:,} steps on {backend.description()}, "
            f"into {opened.folder}"
        )
        yield opened


def _train_and_save(plan: Plan, stage: Stage, file_name: str) -> None:
    """Make the model's file, unless a resumed run has it already."""
    folder, config = stage.run.folder, stage.run.config
    [finished] = devices.any_host(bool(folder and (folder / file_name).exists()))
    if finished:
        return
    weights: Weights | None = None
    if training := plan.training(stage.name):
        weights, seconds = loop.fit(training.task, stage, training.validation, training.variables)
    if folder is None:
        return
    # Trained weights are saved before a request to stop is obeyed.
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(stop_requests()) if training else []
        began = time.monotonic()
        model = plan.finish(stage.name, weights)
        if not training:
            seconds = time.monotonic() - began
        record = config | {"dataset": Path(config["dataset"]).name, "seconds": seconds}
        replace(model, training=record).save(folder / file_name)
    if signals:
        raise Interrupted(f"Stopped, with {file_name} saved. Add --resume to go on.", signals[0])


def for_seeds(
    recipe: TrainingRecipe, source: Source, options: RunOptions, seeds: Sequence[int]
) -> Iterator[results.Results | None]:
    """`run` once for each seed, into a folder each. Any refusal comes before the first run."""
    recipes, top = [recipe.updated(seed=seed) for seed in seeds], options.out or Path()
    makes_the_folder = devices.is_primary() and not options.out
    if makes_the_folder:
        top = runs.default_folder(recipe.command, options.resume)
    folders = [top / f"seed-{seed}" for seed in seeds]
    if devices.is_primary():
        if top.is_file() or (top / "config.json").exists():
            raise FewshotError(f"{top} is a file or a single run. Choose another --out.")
        taken = [folder for folder in folders if (folder / "config.json").exists()]
        if taken and not options.resume:
            raise FewshotError(f"{taken[0]} holds a run. Choose another --out, or add --resume.")
    try:
        for each, folder in zip(recipes, folders, strict=True):
            yield run(each, source, replace(options, out=folder))
    finally:
        if makes_the_folder:
            with contextlib.suppress(OSError):  # It is not empty.
                top.rmdir()
