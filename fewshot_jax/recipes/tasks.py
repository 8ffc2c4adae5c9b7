"""From a recipe and its data to the network, loss, batches and optimiser that the loop takes."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import optax
from jax import Array

from fewshot_jax import optim
from fewshot_jax._runtime import backend
from fewshot_jax.data import samplers
from fewshot_jax.data.augment import augment
from fewshot_jax.data.composites import with_composites
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.samplers import Sampler
from fewshot_jax.errors import FewshotError
from fewshot_jax.models.cnn import Encoder
from fewshot_jax.models.heads import LabelHScore, LogLoss
from fewshot_jax.models.modes import TrainingRows
from fewshot_jax.recipes import memory
from fewshot_jax.recipes.settings import (
    LEARN_CLASS_VECTORS,
    MCRRecipe,
    Optimization,
    Recipe,
    SiameseRecipe,
)
from fewshot_jax.recipes.siamese_losses import SiameseObjective
from fewshot_jax.training import devices
from fewshot_jax.training.loop import NO_VALIDATION, Validation
from fewshot_jax.training.settings import MAX_STEPS
from fewshot_jax.training.task import Task


class Training(NamedTuple):
    """The arguments of `loop.fit` for one model."""

    task: Task
    variables: dict[str, Any] | None  # the initial ones; None for random weights
    validation: Validation = NO_VALIDATION


def require_room(recipe: Recipe, table_rows: int = 0) -> None:
    """Refuse a recipe that these devices cannot hold."""
    memory.require(recipe, backend.memory_each(), jax.device_count(), table_rows)


def _schedule(settings: Optimization, steps: int) -> optax.Schedule:
    if settings.optimizer in ("sgd", "adam"):
        return optim.step_decay(settings.learning_rate, every=settings.period)
    if settings.optimizer == "adadelta":
        return optax.constant_schedule(settings.learning_rate)
    return optim.warmup_and_decay(settings.learning_rate, steps, settings.warmup)


def _encoders_matrices(params: Any) -> Any:
    """What Muon updates. A label table is left out, because it is no linear map."""
    chosen = optim.matrices(params)
    return chosen | {"head": {k: k != "table" and v for k, v in chosen["head"].items()}}


def _convolution_kernels(params: Any) -> Any:
    """On a dense layer as wide as Koch's, Muon would cost many times the rest of the step."""
    return jax.tree.map(lambda leaf: leaf.ndim == 4, params)


def build_optimizer(
    settings: Optimization, steps: int, axis_name: Hashable | None = None
) -> optax.GradientTransformation:
    """With `axis_name`, updates run under a `pmap` over it, whose devices may share the work."""
    rate, decay = _schedule(settings, steps), settings.weight_decay
    penalties = {"encoder": settings.conv_penalty, "output": settings.dense_penalty}
    if settings.layerwise and settings.optimizer != "sgd":
        raise FewshotError("--layerwise needs --optimizer sgd.")
    match settings.optimizer:
        case "adadelta":
            return optax.adadelta(rate, rho=0.95, eps=1e-7)
        case "adamw":
            return optax.adamw(
                rate, settings.momentum, 0.99, weight_decay=decay, mask=optim.matrices
            )
        case "muon" | "muon-conv":
            mask = _encoders_matrices if settings.optimizer == "muon" else _convolution_kernels
            return optim.muon(rate, settings.momentum, decay, mask=mask, axis_name=axis_name)
        case "adam":
            each = {name: optim.l2_penalty(strength) for name, strength in penalties.items()}
            adam = optax.adam(rate, settings.momentum, eps=1e-7)
            return optax.chain(optim.per_layer(each, optax.identity()), adam)
        case "sgd":
            default = optim.LayerSettings(settings.learning_rate, settings.momentum)
            layers = {name: default._replace(penalty=value) for name, value in penalties.items()}
            layers |= {name: optim.LayerSettings(*rest) for name, *rest in settings.layerwise}
            return optim.layerwise_sgd(layers, default, every=settings.period)


def _task(
    recipe: Recipe, loss: nn.Module, data: Dataset, steps: int, sampler: Sampler, reorients: bool
) -> Task:
    def jitter(images: Array, training_rows: TrainingRows) -> Array:
        orientations = training_rows.orientations if reorients else None
        return augment(recipe.augmentation, images, training_rows.seeds, orientations)

    # Sharing out Muon's work needs a branch, for which an accelerator would ask the host.
    optimizer = build_optimizer(
        recipe.optimization, steps, devices.AXIS if backend.is_cpu() else None
    )
    network = Encoder(recipe.architecture, recipe.precision)
    return Task(
        network,
        loss,
        data.images,
        data.labels,
        steps,
        recipe.batch_size,
        optimizer,
        sampler,
        jitter,
        recipe.seed,
    )


def classifier_task(recipe: MCRRecipe, loss: str, data: Dataset) -> Task:
    classes = len(data.class_names)
    require_room(recipe, classes)
    steps = recipe.steps or max(1, round(recipe.epochs * -(-len(data) // recipe.batch_size)))
    if steps > MAX_STEPS:
        raise FewshotError(f"--epochs makes {steps:,} steps here; the limit is {MAX_STEPS:,}.")
    head = (
        LabelHScore(classes, recipe.center, recipe.nested) if loss == "hscore" else LogLoss(classes)
    )
    return _task(
        recipe, head, data, steps, samplers.epochs(data, recipe.batch_size, recipe.seed), False
    )


def siamese_task(recipe: SiameseRecipe, data: Dataset) -> Task:
    size, orientations = recipe.batch_size, recipe.orientations
    learns_table = recipe.loss in LEARN_CLASS_VECTORS
    rows_a_class = orientations if learns_table else 0
    require_room(recipe, rows_a_class * len(data.class_names) * (1 + recipe.composites))
    if recipe.composites:
        data = with_composites(data, recipe.composites, recipe.seed)
    if not learns_table and recipe.examples < 2:
        raise FewshotError(
            f"--loss {recipe.loss} compares classmates: it needs --examples 2 or more."
        )

    if recipe.unlabelled:
        sample = samplers.augmented_copies(len(data), size, recipe.examples, recipe.seed)
    elif recipe.loss in ("pair", "contrastive"):
        sample = samplers.pairs(data, size, recipe.pairs, recipe.copies, orientations, recipe.seed)
    else:
        sample = samplers.classes(
            data, size, recipe.examples, orientations, recipe.alphabets, recipe.seed
        )
    loss = SiameseObjective(recipe, rows_a_class * len(data.class_names))
    return _task(recipe, loss, data, recipe.steps, sample, orientations > 1)
