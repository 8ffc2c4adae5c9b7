"""The convolutional encoder that every recipe configures."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fewshot_jax._runtime.fusion import materialize
from fewshot_jax.errors import FewshotError
from fewshot_jax.models.convolution import fastest_layout, winograd_kernels
from fewshot_jax.models.layers import (
    BatchNorm,
    FastConv,
    FastDense,
    Initializer,
    dropout,
)
from fewshot_jax.models.modes import TrainingRows
from fewshot_jax.models.settings import Architecture


def _normal(mean: float, deviation: float) -> Initializer:
    return lambda key, shape, dtype=jnp.float32, out_sharding=None: (  # type: ignore[misc]
        mean + deviation * jax.random.normal(key, shape, dtype)
    )


_GLOROT = nn.initializers.glorot_uniform()
_SMALL = nn.initializers.variance_scaling(0.02, "fan_in", "uniform")
# For convolutions, the last dense layer, and biases.
_INITIALIZERS: dict[str, tuple[Initializer, Initializer, Initializer]] = {
    "glorot": (_GLOROT, _GLOROT, nn.initializers.zeros),
    "small-output": (_GLOROT, _SMALL, nn.initializers.zeros),
    "koch": (_normal(0, 0.01), _normal(0, 0.2), _normal(0.5, 0.01)),
    "he": (nn.initializers.he_normal(), nn.initializers.he_normal(), nn.initializers.zeros),
}


class Encoder(nn.Module):
    """Maps (batch, height, width, channels) in [0, 1] to (batch, features).

    It trains when given `training_rows`, and otherwise treats every image on its own.
    """

    architecture: Architecture
    precision: str = "float32"

    @nn.nowrap
    def for_inference(self, variables: dict[str, Any]) -> dict[str, Any]:
        """The variables, with the work that depends only on the kernels done once."""
        if fastest_layout(1) == "NHWC":
            return variables
        ready = {
            name: {"kernel": winograd_kernels(np.asarray(layer["kernel"]))}
            for name, layer in variables["params"].items()
            if "kernel" in layer
        }
        return {**variables, "ready": ready}

    @nn.compact
    def __call__(self, images: Array, training_rows: TrainingRows | None = None) -> Array:
        spec, rows = self.architecture, training_rows
        inner_init, output_init, bias_init = _INITIALIZERS[spec.initializer]
        layout = fastest_layout(images.shape[0])
        # At these sizes a CPU is faster in float32 than in converting to anything narrower.
        dtype = jnp.dtype(self.precision if layout == "NHWC" else "float32")
        batch_axis = layout.index("N")

        def activate(x: Array, name: str, axis: int = 0) -> Array:
            return nn.relu(BatchNorm(axis, name=f"{name}_norm")(x, rows) if spec.batch_norm else x)

        x = jnp.moveaxis(materialize(images), 0, batch_axis)
        for number, layer in enumerate(spec.convolutions, 1):
            sides = x.shape[layout.index("H") :][:2]
            size = min(sides) - (layer.kernel - 1 if spec.padding == "valid" else 0)
            if -(-size // layer.stride) < 1 + layer.pool:
                raise FewshotError(
                    f"Images of {images.shape[1]} pixels have shrunk to nothing by convolution "
                    f"{number} of {' '.join(spec.layers)}. Raise --size, or change --layers."
                )
            # Pooling comes before the activation: the same result on a quarter of the numbers.
            x = FastConv(
                layer.channels,
                (layer.kernel, layer.kernel),
                layer.stride,
                spec.padding.upper(),
                not spec.batch_norm,
                dtype,
                inner_init,
                bias_init,
                pool=layer.pool,
                layout=layout,
                name=f"conv{number}",
            )(x)
            x = activate(x, f"conv{number}", batch_axis)
        x = jnp.moveaxis(materialize(x), batch_axis, 0).reshape(images.shape[0], -1)
        x = dropout(materialize(x), spec.dropout, rows)
        if spec.hidden:
            dense = FastDense(spec.hidden, not spec.batch_norm, dtype, inner_init, name="hidden")
            x = activate(dense(x), "hidden")
        normed = spec.output in ("norm", "norm-sigmoid")
        x = FastDense(spec.features, not normed, dtype, output_init, bias_init, name="output")(x)
        if normed:
            x = BatchNorm(name="output_norm")(x, rows)
        return nn.sigmoid(x) if spec.output in ("sigmoid", "norm-sigmoid") else x


Network = Encoder
