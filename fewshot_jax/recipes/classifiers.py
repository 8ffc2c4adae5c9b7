"""The plans of `train-mcr`: an H-score classifier and its log-loss baseline."""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from fewshot_jax import mcr
from fewshot_jax._runtime.storage import Arrays
from fewshot_jax.data import splits
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.sources import Source
from fewshot_jax.embedding.classifier import ClassCalibration
from fewshot_jax.embedding.model import Model
from fewshot_jax.errors import FewshotError
from fewshot_jax.evaluation.calibration import fit_sharpness
from fewshot_jax.models.cnn import Encoder
from fewshot_jax.open_set.classifiers import (
    TrainingGallery,
    fit_nearest_centre,
    spliced,
    void_images,
)
from fewshot_jax.recipes import backbone, starting, tasks
from fewshot_jax.recipes.settings import BackboneClassifier, MCRRecipe
from fewshot_jax.training.loop import Validation
from fewshot_jax.training.settings import RunOptions
from fewshot_jax.training.step import Weights

_SET_ASIDE_IMAGES, _SET_ASIDE_SHARE = 1000, 0.1
_MAX_CALIBRATION_IMAGES = 3000
_HEAD_FITTING_IMAGES, _HEAD_FITTING_IMAGES_A_CLASS = 5000, 20
_ABSENT_LOGIT = -1e4


def _set_aside(
    split: splits.Split, name: str, recipe: MCRRecipe | BackboneClassifier, on_all: bool = False
) -> tuple[splits.Split, Dataset]:
    """The split to train on, and the images to calibrate on, which are never the test set's.

    Without a validation split these are taken from training, unless that is to be `on_all` images.
    """
    data, classes = split.train, int(np.count_nonzero(split.train.counts))
    unseen = split.validation if split.role == "test" else split.held_out
    count, seed = len(data), 0
    if recipe.samples is not None:
        if not classes <= recipe.samples <= len(data):
            raise FewshotError(f"--samples must be from {classes} to {len(data)} for {name}.")
        count, seed = recipe.samples, recipe.seed
    elif unseen is None and not on_all:
        wanted = min(max(_SET_ASIDE_IMAGES, classes), round(_SET_ASIDE_SHARE * len(data)))
        count = max(len(data) - wanted, classes)
    if count == len(data):
        return split, unseen or data
    kept = splits.stratified(data, count, seed)
    train, text = data.where(kept), f"{count:,} of {split.description}"
    if unseen is None:
        unseen = data.where(~kept).apart_from(train)
        text += "; the other training images are for calibration"
    return split._replace(train=train, description=text), unseen or train


def _has_only_a_test_split(split: splits.Split) -> bool:
    return split.role == "test" and split.validation is None


def _sample(data: Dataset, count: int) -> Dataset:
    return data.where(splits.stratified(data, count))


def _finite_features(model: Model, data: Dataset) -> np.ndarray:
    features = model.embed_prepared(data.images)
    if not np.isfinite(features).all():
        raise FewshotError("The model gives NaN or infinite scores, so no accuracy can be stated.")
    return features


def _mcr_head(fitted: mcr.LabelModel, labels: np.ndarray, classes: int) -> Arrays:
    """The head's arrays, with a row of zeros for each class that no training image has."""
    g, prior = np.zeros((classes, fitted.g.shape[1]), "f4"), np.zeros(classes, "f4")
    g[np.unique(labels)], prior[np.unique(labels)] = fitted.g, fitted.prior
    return {"mean": fitted.mean.astype("f4"), "g": g, "prior": prior}


def _logistic_head(features: np.ndarray, labels: np.ndarray, classes: int) -> Arrays:
    from sklearn.linear_model import LogisticRegression

    fitted = LogisticRegression(alpha=0.01, max_iter=300).fit(features, labels)
    table, bias = np.zeros((classes, features.shape[1]), "f"), np.full(classes, _ABSENT_LOGIT, "f")
    bias[fitted.classes_] = 0
    # Of two classes, scikit-learn gives weights to the second alone.
    weighted = fitted.classes_[-len(fitted.coef_) :]
    table[weighted], bias[weighted] = fitted.coef_, fitted.intercept_
    return {"table": table, "bias": bias}


class FromScratch:
    """A convolutional network for each loss, trained together with its head."""

    def __init__(self, recipe: MCRRecipe, source: Source, options: RunOptions) -> None:
        tasks.require_room(recipe)
        self.recipe, self.preprocessing = recipe, recipe.preprocessing
        self.variables = starting.initial_variables(recipe)
        split = splits.by_image(source, recipe.preprocessing, recipe.holdout, options.stream)
        if _has_only_a_test_split(split) and (recipe.validate_every or recipe.keep_best):
            raise FewshotError(
                "Validation must not use the test set: add --holdout 10000, for example."
            )
        # Neither the paper nor a run of format 1 kept images back for calibration.
        as_in_the_paper = source.name == "mnist" and recipe.label_table == "learned"
        on_all = as_in_the_paper or bool(starting.earlier_defaults(recipe.command, options))
        self.split, self.unseen = _set_aside(split, source.name, recipe, on_all)
        self.steps = tasks.classifier_task(recipe, "hscore", self.split.train).steps

    def training(self, loss: str) -> tasks.Training:
        recipe = self.recipe
        task = tasks.classifier_task(recipe, loss, self.split.train)
        validation = Validation(
            partial(self._validate, loss), recipe.validate_every, recipe.keep_best
        )
        return tasks.Training(task, self.variables, validation)

    def _with_head(self, loss: str, weights: Weights) -> tuple[Model, Dataset, np.ndarray]:
        """The uncalibrated model, with a sample of the training images and their features."""
        train, learned = self.split.train, self.recipe.label_table == "learned"
        head, prior = weights.loss_variables["params"], train.counts / len(train)
        model = Model(
            network=Encoder(self.recipe.architecture),
            inputs=self.preprocessing,
            class_names=train.class_names,
            variables=weights.variables,
            head=loss,
        )
        enough = max(_HEAD_FITTING_IMAGES, _HEAD_FITTING_IMAGES_A_CLASS * len(prior))
        sample = train if learned else _sample(train, enough)
        features = _finite_features(model, sample)
        if loss == "hscore" and learned:
            fitted = mcr.LabelModel(features.mean(0), head["table"] - prior @ head["table"], prior)
            head = {name: each.astype("f4") for name, each in fitted._asdict().items()}
        elif loss == "hscore":
            fitted = mcr.best_g(features, sample.labels, shrinkage=1e-3)
            head = _mcr_head(fitted, sample.labels, len(prior))
        return replace(model, head_arrays=head), sample, features

    def _validate(self, loss: str, weights: Weights) -> dict[str, float]:
        model, _, _ = self._with_head(loss, weights)
        scores = model.class_scores(_finite_features(model, self.unseen))
        return {"validation": float(np.mean(scores.argmax(1) == self.unseen.labels))}

    def finish(self, loss: str, weights: Weights) -> Model:
        model, sample, features = self._with_head(loss, weights)
        unseen = _sample(self.unseen, _MAX_CALIBRATION_IMAGES)
        unseen_features = _finite_features(model, unseen)
        sharpness = fit_sharpness(model.class_scores(unseen_features), unseen.labels)
        # Training sees no real stranger, so spliced and empty images stand in for them.
        splices = spliced(unseen if np.count_nonzero(unseen.counts) > 1 else sample)
        voids = void_images(self.preprocessing)
        stand_ins = model.embed_prepared(np.concatenate([splices, voids]))
        rule = fit_nearest_centre(
            (features, sample.labels),
            (unseen_features, unseen.labels),
            len(model.class_names),
            *np.split(stand_ins, [len(splices)]),
        )
        return replace(model, calibration=ClassCalibration(sharpness, rule))

    def embed_held_out(self, model: Model) -> np.ndarray:
        return _finite_features(model, self.split.held_out)


class OnBackbone:
    """MCR's closed form or logistic regression, on frozen features and any tuned ones."""

    def __init__(self, recipe: BackboneClassifier, source: Source, _: RunOptions) -> None:
        self.recipe, self.start = recipe, backbone.with_blocks_to_tune(recipe, source.white)
        self.preprocessing = self.start.preprocessing
        self.steps = recipe.steps if recipe.blocks else 0
        split = splits.by_image(source, self.preprocessing, recipe.holdout, stream=True)
        self.split, self.unseen = _set_aside(split, source.name, recipe)

    @cached_property
    def _train_and_unseen(self) -> tuple[backbone.Cached, backbone.Cached]:
        train = backbone.cache(self.start, self.split.train, with_crops=True)
        return train, backbone.cache(self.start, self.unseen)

    @cached_property
    def _held_out(self) -> backbone.Cached:
        if self.unseen is self.split.held_out:
            return self._train_and_unseen[1]
        return backbone.cache(self.start, self.split.held_out)

    def training(self, loss: str) -> tasks.Training | None:
        return backbone.training(self.recipe, self.start, self._train_and_unseen[0], loss)

    def finish(self, loss: str, weights: Weights | None) -> Model:
        names, (train, unseen) = self.split.train.class_names, self._train_and_unseen
        tuned = backbone.with_weights(self.start, weights)

        def with_head(features: np.ndarray, labels: np.ndarray) -> Model:
            if loss == "hscore":
                head = _mcr_head(mcr.best_g(features, labels), labels, len(names))
            else:
                head = _logistic_head(features, labels, len(names))
            return replace(tuned, class_names=names, head=loss, head_arrays=head)

        features, unseen_features = (backbone.features(tuned, each) for each in (train, unseen))
        model = with_head(features, train.labels)
        sharpness = fit_sharpness(model.class_scores(unseen_features), unseen.labels)
        if _has_only_a_test_split(self.split) and self.recipe.samples is None:
            # The training images that were set aside have served, so the head gets them too.
            labels = np.concatenate([train.labels, unseen.labels])
            model = with_head(np.concatenate([features, unseen_features]), labels)
        # Tuning draws strangers toward the classes, so `known` rests on the frozen features.
        members = TrainingGallery.fit(train.features[train.whole], train.labels[train.whole])
        return replace(model, calibration=ClassCalibration(sharpness, members))

    def embed_held_out(self, model: Model) -> np.ndarray:
        return backbone.features(model, self._held_out)
