"""`train-siamese`: a one-shot encoder, validated and calibrated on classes that it never saw."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from fewshot_jax import mcr
from fewshot_jax.data import splits
from fewshot_jax.data.augment import augment
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.sources import Source
from fewshot_jax.embedding.model import FILE_NAME, Model
from fewshot_jax.errors import FewshotError
from fewshot_jax.evaluation import trials, verification
from fewshot_jax.evaluation.embeddings import by_protocol
from fewshot_jax.models.cnn import Encoder
from fewshot_jax.recipes import stages
from fewshot_jax.recipes.settings import SiameseRecipe
from fewshot_jax.recipes.tasks import require_room, siamese_task
from fewshot_jax.reporting import sections, tables
from fewshot_jax.reporting.page import Section
from fewshot_jax.training.runs import Run, Stage
from fewshot_jax.training.settings import RunOptions
from fewshot_jax.training.step import Weights

_WAYS = 20
_TRIALS = 10_000
_WHITENING_IMAGES = 20_000
# Validation during training uses a few drawings of each class, so that it stays cheap.
_QUICK_IMAGES, _QUICK_TRIALS = 1400, 2000


def encoder(recipe: SiameseRecipe, train: Dataset, trained: Any) -> Model:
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


def _split(recipe: SiameseRecipe, source: Source, stream: bool) -> splits.Split:
    def jitter(images: np.ndarray) -> np.ndarray:
        seeds = np.arange(1, len(images) + 1)
        views = jax.jit(augment, static_argnums=0)(recipe.augmentation, images, seeds, None)
        return np.round(255 * np.asarray(views)).astype(np.uint8)

    if recipe.unlabelled:
        return splits.without_labels(source, recipe.preprocessing, stream, jitter)
    if source.unlabelled:
        raise FewshotError(
            f"{source.name} has no labels: {source.unlabelled}. To train without them, leave "
            "--recipe out."
        )
    return splits.by_class(source, recipe.preprocessing, stream)


def _evaluate(
    model: Model, embeddings: np.ndarray, data: Dataset, count: int
) -> dict[str, trials.Outcome]:
    ways = min(_WAYS, trials.most_ways(data))
    return by_protocol(model.compare, embeddings, data, ways, count=count)


def train_siamese(
    recipe: SiameseRecipe, source: Source, options: RunOptions
) -> dict[str, Any] | None:
    """Train, calibrate, and fill the run's folder. Returns the results, on validation classes."""
    require_room(recipe)
    split = _split(recipe, source, options.stream)
    train, held_out = split.train, splits.at_most(split.held_out, splits.MAX_HELD_OUT)
    task, few = siamese_task(recipe, train), splits.at_most(held_out, _QUICK_IMAGES)
    embedded: dict[str, np.ndarray] = {}

    def held_out_embeddings(model: Model) -> np.ndarray:
        if model.fingerprint not in embedded:
            embedded[model.fingerprint] = model.embed_prepared(held_out.images)
        return embedded[model.fingerprint]

    def validate(trained: Weights) -> dict[str, float]:
        model = encoder(recipe, train, trained)
        outcomes = _evaluate(model, model.embed_prepared(few.images), few, _QUICK_TRIALS)
        return {f"validation_{name}": each.accuracy for name, each in outcomes.items()}

    def build(trained: Weights, training: dict[str, Any]) -> Model:
        model = whitened(encoder(recipe, train, trained), train, recipe.whiten)
        model = replace(model, views=recipe.views, training=training)
        if recipe.unlabelled:  # Two views of one image are far more alike than classmates are.
            return model
        calibration = verification.calibrate(model.compare, held_out_embeddings(model), held_out)
        return replace(model, calibration=calibration)

    with stages.training_run(
        "train-siamese", recipe, recipe.preprocessing, task.steps, source, split, options
    ) as run:
        model = stages.train_or_reopen(
            recipe, task, Stage(run, "siamese"), FILE_NAME, validate, build
        )
        return model and report(run, source, split, model, held_out_embeddings(model), held_out)


def report(
    run: Run,
    source: Source,
    split: splits.Split,
    model: Model,
    embeddings: np.ndarray,
    held_out: Dataset,
) -> dict[str, Any]:
    """Run trials on the validation classes, and fill the run's folder."""
    outcomes = _evaluate(model, embeddings, held_out, _TRIALS)
    name, hardest = next(iter(outcomes.items()))
    ways = hardest.scores.shape[2]
    warnings = stages.collapse_warnings("the encoder", hardest.accuracy, 1 / ways, len(held_out))
    last_loss = next((line["loss"] for line in reversed(run.metrics())), 0)
    if run.config["loss"] in ("pair", "all-pairs") and last_loss > 0.68:
        warnings.append(
            f"Warning: the pair loss has collapsed: {last_loss:.3f}; guessing gives 0.693."
        )
    results = {
        "dataset": source.name,
        "data": split.description,
        "seconds": model.training["seconds"],
        "ways": ways,
        "shots": 1,
        "views": model.views,
        "splits": {"validation": {protocol: each.summary for protocol, each in outcomes.items()}},
        "warnings": warnings,
    }

    def page() -> list[Section]:
        return [
            *tables.oneshot_tables(results),
            *sections.curves(run.metrics()),
            *(sections.trial(protocol, held_out, *each) for protocol, each in outcomes.items()),
            *sections.oneshot_mistakes(f"{name}, validation", held_out, *hardest),
        ]

    return stages.finish(run, results, page)
