"""Writing a model or a gallery as one `jax.export` program, which runs without this package."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fewshot_jax._runtime import storage
from fewshot_jax.data.images.photos import CENTRE
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.errors import FewshotError

_SUFFIXES = ("", ".jax", ".jaxexport", ".export", ".exported", ".bin")
Encoder = tuple[Callable[[Array], Array], Any]  # with the shapes that it takes
# From embeddings to each class's score, and the best one's number, confidence and `known`.
Answer = Callable[[Any], tuple[Any, Any, Any, Any]]


def _framed(image: Array, size: int, framing: str) -> Array:
    """What `prepare_one` does with Pillow, for an image whose sides are symbols."""
    sides, x = jnp.array(image.shape[:2], jnp.float32), image.astype(jnp.float32)
    method = "linear" if framing == "pixels" else "cubic"
    if framing != "photo":
        scale, backdrop = size / sides, jnp.zeros(())
    else:
        corners = jnp.stack([x[0, 0], x[0, -1], x[-1, 0], x[-1, -1]])
        shown = jnp.where((corners == corners[0]).all(), sides.max(), CENTRE * sides.min())
        scale, backdrop = jnp.full(2, size / shown), corners[0]
    shape, shift = (size, size, x.shape[2]), (size - scale * sides) / 2
    x = jax.image.scale_and_translate(x - backdrop, shape, (0, 1), scale, shift, method)
    return jnp.round(x + backdrop).clip(0, 255)


def of_model(model: Any) -> Encoder:
    """From pixels of any size; where ink is redrawn, and for `train`'s models, from `prepare`'s."""
    if model.backbone:
        model = replace(model, network=model.network.clone(precision="float32"))
    embed = partial(model.program, (model.variables, model.head_arrays.get("whitening")))
    style, (count, *sides) = model.inputs, jax.export.symbolic_shape("n, height, width")
    if not isinstance(style, Preprocessing) or style.redraws:
        nothing = model.prepare([]) if isinstance(style, Preprocessing) else style.empty()
        return embed, jax.tree.map(lambda x: _with_rows(count, x), nothing)

    def frame_and_embed(images: Array) -> Array:
        return embed(jax.vmap(lambda image: _framed(image, style.size, style.framing))(images))

    return frame_and_embed, jax.ShapeDtypeStruct((count, *sides, style.channels), np.uint8)


def _with_rows(count: Any, x: np.ndarray) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype))


def of_vectors(width: int) -> Encoder:
    shape = *jax.export.symbolic_shape("n"), width
    return lambda vectors: vectors, jax.ShapeDtypeStruct(shape, np.float32)


def answering(encoder: Encoder, answer: Answer, names: Sequence[Any]) -> Encoder:
    embed, takes = encoder
    text = np.frombuffer(json.dumps(list(names)).encode(), np.uint8)  # The format has no strings.

    def answers(inputs: Array) -> Any:
        found = answer(embed(inputs))
        keys = "scores", "label", "confidence", "known"
        return dict(zip(keys, found, strict=True), names=jnp.asarray(text))

    return answers, takes


def _is_export(path: Path) -> bool:
    try:
        jax.export.deserialize(bytearray(path.read_bytes()))
    except Exception:  # The format has no signature, and other files fail in any way.
        return False
    return True


def write(path: str | os.PathLike[str], program: Encoder) -> None:
    path = Path(path)
    if path.suffix.lower() not in _SUFFIXES:
        raise FewshotError(
            f"An export is a jax.export file, not {path.suffix}: name it {path.stem}.jax."
        )
    storage.require_replaceable(path, "jax.export file", _is_export)
    function, takes = program
    platforms = "cpu", "cuda", "tpu"
    try:
        # Accelerators would otherwise multiply float32 at a lower precision.
        with jax.default_matmul_precision("highest"):
            exported = jax.export.export(jax.jit(function), platforms=platforms)(takes)
    except jax.core.InconclusiveDimensionOperation as error:
        raise FewshotError(f"The module cannot be traced for any batch size: {error}") from error
    storage.write_atomically(path, bytes(exported.serialize()))
