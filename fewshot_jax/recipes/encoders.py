"""The plans of `train-siamese`: an encoder, validated and calibrated on classes it never saw."""

from dataclasses import replace
from functools import cached_property, partial

import jax
import numpy as np
from PIL import Image

from fewshot_jax import mcr
from fewshot_jax.data import splits
from fewshot_jax.data.augment import augment
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.images import photos
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.data.sources import Source
from fewshot_jax.embedding.model import Model
from fewshot_jax.errors import FewshotError
from fewshot_jax.evaluation import verification
from fewshot_jax.models.cnn import Encoder
from fewshot_jax.recipes import backbone, results, starting, tasks
from fewshot_jax.recipes.settings import BackboneEncoder, SiameseRecipe
from fewshot_jax.training.loop import Validation
from fewshot_jax.training.settings import RunOptions
from fewshot_jax.training.step import Weights

_WHITENING_IMAGES = 20_000
# Validation during training uses a few drawings of each class, so that it stays cheap.
_QUICK_IMAGES, _QUICK_TRIALS = 1400, 2000
_MAX_HELD_OUT_PHOTOGRAPHS = 2000


def encoder(recipe: SiameseRecipe, train: Dataset, trained: Weights | Model) -> Model:
    """The weights as a model with one view, before whitening and calibration."""
    return Model(
        network=Encoder(recipe.architecture),
        inputs=recipe.preprocessing,
        class_names=() if recipe.unlabelled else train.class_names,
        variables=trained.variables,
        head=recipe.head,
        head_arrays={} if recipe.head == "cosine" else trained.loss_variables["params"],
    )


def whitened(model: Model, train: Dataset, strength: float) -> Model:
    if not strength:
        return model
    sample = splits.at_most(train, _WHITENING_IMAGES)
    features = model.embed_prepared(sample.images)
    whitening = mcr.within_class_whitening(features, sample.labels, strength)
    return replace(model, head_arrays={"whitening": whitening.astype(np.float32)})


class FromScratch:
    """A convolutional network, trained on a metric loss."""

    def __init__(self, recipe: SiameseRecipe, source: Source, options: RunOptions) -> None:
        tasks.require_room(recipe)
        self.recipe, self.preprocessing, self.steps = recipe, recipe.preprocessing, recipe.steps
        self.variables = starting.initial_variables(recipe)
        if recipe.unlabelled:
            split = splits.without_labels(source, self.preprocessing, options.stream, self._augment)
        elif source.unlabelled:
            raise FewshotError(
                f"{source.name} has no labels: {source.unlabelled}. To train without them, leave "
                "--recipe out."
            )
        else:
            split = splits.by_class(source, self.preprocessing, options.stream)
        self.split = split._replace(held_out=splits.at_most(split.held_out, splits.MAX_HELD_OUT))
        self.task = tasks.siamese_task(recipe, split.train)
        self._embeddings: np.ndarray | None = None

    def _augment(self, images: np.ndarray) -> np.ndarray:
        seeds = np.arange(1, len(images) + 1)
        copies = jax.jit(augment, static_argnums=0)(self.recipe.augmentation, images, seeds, None)
        return np.round(255 * np.asarray(copies)).astype(np.uint8)

    def training(self, _: str) -> tasks.Training:
        recipe, few = self.recipe, splits.at_most(self.split.held_out, _QUICK_IMAGES)

        def validate(weights: Weights) -> dict[str, float]:
            model = encoder(recipe, self.split.train, weights)
            embeddings = model.embed_prepared(few.images)
            outcomes = results.one_shot_trials(model, embeddings, few, _QUICK_TRIALS)
            return {f"validation_{name}": each.accuracy for name, each in outcomes.items()}

        validation = Validation(validate, recipe.validate_every, recipe.keep_best)
        return tasks.Training(self.task, self.variables, validation)

    def finish(self, _: str, weights: Weights) -> Model:
        recipe, train = self.recipe, self.split.train
        model = whitened(encoder(recipe, train, weights), train, recipe.whiten)
        model = replace(model, views=recipe.views)
        if recipe.unlabelled:  # Augmented copies are far more alike than classmates are.
            return model
        embeddings = self.embed_held_out(model)
        calibration = verification.calibrate(model.compare, embeddings, self.split.held_out)
        return replace(model, calibration=calibration)

    def embed_held_out(self, model: Model) -> np.ndarray:
        if self._embeddings is None:  # Calibration and the results ask about the same model.
            self._embeddings = model.embed_prepared(self.split.held_out.images)
        return self._embeddings


def _two_crops(style: Preprocessing, twice: np.ndarray) -> np.ndarray:
    """Two different crops of each photograph, which is given twice in a row."""
    return np.concatenate([photos.crops(Image.fromarray(x), style)[:2] for x in twice[::2]])


class OnBackbone:
    """A pretrained backbone, with a tuned copy of its last blocks."""

    def __init__(self, recipe: BackboneEncoder, source: Source, _: RunOptions) -> None:
        self.recipe, self.start = recipe, backbone.with_blocks_to_tune(recipe, source.white)
        self.preprocessing, self.labelled = self.start.preprocessing, not source.unlabelled
        self.steps = recipe.steps if recipe.blocks else 0
        if self.labelled:
            split = splits.by_class(source, self.preprocessing, stream=True)
        else:
            two_crops = partial(_two_crops, self.preprocessing)
            split = splits.without_labels(source, self.preprocessing, True, two_crops)
            # An image's only classmates are its crops, which a larger set would not get.
            order = np.random.default_rng(0).permutation(len(split.train))
            split = split._replace(train=split.train.only(order < backbone.MAX_IMAGES_WITH_CROPS))
        held_out = splits.at_most(split.held_out, _MAX_HELD_OUT_PHOTOGRAPHS)
        self.split = split._replace(held_out=held_out)

    @cached_property
    def _held_out(self) -> backbone.Cached:
        return backbone.cache(self.start, self.split.held_out)

    def training(self, _: str) -> tasks.Training | None:
        if not self.recipe.blocks:
            return None
        cached = backbone.cache(self.start, self.split.train, with_crops=True)
        return backbone.training(self.recipe, self.start, cached, self.recipe.loss)

    def finish(self, _: str, weights: Weights | None) -> Model:
        model = backbone.with_weights(self.start, weights)
        if not self.labelled:
            return model
        embeddings = self.embed_held_out(model)
        fitted = verification.calibrate(model.compare, embeddings, self.split.held_out)
        return replace(model, class_names=self.split.train.class_names, calibration=fitted)

    def embed_held_out(self, model: Model) -> np.ndarray:
        features = backbone.features(model, self._held_out)
        return features / np.linalg.norm(features, axis=1, keepdims=True)
