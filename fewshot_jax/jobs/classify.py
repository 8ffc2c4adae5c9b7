"""`train-mcr`: the H-score classifier and its log-loss baseline."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fewshot_jax import mcr
from fewshot_jax.data import splits
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.sources import Source
from fewshot_jax.errors import FewshotError
from fewshot_jax.evaluation import trials
from fewshot_jax.jobs import common
from fewshot_jax.model import FILE_NAME, Classifier
from fewshot_jax.reporting import sections, tables
from fewshot_jax.reporting.page import Section
from fewshot_jax.settings import MCRRecipe, RunOptions
from fewshot_jax.training.objectives import classifier_task
from fewshot_jax.training.step import Weights

_HEAD_FITTING_IMAGES = 5000
_UNSURE_SHARE = 0.01


def _classifier(
    recipe: MCRRecipe, loss: str, train: Dataset, weights: Weights, training: dict[str, Any]
) -> Classifier:
    model = Classifier(
        architecture=recipe.architecture,
        preprocessing=recipe.preprocessing,
        class_names=train.class_names,
        variables=weights.variables,
        head=loss,
        head_arrays=weights.head,
        training=training,
    )
    learned, prior = recipe.label_table == "learned", train.counts / len(train)
    count = len(train) if learned else max(_HEAD_FITTING_IMAGES, 20 * len(prior))
    sample = train.take(np.flatnonzero(splits.stratified(train, count)))
    features = model.embed_prepared(sample.images)
    if loss == "hscore":
        table = weights.head["table"]
        head = mcr.LabelModel(features.mean(0), table - prior @ table, prior)
        if not learned:
            present, fitted = prior > 0, mcr.best_g(features, sample.labels, shrinkage=1e-3)
            head = mcr.LabelModel(fitted.mean, np.zeros_like(table), np.zeros_like(prior))
            head.g[present], head.prior[present] = fitted.g, fitted.prior
        model = replace(model, head_arrays={k: v.astype("f4") for k, v in head._asdict().items()})
    threshold = np.quantile(model.probabilities(features).max(1), _UNSURE_SHARE)
    return replace(model, known_threshold=min(float(threshold), 0.9))


def _predict(model: Classifier, data: Dataset) -> tuple[np.ndarray, trials.Accuracy]:
    probabilities = model.probabilities(model.embed_prepared(data.images))
    if not np.isfinite(probabilities).all():
        raise FewshotError("The model gives NaN or infinite scores, so no accuracy can be stated.")
    return probabilities, trials.proportion(probabilities.argmax(1) == data.labels)


def _load(recipe: MCRRecipe, source: Source, stream: bool) -> splits.Split:
    split = splits.by_image(source, recipe.preprocessing, recipe.holdout, stream)
    if split.role == "test" and (recipe.validate_every or recipe.keep_best):
        raise FewshotError(
            "Validation must not use the test set: add --holdout 10000, for example."
        )
    if recipe.samples is None:
        return split
    train, classes = split.train, np.count_nonzero(split.train.counts)
    if not classes <= recipe.samples <= len(train):
        raise FewshotError(f"--samples must be from {classes} to {len(train)} for {source.name}.")
    train = train.take(np.flatnonzero(splits.stratified(train, recipe.samples, recipe.seed)))
    return split._replace(train=train, description=f"{len(train):,} of {split.description}")


def train_mcr(recipe: MCRRecipe, source: Source, options: RunOptions) -> dict[str, Any] | None:
    """Train, score the held-out images, and fill the run's folder. Returns the results."""
    split = _load(recipe, source, options.stream)
    train, held_out = split.train, split.held_out
    losses = ["hscore", "logloss"] if recipe.loss == "both" else [recipe.loss]
    tasks = {loss: classifier_task(recipe, loss, train) for loss in losses}

    def validate(loss: str, weights: Weights) -> dict[str, float]:
        return {
            "validation": _predict(_classifier(recipe, loss, train, weights, {}), held_out)[1].mean
        }

    with common.training_run("train-mcr", tasks[losses[0]], source, split, options) as run:
        models: dict[str, Classifier] = {}
        for loss, task in tasks.items():
            file_name = f"{loss}.safetensors" if models else FILE_NAME
            build = partial(_classifier, recipe, loss, train)
            models[loss] = common.train_or_reopen(
                task, run, loss, file_name, partial(validate, loss), build
            )
        if run.folder is None:
            return None

        results: dict[str, Any] = {
            "dataset": source.name,
            "data": split.description,
            "split": split.role,
            "images": len(held_out),
            "models": {},
            "warnings": [],
        }
        probabilities, chance = {}, held_out.counts.max() / len(held_out)
        for loss, model in models.items():
            probabilities[loss], accuracy = _predict(model, held_out)
            results["models"][loss] = {
                "accuracy": accuracy._asdict(),
                "seconds": model.training["seconds"],
            }
            name = f"the {tables.LOSS_NAMES[loss]} model"
            results["warnings"] += common.collapse_warnings(name, accuracy._asdict(), chance)

        def report() -> list[Section]:
            parts: list[Section] = [
                *tables.classifier_tables(results),
                sections.curves(run.metrics()),
            ]
            for loss, values in probabilities.items():
                parts += sections.classifier_mistakes(tables.LOSS_NAMES[loss], held_out, values)
            return parts

        return common.finish(run, results, report)
