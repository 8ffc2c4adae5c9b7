"""A multilayer perceptron."""

from collections.abc import Sequence
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from fewshot_jax.models.layers import FastDense


class MLP(nn.Module):
    """Flattens each row, and maps it through layers of the `hidden` widths to `features`."""

    hidden: Sequence[int]
    features: int
    activation: Literal["relu", "silu"] = "relu"

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = x.reshape(x.shape[0], -1).astype(jnp.float32)
        for number, width in enumerate(self.hidden, 1):
            x = getattr(nn, self.activation)(FastDense(width, name=f"hidden{number}")(x))
        return FastDense(self.features, name="output")(x)


Network = MLP
