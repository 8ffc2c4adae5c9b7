"""A JAX function as an ONNX model. Importing this needs the `onnx` extra."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

from fewshot_jax.errors import FewshotError
from fewshot_jax.models.convolution import rewritten

try:
    import jax2onnx
    import onnx
    import onnxruntime
    from onnxscript import optimizer
except ImportError as error:
    raise FewshotError(
        f"Writing ONNX needs the onnx extra. In a clone, run: pip install '.[onnx]' ({error})"
    ) from error

for _library in ("jax2onnx", "onnx_ir"):  # They warn of plugins and passes that we do not need.
    logging.getLogger(_library).setLevel(logging.ERROR)

_PRODUCER = "fewshot-jax"
_OPSET = 21  # Older runtimes cannot read the converter's default.
_TOLERANCE = 0.01  # as a share of an output's largest value


def _padded(x: Array, value: Any, padding_config: Any) -> Array:
    for axis, (before, after, _) in enumerate(padding_config):
        shapes = ((*x.shape[:axis], count, *x.shape[axis + 1 :]) for count in (before, after))
        first, last = (lax.full(shape, value, x.dtype) for shape in shapes)
        x = lax.concatenate([part for part in (first, x, last) if part.shape[axis] != 0], axis)
    return x


def _max_pooled(
    x: Array, window_dimensions: Any, window_strides: Any, padding: Any, **_: Any
) -> Array:
    x = _padded(x, -np.inf, [(*ends, 0) for ends in padding])
    for axis, (size, stride) in enumerate(zip(window_dimensions, window_strides, strict=True)):
        reach = x.shape[axis] - size + 1
        taps = [lax.slice_in_dim(x, tap, tap + reach, stride, axis) for tap in range(size)]
        x = functools.reduce(lax.max, taps)
    return x


def _convertible(equation: Any) -> Callable[..., Array] | None:
    """jax2onnx cannot pad a batch of any size, and ONNX Runtime refuses its max-pools of images."""
    plainer: Any = {"pad": _padded, "reduce_window_max": _max_pooled}.get(equation.primitive.name)
    return plainer and functools.partial(plainer, **equation.params)


def _names(tree: Any) -> list[str]:
    paths = jax.tree.leaves_with_path(tree)
    return [jax.tree_util.keystr(path, simple=True, separator="_") for path, _ in paths]


def _require_same_outputs(content: bytes, function: Callable[..., Any], takes: Any) -> None:
    """The converter has gaps, and a user's module may fall into one without any error."""
    rng = np.random.default_rng(0)

    def noise(like: Any) -> np.ndarray:
        shape = [
            side if isinstance(side, int) else 5 + axis for axis, side in enumerate(like.shape)
        ]
        return rng.uniform(0, 256 if like.dtype == np.uint8 else 2, shape).astype(like.dtype)

    inputs, session = jax.tree.map(noise, takes), onnxruntime.InferenceSession(content)
    named = zip(session.get_inputs(), jax.tree.leaves(inputs), strict=True)
    outputs = session.run(None, {each.name: x for each, x in named})
    for found, expected in zip(outputs, jax.tree.leaves(jax.jit(function)(inputs)), strict=True):
        if found.dtype.kind == "f":  # Noise may tie between two labels.
            margin = _TOLERANCE * max(abs(expected).max(), 1)
            if not np.allclose(found, expected, 0, margin, equal_nan=True):
                raise ValueError("ONNX Runtime's outputs differ from JAX's")


def serialized(function: Callable[[Any], Any], takes: Any, about: dict[str, str]) -> bytes:
    # While jax2onnx traces, it swaps much of JAX and Flax for versions that take fewer arguments.
    # So the function is traced first, and the converter meets only JAX's primitives.
    traced, gives = jax.make_jaxpr(function, return_shape=True)(takes)
    # Unused random keys, which Flax makes freely, would stop it.
    needed, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    traced = traced.replace(jaxpr=needed)
    try:
        model = jax2onnx.to_onnx(
            jaxpr_as_fun(rewritten(traced, _convertible)),
            jax.tree.leaves(takes),
            opset=_OPSET,
            input_names=_names({"inputs": takes}),
            output_names=[name or "embeddings" for name in _names(gives)],
        )
        # Half of the nodes only work out shapes, and would double the time that loading takes.
        model = optimizer.optimize(model)
        model.producer_name = _PRODUCER
        onnx.helper.set_model_props(model, about)
        _require_same_outputs(content := model.SerializeToString(), function, takes)
    except Exception as error:  # The converter and the runtime fail with errors of every type.
        cause = str(error).partition("\n")[0]
        raise FewshotError(
            f"This model cannot be written as ONNX ({cause}). Export it as a .jax file."
        ) from error
    return content


def is_ours(path: Path) -> bool:
    try:
        return onnx.load_from_string(path.read_bytes()).producer_name == _PRODUCER
    except Exception:  # The format has no signature.
        return False
