"""`train-mcr` and `train-siamese` for photographs, on a pretrained backbone."""

import time
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from PIL import Image

from fewshot_jax import mcr
from fewshot_jax.data import splits
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.images import photos
from fewshot_jax.data.sources import Source
from fewshot_jax.embedding.classifier import ClassCalibration
from fewshot_jax.embedding.model import FILE_NAME, Model
from fewshot_jax.evaluation import confidence, verification
from fewshot_jax.evaluation.calibration import PHOTO_PRIOR
from fewshot_jax.open_set.members import Members
from fewshot_jax.recipes import backbone, classifier, stages, train_mcr, train_siamese
from fewshot_jax.recipes.settings import BackboneClassifier, BackboneEncoder
from fewshot_jax.training import loop
from fewshot_jax.training.runs import Stage
from fewshot_jax.training.settings import RunOptions


def _head(loss: str, features: np.ndarray, labels: np.ndarray, classes: int) -> dict[str, Any]:
    if loss == "hscore":
        return classifier.with_absent_classes(mcr.best_g(features, labels), labels, classes)
    from sklearn.linear_model import LogisticRegression

    fitted = LogisticRegression(C=100, max_iter=300).fit(features, labels)
    table, bias = np.zeros((classes, features.shape[1]), "f"), np.full(classes, -1e4, "f")
    table[fitted.classes_[-len(fitted.coef_) :]], bias[fitted.classes_] = fitted.coef_, 0
    bias[fitted.classes_[-len(fitted.coef_) :]] = fitted.intercept_
    return {"table": table, "bias": bias}


def classifiers(recipe: BackboneClassifier, source: Source, options: RunOptions) -> Any:
    """The closed form, and logistic regression, on frozen features or beside tuned ones."""
    start = backbone.start(recipe, source.white)
    split = splits.by_image(source, start.preprocessing, recipe.holdout, stream=True)
    spare = split.role == "test" and split.validation is None and recipe.samples is None
    split, unseen = train_mcr.set_aside(split, source.name, recipe.samples, recipe.seed)
    train, names = split.train, split.train.class_names

    @cache
    def cached(part: str) -> backbone.Cached:
        if part == "held out" and unseen is split.held_out:
            return cached("unseen")
        data = {"train": train, "unseen": unseen, "held out": split.held_out}[part]
        return backbone.cache(start, data, with_views=part == "train" and recipe.blocks > 0)

    def fit(loss: str, stage: Stage) -> Model:
        began, model = time.monotonic(), start
        if recipe.blocks:
            task, variables = backbone.task(recipe, start, cached("train"), loss)
            model = backbone.tuned(start, loop.fit(task, stage, variables=variables)[0])
        own, other = cached("train"), cached("unseen")
        x, other_x = backbone.features(model, own), backbone.features(model, other)
        found = replace(
            model, class_names=names, head=loss, head_arrays=_head(loss, x, own.labels, len(names))
        )
        # Tuning draws strangers toward the classes, so `known` rests on the frozen features.
        members = Members.fit(own.features[own.whole], own.labels[own.whole])
        sharpness = confidence.fit_sharpness(found.class_scores(other_x), other.labels)
        if spare:  # Training images that have served for calibration.
            both = np.concatenate([x, other_x]), np.concatenate([own.labels, other.labels])
            found = replace(found, head_arrays=_head(loss, *both, len(names)))
        return replace(
            found,
            calibration=ClassCalibration(sharpness, members),
            training={"seconds": time.monotonic() - began},
        )

    steps = recipe.steps if recipe.blocks else 0
    with stages.training_run(
        "train-mcr", recipe, start.preprocessing, steps, source, split, options
    ) as run:
        models = {}
        for loss, name in train_mcr.file_names(recipe.loss).items():
            models[loss] = stages.make_or_reopen(run, name, partial(fit, loss, Stage(run, loss)))
        return train_mcr.report(
            run, source, split, models, lambda model: backbone.features(model, cached("held out"))
        )


def _two_crops(twice: np.ndarray) -> np.ndarray:
    size = twice.shape[1]
    return np.concatenate([photos.views(Image.fromarray(x), size)[:2] for x in twice[::2]])


def encoder(recipe: BackboneEncoder, source: Source, options: RunOptions) -> Any:
    """The backbone with a tuned copy of its last blocks, calibrated on other classes."""
    start = backbone.start(recipe, source.white)
    if source.unlabelled:
        split = splits.without_labels(source, start.preprocessing, True, _two_crops)
        # Only views make classmates here, and more images than this get none.
        order = np.random.default_rng(0).permutation(len(split.train))
        some = order < backbone.MAX_IMAGES_WITH_VIEWS
        split = split._replace(train=split.train.only(some))
    else:
        split = splits.by_class(source, start.preprocessing, stream=True)
    held_out: Dataset = splits.at_most(split.held_out, 2000)
    cached = cache(partial(backbone.cache, start, held_out))

    def embeddings(model: Model) -> np.ndarray:
        x = backbone.features(model, cached())
        return x / np.linalg.norm(x, axis=1, keepdims=True)

    def fit(stage: Stage) -> Model:
        began, model = time.monotonic(), start
        if recipe.blocks:
            views = backbone.cache(start, split.train, with_views=True)
            task, variables = backbone.task(recipe, start, views, recipe.loss)
            model = backbone.tuned(start, loop.fit(task, stage, variables=variables)[0])
        if not source.unlabelled:
            fitted = verification.calibrate(model.compare, embeddings(model), held_out)
            fitted = replace(fitted, **PHOTO_PRIOR)
            model = replace(model, class_names=split.train.class_names, calibration=fitted)
        return replace(model, training={"seconds": time.monotonic() - began})

    steps = recipe.steps if recipe.blocks else 0
    with stages.training_run(
        "train-siamese", recipe, start.preprocessing, steps, source, split, options
    ) as run:
        model = stages.make_or_reopen(run, FILE_NAME, partial(fit, Stage(run, "siamese")))
        return model and train_siamese.report(
            run, source, split, model, embeddings(model), held_out
        )
