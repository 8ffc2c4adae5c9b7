"""Whether a deeper, residual network beats `best` on held-out digits."""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from experiments import dependence
from experiments.lab import Lab, Outputs, Record, accuracy
from experiments.residual import Residual
from fewshot_jax import MCRClassifier, train
from fewshot_jax.data import splits
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.sources import open_source
from fewshot_jax.evaluation.trials import proportion
from fewshot_jax.models import FastDense
from fewshot_jax.models.modes import TrainingRows
from fewshot_jax.recipes import MCR
from fewshot_jax.recipes.settings import MCRRecipe
from fewshot_jax.recipes.tasks import classifier_task
from fewshot_jax.reporting.tables import Table


class Deeper(nn.Module):
    """`best`'s dense layers, on the residual network."""

    @nn.compact
    def __call__(self, images: Array, training_rows: TrainingRows | None = None) -> Array:
        images = jnp.pad(images, ((0, 0), (2, 2), (2, 2), (0, 0)))  # 32 halves four times.
        hidden = nn.relu(Residual((48, 96, 128), (1, 1, 1), 128)(images, training_rows))
        small = nn.initializers.variance_scaling(0.02, "fan_in", "uniform")
        return FastDense(16, kernel_init=small)(hidden)


_BEST = MCR["best"].updated(loss="hscore", holdout=10_000)
# By name: the title, and what replaces the recipe's network.
_ROWS = {
    "best": ("`best`", None),
    "residual": ("residual, 10 convolutions", Deeper()),
}


def _measure(recipe: MCRRecipe, network: Deeper | None, most_images: int) -> Record:
    source = open_source("mnist")
    split = splits.by_image(source, recipe.preprocessing, recipe.holdout, False)
    task = classifier_task(recipe, "hscore", split.train)
    trained = train(**task._replace(module=network or task.module)._asdict())

    def features(data: Dataset) -> np.ndarray:
        return trained.embed(np.asarray(data.images) / np.float32(255))

    some = splits.at_most(split.train, min(5000, most_images))
    head = MCRClassifier(shrinkage=1e-3).fit(features(some), some.labels)
    sets = {"held": split.held_out, "test": source.load("test", recipe.preprocessing)}
    sets = {name: splits.at_most(data, most_images) for name, data in sets.items()}
    return {
        name: proportion(head.predict(features(data)) == data.labels)._asdict()
        for name, data in sets.items()
    }


def build(lab: Lab) -> Outputs:
    recipe, rows = _BEST.updated(steps=4) if lab.smoke else _BEST, []
    for name, (title, network) in _ROWS.items():
        settings, code = [recipe.flat(), str(network)], partial(dependence.behaviour, _BEST)
        measure = partial(_measure, recipe, network, 100 if lab.smoke else 10_000)
        if found := lab.stored(f"deeper-{name}", settings, measure, code):
            cells = (accuracy([found], key, digits=2) for key in ("held", "test"))
            rows.append([title, *cells, f"{recipe.epochs:g}"])
    return {"deeper": Table("", ["network", "held-out accuracy, %", "test, %", "epochs"], rows)}
