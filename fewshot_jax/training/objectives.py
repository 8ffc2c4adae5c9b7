"""Each `--loss`: the head that it learns, the batches that it needs, and its value."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from fewshot_jax import losses, memory
from fewshot_jax.data import samplers
from fewshot_jax.data.composites import with_composites
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.samplers import Batch
from fewshot_jax.errors import FewshotError
from fewshot_jax.models.heads import init_pair_head, pair_logits
from fewshot_jax.settings import MAX_STEPS, MCRRecipe, Recipe, SiameseRecipe
from fewshot_jax.training import devices
from fewshot_jax.training.step import Metrics, Task

_GLOROT = jax.nn.initializers.glorot_uniform()
_SCALES = {"cosine-softmax": 20.0, "prototypical": 15.0, "hscore-table": 100.0}


def require_room(recipe: Recipe, table_rows: int = 0) -> None:
    """Refuse a recipe that these devices cannot hold."""
    layers, room = recipe.architecture.convolutions, devices.memory_each()
    memory.require(recipe.flat(), layers, room, jax.device_count(), table_rows)


def classifier_task(recipe: MCRRecipe, loss: str, data: Dataset) -> Task:
    """The H-score against a dense layer on the one-hot label, or log-loss under a softmax."""
    classes, width = len(data.class_names), recipe.architecture.features
    require_room(recipe, classes)

    def init_head(key: Array) -> dict[str, Array]:
        bias = jnp.zeros(width if loss == "hscore" else classes)
        return {"table": _GLOROT(key, (classes, width)), "bias": bias}

    def hscore(head: Any, f: Array, batch: Batch) -> Metrics:
        g = head["table"] + head["bias"]
        options: dict[str, Any] = {"nested": recipe.nested, "center": recipe.center}
        return {"loss": -losses.label_hscore(f, batch.labels, g, weights=batch.weights, **options)}

    def logloss(head: Any, f: Array, batch: Batch) -> Metrics:
        logits = f @ head["table"].T + head["bias"]
        each = optax.losses.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
        return {"loss": jnp.average(each, weights=batch.weights)}

    steps = recipe.steps or max(1, round(recipe.epochs * -(-len(data) // recipe.batch_size)))
    if steps > MAX_STEPS:
        raise FewshotError(f"--epochs makes {steps:,} steps here; the limit is {MAX_STEPS:,}.")
    sample = samplers.epochs(data, recipe.batch_size, recipe.seed)
    return Task(recipe, steps, data, sample, init_head, hscore if loss == "hscore" else logloss)


def _given(**options: float | None) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _on_given_pairs(recipe: SiameseRecipe, head: Any, f: Array, batch: Batch) -> Metrics:
    # Each pair is a batch of one, so that padding can be weighed out.
    a, b = f.reshape(2, -1, 1, f.shape[1])
    same = jnp.equal(*batch.labels.reshape(2, -1, 1))
    mean = partial(jnp.average, weights=batch.weights[: len(a)])
    if recipe.loss == "contrastive":
        loss: Any = partial(losses.contrastive_loss, **_given(margin=recipe.margin))
        return {"loss": mean(jax.vmap(loss)(losses.normalize(a), losses.normalize(b), same))}
    logits = jax.vmap(partial(pair_logits, recipe.head, head))(a, b)[:, 0]
    each = jax.vmap(losses.siamese_loss)(logits, same)
    return {"loss": mean(each), "pair_accuracy": mean(((logits > 0) == same)[:, 0])}


def _on_classes(recipe: SiameseRecipe, head: Any, f: Array, batch: Batch) -> Metrics:
    labels, margin = batch.labels, _given(margin=recipe.margin)
    scale, count = recipe.scale or _SCALES.get(recipe.loss, 30.0), len(f) // recipe.examples
    unit = losses.normalize(f)
    # On a sphere of fixed radius, a loss cannot spend its effort on the lengths.
    sphere = unit * scale**0.5
    views = list(sphere.reshape(recipe.examples, count, -1))
    first, others = jnp.tile(views[0], (recipe.examples - 1, 1)), sphere[count:]
    choices: dict[str, Callable[[], Array]] = {
        "cosine-softmax": lambda: losses.cosine_softmax_loss(
            f, labels, head["table"], scale=scale, **margin
        ),
        "supcon": lambda: losses.supervised_contrastive_loss(f, labels, temperature=1 / scale),
        "prototypical": lambda: losses.prototypical_loss(
            others, labels[count:], views[0], labels[:count]
        ),
        "triplet-hard": lambda: losses.triplet_loss(unit, labels, mining="hard", **margin),
        "triplet-semihard": lambda: losses.triplet_loss(unit, labels, mining="semihard", **margin),
        "all-pairs": lambda: losses.all_pairs_siamese_loss(
            pair_logits(recipe.head, head, f, f), labels
        ),
        "all-pairs-contrastive": lambda: losses.all_pairs_contrastive_loss(unit, labels, **margin),
        "hscore": lambda: -losses.two_view_hscore(first, others),
        "hscore-nested": lambda: -losses.two_view_hscore(first, others, nested=True) / f.shape[1],
        "hscore-table": lambda: (
            -losses.label_hscore(
                sphere, labels, losses.normalize(head["table"]) * scale**0.5, center=True
            )
        ),
        "soft-hgr": lambda: -losses.multimodal_hscore(views),
    }
    return {"loss": choices[recipe.loss]()}


def siamese_task(recipe: SiameseRecipe, data: Dataset) -> Task:
    width, size, turns = recipe.architecture.features, recipe.batch_size, recipe.orientations
    learns_table = recipe.loss in ("cosine-softmax", "hscore-table")
    require_room(recipe, learns_table * len(data.class_names) * (1 + recipe.composites) * turns)
    if recipe.composites:
        data = with_composites(data, recipe.composites, recipe.seed)
    if not learns_table and recipe.examples < 2:
        raise FewshotError(
            f"--loss {recipe.loss} compares classmates: it needs --examples 2 or more."
        )

    def init_head(key: Array) -> dict[str, Array]:
        if learns_table:
            return {"table": _GLOROT(key, (len(data.class_names) * turns, width))}
        return init_pair_head(recipe.head, key, recipe.architecture)

    if recipe.loss in ("pair", "contrastive"):
        sample = samplers.pairs(data, size, recipe.pairs, recipe.copies, turns, recipe.seed)
        objective = partial(_on_given_pairs, recipe)
    else:
        sample = samplers.classes(data, size, recipe.examples, turns, recipe.alphabets, recipe.seed)
        objective = partial(_on_classes, recipe)
    return Task(recipe, recipe.steps, data, sample, init_head, objective, turns > 1)
