"""Writing a model or a gallery as one ONNX or `jax.export` file, to run without this package."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fewshot_jax._runtime import storage
from fewshot_jax.data.images.photos import CENTRE
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.errors import FewshotError

_JAX_SUFFIXES = ("", ".jax", ".jaxexport", ".export", ".exported", ".bin")
_PLATFORMS = "cpu", "cuda", "tpu"
# From embeddings to each class's score, and the best one's number, confidence and `known`.
Answer = Callable[[Any], tuple[Any, Any, Any, Any]]


class Program(NamedTuple):
    function: Callable[[Any], Any]
    takes: Any  # the shapes of its inputs
    about: dict[str, str]  # for a format that has metadata


def _framed(images: Array, size: int, framing: str) -> Array:
    """What `prepare_one` does with Pillow, for images whose sides are symbols.

    Under "whole" and "pixels", it leaves an image of `size` pixels a side as it is.
    """
    sides, x = jnp.array(images.shape[1:3], jnp.float32), images.astype(jnp.float32)
    method = "linear" if framing == "pixels" else "cubic"

    def resized(image: Array, scale: Array) -> Array:
        shape, shift = (size, size, image.shape[2]), (size - scale * sides) / 2
        return jax.image.scale_and_translate(image, shape, (0, 1), scale, shift, method)

    if framing != "photo":
        x = jax.vmap(resized, (0, None))(x, size / sides)
    else:
        corners = jnp.stack([x[:, down, across] for down in (0, -1) for across in (0, -1)], 1)
        plain, backdrop = (corners == corners[:, :1]).all((1, 2)), x[:, :1, :1]
        shown = jnp.where(plain, sides.max(), CENTRE * sides.min())[:, None].repeat(2, 1)
        x = jax.vmap(resized)(x - backdrop, size / shown) + backdrop
    return jnp.round(x).clip(0, 255)


def of_model(model: Any) -> Program:
    """From pixels of any size; where ink is redrawn, and for `train`'s models, from `prepare`'s."""
    if isinstance(model.inputs, Preprocessing):  # The commands' networks have a precision.
        model = replace(model, network=model.network.clone(precision="float32"))
    embed = partial(model.program, (model.variables, model.head_arrays.get("whitening")))
    style, (count, *sides) = model.inputs, jax.export.symbolic_shape("n, height, width")
    if not isinstance(style, Preprocessing) or style.redraws:
        nothing = model.prepare([]) if isinstance(style, Preprocessing) else style.empty()
        return Program(embed, jax.tree.map(lambda x: _with_rows(count, x), nothing), {})
    return Program(
        lambda images: embed(_framed(images, style.size, style.framing)),
        jax.ShapeDtypeStruct((count, *sides, style.channels), np.uint8),
        {"size": str(style.size), "framing": style.framing},
    )


def _with_rows(count: Any, x: np.ndarray) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype))


def of_vectors(width: int) -> Program:
    shape = *jax.export.symbolic_shape("n"), width
    return Program(lambda vectors: vectors, jax.ShapeDtypeStruct(shape, np.float32), {})


def answering(encoder: Program, answer: Answer, names: Sequence[Any]) -> Program:
    text = json.dumps(list(names))
    as_bytes = np.frombuffer(text.encode(), np.uint8)  # JAX has no strings.

    def answers(inputs: Any) -> Any:
        found = answer(encoder.function(inputs))
        keys = "scores", "label", "confidence", "known"
        return dict(zip(keys, found, strict=True), names=jnp.asarray(as_bytes))

    return Program(answers, encoder.takes, encoder.about | {"names": text})


def _is_export(path: Path) -> bool:
    try:
        jax.export.deserialize(bytearray(path.read_bytes()))
    except Exception:  # The format has no signature, and other files fail in any way.
        return False
    return True


def write(path: str | os.PathLike[str], program: Program) -> None:
    """As ONNX if the name ends in .onnx, and otherwise as a `jax.export` file."""
    path = Path(path)
    if path.suffix.lower() not in (".onnx", *_JAX_SUFFIXES):
        raise FewshotError(
            f"An export is no {path.suffix} file: name it {path.stem}.onnx or {path.stem}.jax."
        )
    try:
        # Accelerators would otherwise multiply float32 at a lower precision.
        with jax.default_matmul_precision("highest"):
            if path.suffix.lower() == ".onnx":
                from fewshot_jax.embedding import onnx_file

                storage.require_replaceable(path, "fewshot-jax ONNX file", onnx_file.is_ours)
                content = onnx_file.serialized(*program)
            else:
                storage.require_replaceable(path, "jax.export file", _is_export)
                export = jax.export.export(jax.jit(program.function), platforms=_PLATFORMS)
                content = bytes(export(program.takes).serialize())
    except jax.errors.InconclusiveDimensionOperation as error:
        raise FewshotError(f"The module cannot be traced for any batch size: {error}") from error
    storage.write_atomically(path, content)
