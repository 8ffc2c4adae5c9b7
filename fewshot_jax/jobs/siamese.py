"""`train-siamese`: a one-shot encoder, validated and calibrated on classes that it never saw."""

from dataclasses import replace
from typing import Any

import numpy as np

from fewshot_jax import mcr
from fewshot_jax.data import splits
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.sources import Source
from fewshot_jax.evaluation import open_set, trials
from fewshot_jax.jobs import common
from fewshot_jax.model import FILE_NAME, OneShotModel
from fewshot_jax.reporting import sections, tables
from fewshot_jax.reporting.page import Section
from fewshot_jax.settings import RunOptions, SiameseRecipe
from fewshot_jax.training.objectives import siamese_task
from fewshot_jax.training.step import Weights

_WAYS = 20
_TRIALS = 10_000
_WHITENING_IMAGES = 20_000
# Validation during training uses a few drawings of each class, so that it stays cheap.
_QUICK_IMAGES, _QUICK_TRIALS = 1400, 2000


def _encoder(recipe: SiameseRecipe, train: Dataset, weights: Weights) -> OneShotModel:
    """The weights as a model with one view, before whitening and calibration."""
    return OneShotModel(
        architecture=recipe.architecture,
        preprocessing=recipe.preprocessing,
        class_names=train.class_names,
        variables=weights.variables,
        head=recipe.head,
        head_arrays={} if recipe.head == "cosine" else weights.head,
    )


def _play(
    model: OneShotModel, embeddings: np.ndarray, data: Dataset, count: int
) -> dict[str, trials.Outcome]:
    ways = min(_WAYS, trials.most_ways(data))
    return {
        protocol: trials.play(
            model.compare, embeddings, trials.draw(data, protocol, ways, 1, count, 0)
        )
        for protocol in trials.protocols(data)
    }


def train_siamese(
    recipe: SiameseRecipe, source: Source, options: RunOptions
) -> dict[str, Any] | None:
    """Train, calibrate, and fill the run's folder. Returns the results, on validation classes."""
    split = splits.by_class(source, recipe.preprocessing, options.stream)
    train, held_out = split.train, splits.at_most(split.held_out, splits.MAX_HELD_OUT)
    task, few = siamese_task(recipe, train), splits.at_most(held_out, _QUICK_IMAGES)
    embedded: dict[str, np.ndarray] = {}

    def held_out_embeddings(model: OneShotModel) -> np.ndarray:
        if model.fingerprint not in embedded:
            embedded[model.fingerprint] = model.embed_prepared(held_out.images)
        return embedded[model.fingerprint]

    def validate(weights: Weights) -> dict[str, float]:
        model = _encoder(recipe, train, weights)
        outcomes = _play(model, model.embed_prepared(few.images), few, _QUICK_TRIALS)
        return {f"validation_{name}": each.summary["mean"] for name, each in outcomes.items()}

    def build(weights: Weights, training: dict[str, Any]) -> OneShotModel:
        model = _encoder(recipe, train, weights)
        if recipe.whiten:
            sample = splits.at_most(train, _WHITENING_IMAGES)
            features = model.embed_prepared(sample.images)
            whitening = mcr.within_class_whitening(features, sample.labels, recipe.whiten)
            model = replace(model, head_arrays={"whitening": whitening.astype(np.float32)})
        model = replace(model, views=recipe.views, training=training)
        calibration = open_set.calibrate(model.compare, held_out_embeddings(model), held_out)
        return replace(model, calibration=calibration)

    with common.training_run("train-siamese", task, source, split, options) as run:
        model = common.train_or_reopen(task, run, "siamese", FILE_NAME, validate, build)
        if model is None:
            return None
        outcomes = _play(model, held_out_embeddings(model), held_out, _TRIALS)
        name, hardest = next(iter(outcomes.items()))
        ways = hardest.scores.shape[2]
        warnings = common.collapse_warnings(
            "the encoder", hardest.summary["mean"], 1 / ways, len(held_out)
        )
        last_loss = next((line["loss"] for line in reversed(run.metrics())), 0)
        if recipe.loss in ("pair", "all-pairs") and last_loss > 0.68:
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
            "splits": {
                "validation": {protocol: each.summary for protocol, each in outcomes.items()}
            },
            "warnings": warnings,
        }

        def report() -> list[Section]:
            return [
                *tables.oneshot_tables(results),
                sections.curves(run.metrics()),
                *(sections.trial(protocol, held_out, *each) for protocol, each in outcomes.items()),
                *sections.oneshot_mistakes(f"{name}, validation", held_out, *hardest),
            ]

        return common.finish(run, results, report)
