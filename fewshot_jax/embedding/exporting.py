"""Writing a model or a gallery as one `jax.export` program, which runs without this package."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fewshot_jax import losses
from fewshot_jax._runtime import storage
from fewshot_jax.data.images.photos import CENTRE
from fewshot_jax.embedding import batches
from fewshot_jax.errors import FewshotError

_SUFFIXES = ("", ".jax", ".jaxexport", ".export", ".exported", ".bin")
Encoder = tuple[Callable[[Array], Array], jax.ShapeDtypeStruct]  # with what it takes
# From embeddings to each class's score, and the best one's number, confidence and `known`.
Answer = Callable[[Any], tuple[Any, Any, Any, Any]]


def _framed(image: Array, size: int, framing: str) -> Array:
    """What `prepare_one` does with Pillow, for an image whose sides are symbols."""
    sides, x = jnp.array(image.shape[:2], jnp.float32), image.astype(jnp.float32)
    if framing == "pixels":
        scale, backdrop, method = size / sides, jnp.zeros(()), "linear"
    else:
        corners = jnp.stack([x[0, 0], x[0, -1], x[-1, 0], x[-1, -1]])
        shown = jnp.where((corners == corners[0]).all(), sides.max(), CENTRE * sides.min())
        scale, backdrop, method = jnp.full(2, size / shown), corners[0], "cubic"
    shape, shift = (size, size, x.shape[2]), (size - scale * sides) / 2
    x = jax.image.scale_and_translate(x - backdrop, shape, (0, 1), scale, shift, method)
    return jnp.round(x + backdrop).clip(0, 255)


def of_images(model: Any) -> Encoder:
    """From pixels of any size; or, where ink is redrawn, from prepared images."""
    style, network = model.preprocessing, model.network.clone(precision="float32")
    weights = model.variables, model.head_arrays.get("whitening")
    count, *sides = jax.export.symbolic_shape("n, height, width")

    def embed(images: Array) -> Array:
        if not style.redraws:
            images = jax.vmap(lambda image: _framed(image, style.size, style.framing))(images)
        return batches.embed_batch(network, model.views, model.head == "cosine", weights, images)

    shape = count, *((style.size,) * 2 if style.redraws else sides), style.channels
    return embed, jax.ShapeDtypeStruct(shape, np.uint8)


def of_vectors(width: int) -> Encoder:
    shape = *jax.export.symbolic_shape("n"), width
    return losses.normalize, jax.ShapeDtypeStruct(shape, np.float32)


def answering(encoder: Encoder, answer: Answer, names: Sequence[Any]) -> Encoder:
    embed, takes = encoder
    text = np.frombuffer(json.dumps(list(names)).encode(), np.uint8)  # The format has no strings.

    def answers(inputs: Array) -> Any:
        embeddings = embed(inputs)
        with jax.default_matmul_precision("highest"):
            found = answer(embeddings)
        keys = "scores", "label", "confidence", "known"
        return dict(zip(keys, found, strict=True), names=jnp.asarray(text))

    return answers, takes


def write(path: str | os.PathLike[str], program: Encoder) -> None:
    if (suffix := Path(path).suffix).lower() not in _SUFFIXES:
        raise FewshotError(
            f"An export is a jax.export file, not {suffix}: name it {Path(path).stem}.jax."
        )
    function, takes = program
    exported = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(takes)
    storage.write_atomically(Path(path), bytes(exported.serialize()))
