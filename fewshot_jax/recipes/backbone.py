"""Tuning a pretrained backbone. Its frozen blocks run once an image, and only the top learns."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np
import optax
from jax import Array
from PIL import Image

from fewshot_jax import losses, optim
from fewshot_jax._runtime import storage, terminal
from fewshot_jax.data import samplers
from fewshot_jax.data.dataset import Dataset, LazyImages
from fewshot_jax.data.images import photos
from fewshot_jax.embedding.inputs import ArrayInputs
from fewshot_jax.embedding.model import Model
from fewshot_jax.embedding.model_file import for_galleries, load_model
from fewshot_jax.errors import FewshotError
from fewshot_jax.recipes.settings import BackboneRecipe
from fewshot_jax.recipes.tasks import Training
from fewshot_jax.training.step import Weights
from fewshot_jax.training.task import Task

MAX_IMAGES_WITH_CROPS = 2000
_MAX_CACHED_IMAGES = 100_000
_IMAGES_IN_MEMORY = 64
_COSINE_SCALE = 30.0


class Cached(NamedTuple):
    """What the frozen blocks make of some images. Each image's row is followed by its crops'."""

    features: np.ndarray
    tokens: LazyImages | None  # the tuned blocks' inputs, on disk; None if no block is tuned
    labels: np.ndarray
    whole: slice  # the rows of the images themselves


def with_blocks_to_tune(recipe: BackboneRecipe, white: float | None) -> Model:
    """The backbone, with a copy of its last blocks."""
    model = load_model(recipe.backbone)
    if not model.backbone or model.network.tuned:
        raise FewshotError(
            f"--backbone takes a hub id or a folder of DINOv2 weights, not {model.name}."
        )
    if recipe.blocks > (depth := model.network.depth):
        raise FewshotError(f"--blocks must be at most {depth} for {model.name}.")
    if not recipe.whole:
        model = replace(model, inputs=model.preprocessing.updated(framing="photo"))
    model = for_galleries(model, recipe.precision)
    params = dict(model.variables["params"])
    params |= {f"tuned{n}": params[f"block{n}"] for n in range(depth - recipe.blocks, depth)}
    params |= {"tuned_norm": params["block_norm"]} if recipe.blocks else {}
    return replace(
        model,
        network=model.network.clone(tuned=recipe.blocks),
        inputs=model.preprocessing.updated(white=white),
        variables={"params": params},
    )


def with_weights(model: Model, tuned: Weights | None) -> Model:
    params = tuned.variables["params"] if tuned else {}
    return replace(model, variables={"params": model.variables["params"] | params})


def cache(model: Model, data: Dataset, with_crops: bool = False) -> Cached:
    """Run the frozen blocks. Crops are for tuning, and only small sets get them."""
    if not model.network.tuned:
        features = replace(model, head=None).embed_prepared(data.images, progress=True)
        return Cached(features, None, data.labels, slice(None))
    if len(data) > _MAX_CACHED_IMAGES:
        raise FewshotError(f"Tuning takes at most {_MAX_CACHED_IMAGES:,} images: pass --samples.")
    frozen = replace(model, network=model.network.clone(part="frozen"), head=None)
    crops = photos.CROPS if with_crops and len(data) <= MAX_IMAGES_WITH_CROPS else 0
    labels, parts, style = data.labels.repeat(1 + crops), [], model.preprocessing
    # The tokens are too large for memory. They are written before they are mapped, because a full
    # disk kills a process that writes through a map.
    with (
        storage.naming(Path(tempfile.gettempdir())),
        tempfile.TemporaryFile() as file,
        terminal.progress("embedding", len(data)) as show,
    ):
        for first in range(0, len(data), _IMAGES_IN_MEMORY):
            images = data.images[first : first + _IMAGES_IN_MEMORY]
            if crops:
                groups = [[x, *photos.crops(Image.fromarray(x), style)] for x in images]
                images = np.concatenate(groups)
            features, tokens = frozen.embed_prepared(images)
            parts.append(features)
            file.write(tokens.data)
            show(min(first + _IMAGES_IN_MEMORY, len(data)), "")
        file.flush()
        mapped = np.memmap(file, tokens.dtype, "r", shape=(len(labels), *tokens.shape[1:]))
    on_disk = LazyImages(lambda rows: np.asarray(mapped[rows]), np.arange(len(labels)))
    return Cached(np.concatenate(parts), on_disk, labels, slice(None, None, 1 + crops))


def _top(model: Model) -> tuple[nn.Module, dict[str, Any]]:
    """The tuned blocks as a network of their own, and its variables."""
    params = {k: v for k, v in model.variables["params"].items() if k.startswith("tuned")}
    return model.network.clone(part="tuned"), {"params": params}


def features(model: Model, cached: Cached) -> np.ndarray:
    """What the whole model would make of the cached rows."""
    if cached.tokens is None:
        return cached.features
    network, variables = _top(model)
    top = Model(network=network, variables=variables, inputs=ArrayInputs.of(cached.tokens[:1]))
    return np.concatenate([cached.features, top.embed(cached.tokens)], 1)


class _CosineSoftmax(nn.Module):
    """Log-loss, with a table that starts at the class means.

    The first gradients from a random table would spoil the pretrained blocks.
    """

    class_means: Callable[[Array], Any]

    @nn.compact
    def __call__(self, f: Array, labels: Array) -> Array:
        table = self.param("table", self.class_means)
        return losses.cosine_softmax_loss(f, labels, table, scale=_COSINE_SCALE, margin=0)


def _hscore_of_classmates(f: Array, _: Array) -> Array:
    return -losses.two_view_hscore(*(_COSINE_SCALE**0.5 * f).reshape(2, len(f) // 2, -1))


def training(recipe: BackboneRecipe, model: Model, cached: Cached, loss: str) -> Training | None:
    """The tuning of the top blocks, if any. A batch holds two images or crops of each class."""
    if cached.tokens is None:
        return None
    labels = cached.labels
    # Where a class has one row, every row is listed twice, so that it can be its own classmate.
    rows = np.arange(len(labels)).repeat(2 if 1 in np.bincount(labels) else 1)
    listed = Dataset.named(rows, labels[rows])
    by_class = samplers.classes(listed, recipe.batch_size, 2, 1, 0, recipe.seed)

    def sample(step: int) -> samplers.Batch:
        batch = by_class(step)
        return batch._replace(rows=rows[batch.rows].astype(batch.rows.dtype))

    objective: Any = losses.supervised_contrastive_loss
    if loss == "hscore":
        objective = _hscore_of_classmates
    elif loss == "logloss":
        sums = np.zeros((labels.max() + 1, model.network.width), np.float32)
        np.add.at(sums, labels, cached.features[:, : model.network.width])
        objective = _CosineSoftmax(lambda _: sums)  # A cosine tells no sum from its mean.
    # Each array moves by a share of its own size, since their scales lie far apart.
    optimizer = optax.chain(
        optax.scale_by_adam(b2=0.99),
        optax.scale_by_param_block_rms(),
        optax.scale_by_learning_rate(optim.warmup_and_decay(recipe.learning_rate, recipe.steps)),
    )
    network, variables = _top(model)
    sizes = recipe.steps, recipe.batch_size
    task = Task(
        network, objective, cached.tokens, labels, *sizes, optimizer, sample, None, recipe.seed
    )
    return Training(task, variables)
