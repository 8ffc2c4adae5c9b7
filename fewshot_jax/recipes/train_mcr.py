"""`train-mcr`: the H-score classifier and its log-loss baseline."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fewshot_jax.data import splits
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.sources import Source
from fewshot_jax.embedding.model import FILE_NAME, Model
from fewshot_jax.errors import FewshotError
from fewshot_jax.evaluation import trials
from fewshot_jax.recipes import classifier, stages, upgrade
from fewshot_jax.recipes.settings import MCRRecipe
from fewshot_jax.recipes.tasks import classifier_task, require_room
from fewshot_jax.reporting import sections, tables
from fewshot_jax.reporting.page import Section
from fewshot_jax.training.runs import Run, Stage
from fewshot_jax.training.settings import RunOptions
from fewshot_jax.training.step import Weights

_CALIBRATION_IMAGES, _CALIBRATION_SHARE = 1000, 0.1


def _collapse_warnings(loss: str, right: np.ndarray, data: Dataset) -> list[str]:
    """Each class counts the same, so always naming the largest is no better than chance."""
    present = data.counts > 0
    counts = data.counts[present]
    recalls = np.bincount(data.labels, right, len(present))[present] / counts
    name, images = f"the {tables.LOSS_NAMES[loss]} model", len(counts) ** 2 / np.sum(1 / counts)
    return stages.collapse_warnings(name, recalls.mean(), 1 / max(len(counts), 2), images)


def set_aside(
    split: splits.Split,
    name: str,
    samples: int | None,
    sample_seed: int,
    train_on_all: bool = False,
) -> tuple[splits.Split, Dataset]:
    """The split to train on, and the images to calibrate on, which are never the test set's."""
    data, classes = split.train, int(np.count_nonzero(split.train.counts))
    unseen = split.validation if split.role == "test" else split.held_out
    count, seed = len(data), 0
    if samples is not None:
        if not classes <= samples <= len(data):
            raise FewshotError(f"--samples must be from {classes} to {len(data)} for {name}.")
        count, seed = samples, sample_seed
    elif unseen is None and not train_on_all:
        wanted = min(max(_CALIBRATION_IMAGES, classes), round(_CALIBRATION_SHARE * len(data)))
        count = max(len(data) - wanted, classes)
    if count == len(data):
        return split, unseen or data
    kept = splits.stratified(data, count, seed)
    train, text = data.where(kept), f"{count:,} of {split.description}"
    if unseen is None:
        unseen = data.where(~kept).apart_from(train)
        text += "; the other training images are for calibration"
    return split._replace(train=train, description=text), unseen or train


def train_mcr(recipe: MCRRecipe, source: Source, options: RunOptions) -> dict[str, Any] | None:
    """Train, score the held-out images, and fill the run's folder. Returns the results."""
    begun = upgrade.format_1_recipe(recipe, source, options)
    recipe = begun or recipe
    require_room(recipe)
    as_in_the_paper = source.name == "mnist" and recipe.label_table == "learned"
    split = splits.by_image(source, recipe.preprocessing, recipe.holdout, options.stream)
    if (
        split.role == "test"
        and split.validation is None
        and (recipe.validate_every or recipe.keep_best)
    ):
        raise FewshotError(
            "Validation must not use the test set: add --holdout 10000, for example."
        )
    on_all = as_in_the_paper or bool(begun)
    split, unseen = set_aside(split, source.name, recipe.samples, recipe.seed, on_all)
    files = file_names(recipe.loss)
    tasks = {loss: classifier_task(recipe, loss, split.train) for loss in files}

    def validate(loss: str, trained: Weights) -> dict[str, float]:
        model = classifier.build(recipe, loss, split.train, None, trained, {})
        scores = model.class_scores(classifier.finite_features(model, unseen))
        return {"validation": float(np.mean(scores.argmax(1) == unseen.labels))}

    steps = next(iter(tasks.values())).steps
    with stages.training_run(
        "train-mcr", recipe, recipe.preprocessing, steps, source, split, options
    ) as run:
        models = {}
        for loss, task in tasks.items():
            build = partial(classifier.build, recipe, loss, split.train, unseen)
            models[loss] = stages.train_or_reopen(
                recipe, task, Stage(run, loss), files[loss], partial(validate, loss), build
            )
        return report(
            run, source, split, models, partial(classifier.finite_features, data=split.held_out)
        )


def file_names(loss: str) -> dict[str, str]:
    both = {"hscore": FILE_NAME, "logloss": "logloss.safetensors"}
    return both if loss == "both" else {loss: FILE_NAME}


def report(
    run: Run,
    source: Source,
    split: splits.Split,
    models: dict[str, Model],
    features: Callable[[Model], np.ndarray],
) -> dict[str, Any] | None:
    """Score the held-out images, whose `features` each model gives, and fill the run's folder."""
    if run.folder is None:
        return None
    held_out = split.held_out
    results: dict[str, Any] = {
        "dataset": source.name,
        "data": split.description,
        "split": split.role,
        "images": len(held_out),
        "models": {},
        "warnings": [],
    }
    probabilities = {}
    for loss, model in models.items():
        probabilities[loss] = model.probabilities(features(model))
        right = probabilities[loss].argmax(1) == held_out.labels
        results["models"][loss] = {
            "accuracy": trials.proportion(right)._asdict(),
            "seconds": model.training["seconds"],
        }
        results["warnings"] += _collapse_warnings(loss, right, held_out)

    def page() -> list[Section]:
        parts: list[Section] = [
            *tables.classifier_tables(results),
            *sections.curves(run.metrics()),
        ]
        for loss, values in probabilities.items():
            parts += sections.classifier_mistakes(tables.LOSS_NAMES[loss], held_out, values)
        return parts

    return stages.finish(run, results, page)
