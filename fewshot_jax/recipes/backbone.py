"""Training on a pretrained backbone: its frozen part runs once an image; only the top learns."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np
import optax
from jax import Array
from PIL import Image

from fewshot_jax import losses, optim
from fewshot_jax._runtime import terminal
from fewshot_jax.data import samplers
from fewshot_jax.data.dataset import Dataset, LazyImages
from fewshot_jax.data.images import photos
from fewshot_jax.embedding.inputs import ArrayInputs
from fewshot_jax.embedding.model import Model
from fewshot_jax.embedding.model_file import load_encoder
from fewshot_jax.errors import FewshotError
from fewshot_jax.recipes.settings import BackboneRecipe
from fewshot_jax.training.step import Weights
from fewshot_jax.training.task import Task

_CHUNK = 64
MAX_IMAGES_WITH_VIEWS, _MAX_CACHED_IMAGES = 2000, 100_000
_RADIUS = 30**0.5


class Cached(NamedTuple):
    """What the frozen blocks make of some images, or of several views of each."""

    features: np.ndarray
    tokens: Any  # where the tuned blocks begin, on disk; None if there are none
    labels: np.ndarray
    whole: np.ndarray  # the rows that are whole images, in the data set's order


class _CosineSoftmax(nn.Module):
    """Log-loss. From class means, since a random table's first gradients would spoil the blocks."""

    class_means: Callable[[Array], Any]

    @nn.compact
    def __call__(self, f: Array, labels: Array) -> Array:
        table = self.param("table", self.class_means)
        return losses.cosine_softmax_loss(f, labels, table, scale=_RADIUS**2, margin=0)


def start(recipe: BackboneRecipe, white: float | None) -> Model:
    """The backbone, with a copy of its last blocks to tune."""
    model = load_encoder(recipe.backbone, recipe.precision)
    if not model.backbone or model.network.tuned:
        raise FewshotError(
            f"--backbone takes a hub id or a folder of DINOv2 weights, not {model.name}."
        )
    if recipe.blocks > (depth := model.network.depth):
        raise FewshotError(f"--blocks must be at most {depth} for {model.name}.")
    params = dict(model.variables["params"])
    params |= {f"tuned{n}": params[f"block{n}"] for n in range(depth - recipe.blocks, depth)}
    params |= {"tuned_norm": params["block_norm"]} if recipe.blocks else {}
    network, style = (
        model.network.clone(tuned=recipe.blocks),
        model.preprocessing.updated(white=white),
    )
    return replace(model, network=network, inputs=style, variables={"params": params})


def cache(model: Model, data: Dataset, with_views: bool = False) -> Cached:
    network, size = model.network.clone(part="frozen"), model.preprocessing.size
    if network.tuned and len(data) > _MAX_CACHED_IMAGES:
        raise FewshotError(f"Tuning takes at most {_MAX_CACHED_IMAGES:,} images: pass --samples.")
    copies = 1 + photos.VIEWS * (with_views and len(data) <= MAX_IMAGES_WITH_VIEWS)
    features: list[np.ndarray] = []
    tokens = None

    frozen = replace(model, network=network, head=None)
    with terminal.progress("embedding", len(data)) as show:
        for first in range(0, len(data), _CHUNK):
            images = data.images[first : first + _CHUNK]
            if copies > 1:
                images = np.concatenate(
                    [[x, *photos.views(Image.fromarray(x), size)] for x in images]
                )
            found, *more = frozen.embed_prepared(images)[: 2 if network.tuned else 1]
            features.append(found)
            for part in more:
                if tokens is None:
                    with tempfile.TemporaryFile() as file:
                        tokens = np.memmap(
                            file, part.dtype, "w+", shape=(copies * len(data), *part.shape[1:])
                        )
                tokens[copies * first :][: len(part)] = part
            show(min(first + _CHUNK, len(data)), "")
    whole = copies * np.arange(len(data))
    return Cached(np.concatenate(features), tokens, data.labels.repeat(copies), whole)


def _top(model: Model) -> dict[str, Any]:
    return {"params": {k: v for k, v in model.variables["params"].items() if k.startswith("tuned")}}


def task(recipe: BackboneRecipe, model: Model, cached: Cached, loss: str) -> tuple[Task, Any]:
    """Batches hold two images or views of each class. Returns the initial variables too."""
    data = Dataset.named(cached.labels, cached.labels)
    data = data if data.counts.min() > 1 else data.take(np.arange(len(data)).repeat(2))
    repeats = len(data) // len(cached.labels)
    by_class = samplers.classes(data, recipe.batch_size, 2, 1, 0, recipe.seed)

    def sample(step: int) -> samplers.Batch:
        batch = by_class(step)
        return batch._replace(rows=batch.rows // repeats)

    def hscore(f: Array, _: Array) -> Array:
        return -losses.two_view_hscore(*(_RADIUS * f).reshape(2, len(f) // 2, -1))

    # Each array moves by a share of its own size: folding has left their scales far apart.
    optimizer = optax.chain(
        optax.scale_by_adam(b2=0.99),
        optax.scale_by_param_block_rms(),
        optax.scale_by_learning_rate(optim.warmup_and_decay(recipe.learning_rate, recipe.steps)),
    )
    objective: Any = hscore if loss == "hscore" else losses.supervised_contrastive_loss
    if loss == "logloss":
        means = np.zeros((cached.labels.max() + 1, model.network.width), np.float32)
        np.add.at(means, cached.labels, cached.features[:, : model.network.width])
        objective = _CosineSoftmax(lambda _: means)
    tokens = LazyImages(cached.tokens.__getitem__, np.arange(len(cached.tokens)))
    sizes = recipe.steps, recipe.batch_size
    top = model.network.clone(part="tuned")
    return Task(
        top, objective, tokens, cached.labels, *sizes, optimizer, sample, None, recipe.seed
    ), _top(model)


def tuned(model: Model, trained: Weights) -> Model:
    return replace(
        model, variables={"params": model.variables["params"] | trained.variables["params"]}
    )


def features(model: Any, cached: Cached, rows: Any = slice(None)) -> np.ndarray:
    """What the whole model would make of these cached rows."""
    if cached.tokens is None:
        return cached.features[rows]
    rows, top = np.arange(len(cached.labels))[rows], model.network.clone(part="tuned")
    tokens = LazyImages(lambda some: np.asarray(cached.tokens[some]), rows)
    found = Model(network=top, variables=_top(model), inputs=ArrayInputs.of(tokens[:1])).embed(
        tokens
    )
    return np.concatenate([cached.features[rows], found], 1)
