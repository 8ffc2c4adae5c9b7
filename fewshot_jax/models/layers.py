"""Flax layers with the parameters of their `flax.linen` namesakes, and faster on a CPU."""

import math
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from fewshot_jax._runtime.fusion import materialize
from fewshot_jax.data import noise
from fewshot_jax.models.convolution import Layout, Ready, convolve
from fewshot_jax.models.convolution.products import product
from fewshot_jax.models.modes import TrainingRows

Initializer = nn.initializers.Initializer


class FastConv(nn.Module):
    """A 2-D `nn.Conv`. With `pool`, a 2×2 `nn.max_pool` follows, fused where that is faster.

    On a CPU, a stack of these is fastest with `layout="HWNC"`: transpose once, before the first.
    Reverse-mode differentiation only.
    """

    features: int
    kernel_size: Sequence[int]
    strides: int | Sequence[int] = 1
    padding: str | int | Sequence[tuple[int, int]] = "SAME"
    use_bias: bool = True
    dtype: DTypeLike = jnp.float32
    kernel_init: Initializer = nn.linear.default_kernel_init
    bias_init: Initializer = nn.initializers.zeros_init()
    pool: bool = False
    layout: Layout = "NHWC"

    @nn.compact
    def __call__(self, images: Array) -> Array:
        shape = (*self.kernel_size, images.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape, jnp.float32)
        down, right = (self.strides,) * 2 if isinstance(self.strides, int) else self.strides
        x = images if images.ndim == 4 else images.reshape(-1, *images.shape[-3:])
        ready: Ready | None = self.get_variable("ready", "kernel")
        y = convolve(
            x, kernel, (down, right), self.padding, self.layout, self.pool, self.dtype, ready
        )
        if self.use_bias:
            y += self.param("bias", self.bias_init, (self.features,), jnp.float32)
        return y if images.ndim == 4 else y.reshape(*images.shape[:-3], *y.shape[1:])


class FastDense(nn.Module):
    """An `nn.Dense` that multiplies in `dtype` and accumulates in float32."""

    features: int
    use_bias: bool = True
    dtype: DTypeLike = jnp.float32
    kernel_init: Initializer = nn.linear.default_kernel_init
    bias_init: Initializer = nn.initializers.zeros_init()

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features), jnp.float32)
        y = product(x.reshape(-1, x.shape[-1]), kernel, self.dtype).reshape(*x.shape[:-1], -1)
        if self.use_bias:
            y += self.param("bias", self.bias_init, (self.features,), jnp.float32)
        return y


class BatchNorm(nn.Module):
    """Batch norm of (..., channels) over all devices' rows, padding left out."""

    batch_axis: int = -2
    momentum: float = 0.9
    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Array, rows: TrainingRows | None) -> Array:
        shape = x.shape[-1:]
        kept_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        kept_variance = self.variable("batch_stats", "var", jnp.ones, shape)
        mean, variance = kept_mean.value, kept_variance.value
        if rows is not None:
            pixels = tuple(set(range(x.ndim - 1)) - {self.batch_axis % x.ndim})
            wide = x.astype(jnp.float32)
            by_row = [materialize(power.sum(pixels)) for power in (wide, wide * wide)]
            count = rows.weights.sum() * math.prod(x.shape[axis] for axis in pixels)
            sums = jnp.dot(rows.weights, jnp.concatenate(by_row, 1), precision="highest"), count
            if rows.axis_name is not None:
                sums = jax.lax.psum(sums, rows.axis_name)
            mean, square = sums[0].reshape(2, -1) / sums[1]
            variance = jnp.maximum(square - mean * mean, 0)
            kept_mean.value += (1 - self.momentum) * (mean - kept_mean.value)
            kept_variance.value += (1 - self.momentum) * (variance - kept_variance.value)
        scale = self.param("scale", nn.initializers.ones, shape)
        scale = scale * jax.lax.rsqrt(variance + self.epsilon)
        shift = self.param("bias", nn.initializers.zeros, shape) - mean * scale
        return (x * scale + shift).astype(x.dtype)


def dropout(x: Array, rate: float, rows: TrainingRows | None) -> Array:
    """Dropout on (batch, width)."""
    if rows is None or not rate:
        return x
    kept = noise.uniform(rows.seeds, noise.DROPOUT, x.shape[1]) >= rate
    return jnp.where(kept, x / (1 - rate), 0)
