"""What a deeper network and a longer run add to `best`, and how much of it distillation keeps."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from experiments import dependence
from experiments.lab import Lab, Outputs, Record, accuracy
from experiments.oneshot import measures, omniglot
from experiments.residual import Residual
from fewshot_jax import load_model, losses, train
from fewshot_jax._runtime import storage
from fewshot_jax.data import splits
from fewshot_jax.data.sources import open_source
from fewshot_jax.embedding.model import Model
from fewshot_jax.evaluation import verification
from fewshot_jax.evaluation.embeddings import by_protocol
from fewshot_jax.models.modes import TrainingRows
from fewshot_jax.recipes.encoders import encoder, whitened
from fewshot_jax.recipes.settings import SiameseRecipe
from fewshot_jax.recipes.tasks import siamese_task
from fewshot_jax.reporting.tables import Table

TEACHER = omniglot.BEST.updated(
    steps=11_000, learning_rate=5e-3, composites=1, rotation=10, shear=0.15, zoom=0.12, elastic=0.04
)
STUDENT = TEACHER.updated(steps=6000, learning_rate=7e-3, weight_decay=0.1)
_IMITATION, _TRIALS = 8.0, 100_000


class Imitation(nn.Module):
    """The recipe's loss, and how far a linear map of the features points from the teacher's."""

    own: nn.Module

    @nn.compact
    def __call__(self, outputs: Any, labels: Array, training_rows: TrainingRows) -> Any:
        features, target = outputs
        guess = nn.Dense(target.shape[1], use_bias=False)(features)
        apart = 1 - jnp.vecdot(losses.normalize(guess), losses.normalize(target)).mean()
        own = self.own(features, labels, training_rows)["loss"]
        return {"loss": own + _IMITATION * apart, "apart": apart}


class Lesson(nn.Module):
    """Student and teacher see the same jittered images."""

    student: nn.Module
    teacher: Callable[[Array], Array]

    def __call__(self, images: Array, training_rows: TrainingRows | None = None) -> Any:
        return self.student(images, training_rows), self.teacher(images)


@cache
def _split() -> splits.Split:
    return splits.by_class(open_source("omniglot"), TEACHER.preprocessing, False)


def _folder(*recipes: SiameseRecipe) -> Path:
    tag = storage.digest([recipe.flat() for recipe in recipes], {})[:8]
    return Path("runs/experiments", f"distilled-{tag}")


def _finished(model: Model, recipe: SiameseRecipe) -> Model:
    split = _split()
    model = replace(whitened(model, split.train, recipe.whiten), views=recipe.views)
    embeddings = model.embed_prepared(split.held_out.images)
    return replace(
        model, calibration=verification.calibrate(model.compare, embeddings, split.held_out)
    )


@cache
def _teacher(recipe: SiameseRecipe) -> Model:
    data = _split().train
    task = siamese_task(recipe, data)._replace(module=Residual())
    model = encoder(recipe, data, train(**task._asdict(), out=_folder(recipe)))
    return _finished(replace(model, network=task.module), recipe)


def _student(teacher_recipe: SiameseRecipe, recipe: SiameseRecipe) -> Model:
    data, teacher = _split().train, _teacher(teacher_recipe)

    def target(images: Array) -> Array:
        return teacher.network.apply(teacher.variables, images) @ teacher.head_arrays["whitening"]

    task = siamese_task(recipe, data)
    task = task._replace(module=Lesson(task.module, target), loss=Imitation(task.loss))
    trained = train(**task._asdict(), out=_folder(teacher_recipe, recipe))
    own = {name: tree["student"] for name, tree in trained.variables.items()}
    return _finished(replace(encoder(recipe, data, trained), variables=own), recipe)


def _measure(make: Callable[[], Model]) -> Record:
    model, data = make(), _split().held_out
    found = by_protocol(model.compare, model.embed_prepared(data.images), data, 20, count=_TRIALS)
    named = {f"validation {protocol}": each.summary for protocol, each in found.items()}
    return named | measures.of_model(model)


def build(lab: Lab) -> Outputs:
    teacher, student = (r.updated(steps=4) if lab.smoke else r for r in (TEACHER, STUDENT))
    code = partial(dependence.behaviour, TEACHER)
    plan: dict[str, tuple[str, Any, Callable[[], Model]]] = {
        "shipped": ("the shipped encoder, by `best`", load_model().fingerprint, load_model),
        "teacher": ("residual, 12 convolutions", teacher.flat(), partial(_teacher, teacher)),
        "student": (
            "`best`'s network, distilled from it",
            [teacher.flat(), student.flat(), _IMITATION],
            partial(_student, teacher, student),
        ),
    }
    columns = (
        "validation within-alphabet",
        "validation unstructured",
        "official",
        "eval10 within-alphabet",
        "eval20 unstructured",
    )
    rows = []
    for name, (title, settings, make) in plan.items():
        if found := lab.stored(f"distilled-{name}", settings, partial(_measure, make), code):
            rows.append([title, *(accuracy([found], key) for key in columns)])
    return {"distilled": Table("", ["20-way one-shot accuracy, %", *columns], rows)}
