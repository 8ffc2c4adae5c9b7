"""From trained weights to a `Model`: its g, its confidence, and what it calls known."""

from dataclasses import replace
from typing import Any

import numpy as np

from fewshot_jax import mcr
from fewshot_jax.data import splits
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.embedding.classifier import ClassCalibration
from fewshot_jax.embedding.model import Model
from fewshot_jax.errors import FewshotError
from fewshot_jax.evaluation import confidence
from fewshot_jax.models.cnn import Encoder
from fewshot_jax.open_set import strangers
from fewshot_jax.recipes.settings import MCRRecipe
from fewshot_jax.training.step import Weights

_HEAD_FITTING_IMAGES = 5000
_MAX_CALIBRATION_IMAGES = 3000


def _sample(data: Dataset, count: int) -> Dataset:
    return data.where(splits.stratified(data, count))


def finite_features(model: Model, data: Dataset) -> np.ndarray:
    features = model.embed_prepared(data.images)
    if not np.isfinite(features).all():
        raise FewshotError("The model gives NaN or infinite scores, so no accuracy can be stated.")
    return features


def with_absent_classes(fitted: mcr.LabelModel, labels: np.ndarray, classes: int) -> dict[str, Any]:
    """Its arrays, with a row of zeros for each class that no training image has."""
    g, prior = np.zeros((classes, fitted.g.shape[1]), "f4"), np.zeros(classes, "f4")
    g[np.unique(labels)], prior[np.unique(labels)] = fitted.g, fitted.prior
    return {"mean": fitted.mean.astype("f4"), "g": g, "prior": prior}


def build(
    recipe: MCRRecipe,
    loss: str,
    train: Dataset,
    calibration: Dataset | None,
    trained: Weights,
    training: dict[str, Any],
) -> Model:
    """The model. Without `calibration` images, only its best class can be relied on."""
    model = Model(
        network=Encoder(recipe.architecture),
        inputs=recipe.preprocessing,
        class_names=train.class_names,
        variables=trained.variables,
        head=loss,
        head_arrays=trained.loss_variables["params"],
        training=training,
    )
    learned, prior = recipe.label_table == "learned", train.counts / len(train)
    sample = _sample(train, len(train) if learned else max(_HEAD_FITTING_IMAGES, 20 * len(prior)))
    features = finite_features(model, sample)
    if loss == "hscore":
        table = trained.loss_variables["params"]["table"]
        head = mcr.LabelModel(features.mean(0), table - prior @ table, prior)
        arrays = {name: each.astype("f4") for name, each in head._asdict().items()}
        if not learned:
            fitted = mcr.best_g(features, sample.labels, shrinkage=1e-3)
            arrays = with_absent_classes(fitted, sample.labels, len(prior))
        model = replace(model, head_arrays=arrays)
    if calibration is None:
        return model

    unseen = _sample(calibration, _MAX_CALIBRATION_IMAGES)
    unseen_features = finite_features(model, unseen)
    splices = strangers.spliced(unseen if np.count_nonzero(unseen.counts) > 1 else sample)
    voids = strangers.void_images(recipe.preprocessing)
    made = np.split(model.embed_prepared(np.concatenate([splices, voids])), [len(splices)])
    sharpness = confidence.fit_sharpness(model.class_scores(unseen_features), unseen.labels)
    rule = strangers.fit(
        (features, sample.labels), (unseen_features, unseen.labels), len(prior), *made
    )
    return replace(model, calibration=ClassCalibration(sharpness, rule))
