"""A Vision Transformer of the DINOv2 family (Oquab et al., 2024).

Every scale and shift that stands next to a dense layer is folded into it when weights are loaded:
the layer norms', LayerScale, the queries' scale and the pixels' normalisation.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array

from fewshot_jax import losses
from fewshot_jax._runtime import backend
from fewshot_jax.models.convolution.products import product
from fewshot_jax.models.layers import FastDense

_HUES = 12
# The standard deviation of the preference for the middle, as a share of the side, and its floor.
# Without the floor, an object near the edge would count for less than the backdrop in the middle.
_MIDDLE_WIDTH, _MIDDLE_FLOOR = 0.15, 0.015


def _normalized(x: Array, epsilon: float) -> Array:
    x = x - x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon)


def _quantized(x: Any, axis: int) -> tuple[Any, Any]:
    """`x` as int8, and the value of one step, which is shared along `axis`."""
    step = abs(x).max(axis, keepdims=True) / 127 + 1e-20
    return (x * (1 / step)).round().astype(np.int8), step


def _int8_dense(params: dict[str, Array], x: Array) -> Array:
    """A dense layer in integers, with a step for each token and one for each output."""
    rows, step = _quantized(x.reshape(-1, x.shape[-1]), 1)
    y = jnp.matmul(rows, params["kernel"], preferred_element_type=jnp.int32)
    return (y * step * params["step"] + params.get("bias", 0)).reshape(*x.shape[:-1], -1)


class Block(nn.Module):
    """Attention, then an MLP, on (batch, tokens, width).

    It returns the new tokens, and the attention that the class token paid to each old one.
    """

    heads: int
    hidden: int
    epsilon: float
    precision: str
    class_token_only: bool = False

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, Array]:
        # Only `for_inference` makes kernels int8. Attention and training stay in floating point.
        dtype = jnp.dtype("bfloat16" if self.precision == "int8" else self.precision)
        width, normal = x.shape[2], _normalized(x, self.epsilon)
        x = x[:, :1] if self.class_token_only else x

        def dense(name: str, tokens: Array, features: int = width, bias: bool = True) -> Array:
            if "step" in self.get_variable("params", name, {}):
                return _int8_dense(self.get_variable("params", name), tokens)
            return FastDense(features, bias, dtype, name=name)(tokens)

        def by_head(name: str, tokens: Array) -> Array:
            # A key's bias cancels in the softmax, and a value's is folded into `mix`.
            y = dense(name, tokens, bias=name == "query")
            return y.astype(dtype).reshape(*y.shape[:2], self.heads, -1).swapaxes(1, 2)

        query = by_head("query", normal[:, : x.shape[1]])
        logits = product(query, by_head("key", normal).mT, dtype)
        weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
        totals = weights.sum(-1, keepdims=True)
        mixed = product(weights, by_head("value", normal), dtype) / totals
        x += dense("mix", mixed.swapaxes(1, 2).reshape(x.shape))
        inner = dense("up", _normalized(x, self.epsilon), self.hidden)
        x += dense("down", inner * (0.5 + 0.5 * jax.lax.erf(inner * 0.5**0.5)))
        return x, jax.nn.softmax(logits[:, :, 0]).mean(1)


@functools.partial(jax.jit, static_argnums=0)
def _apply_block(block: Block, params: Any, x: Array) -> Any:
    """Traced once for all blocks, which is most of a short process's time otherwise."""
    return block.apply({"params": params}, x)


def _colours(images: Array) -> Array:
    """A histogram of light and dark hues, which a self-supervised backbone has learned to ignore.

    It is of unit length, or less where all is grey.
    """
    x = images[:, ::2, ::2].reshape(images.shape[0], -1, 3)
    red, green, blue = x[..., 0], x[..., 1], x[..., 2]
    a, b = red - (green + blue) / 2, (green - blue) * 0.75**0.5
    chroma, light = jnp.hypot(a, b)[:, None], x.max(-1)
    angles = 2 * np.pi * np.arange(_HUES)[:, None] / _HUES
    nearness = (a[:, None] * np.cos(angles) + b[:, None] * np.sin(angles)) / (chroma + 1e-6)
    hues = jnp.maximum(nearness, 0) ** 16 * jnp.maximum(chroma - 0.08, 0)
    counts = (hues @ jnp.stack([light, 1 - light], -1)).reshape(x.shape[0], -1) / x.shape[1]
    return jnp.sqrt(counts / (counts.sum(1, keepdims=True) + 1e-3))


def _middle(down: int, across: int) -> np.ndarray:
    """A weight for each patch of a grid, highest in the middle, where subjects usually are."""
    y, x = ((np.arange(count) + 0.5) / count - 0.5 for count in (down, across))
    return np.exp(-(y[:, None] ** 2 + x**2) / (2 * _MIDDLE_WIDTH**2)).ravel() + _MIDDLE_FLOOR


def _resampling(size: int, count: int, antialias: bool) -> np.ndarray:
    """(count, size): PyTorch's bicubic resizing, whose kernel is not `jax.image.resize`'s."""
    a, reach = (-0.5, max(size / count, 1)) if antialias else (-0.75, 1)
    taps = np.arange(size) if antialias else np.arange(-2, size + 2)
    d = np.abs((np.arange(count)[:, None] + 0.5) * size / count - 0.5 - taps) / reach
    near, far = ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    weights = np.where(d < 1, near, far * (d < 2)) @ np.eye(size)[taps.clip(0, size - 1)]
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


class ViT(nn.Module):
    """Maps (batch, height, width, 3) in [0, 1] to the class token.

    With `details`, it joins on what tells similar things apart: pooled patches, and the colours.
    With `tuned`, it also joins the class token from a second, trained copy of that many last
    blocks.
    """

    width: int = 384
    depth: int = 12
    heads: int = 6
    hidden: int = 1536
    patch: int = 14
    grid: int = 37  # the side of the stored table of positions
    registers: int = 0
    epsilon: float = 1e-6
    details: bool = False
    # "attention" pools the patches that the class token attends to, both at the top and two thirds
    # of the way up. "mean", which older files use, pools all patches, at the lower place only.
    pooling: str = "mean"
    tuned: int = 0
    precision: str = "float32"  # or "bfloat16", "int8", or "fastest" on these devices
    # "frozen" stops at the frozen features and the copy's input tokens; "tuned" goes on from those.
    part: str = "whole"

    @property
    def _type(self) -> str:
        return backend.fastest_type() if self.precision == "fastest" else self.precision

    @property
    def feature_widths(self) -> dict[str, int]:
        """The kinds of feature that `details` joins under attention pooling, in order."""
        widths = dict.fromkeys(("class_token", "top_patches", "lower_patches"), self.width)
        return widths | {"colours": 2 * _HUES, "tuned": self.width if self.tuned else 0}

    @nn.nowrap
    def for_inference(self, variables: dict[str, Any]) -> dict[str, Any]:
        """The blocks' kernels in the type that they are multiplied in."""
        flat = traverse_util.flatten_dict(variables)
        for *layer, name in list(flat):
            if name != "kernel" or "patches" in layer:
                continue
            kernel = flat[*layer, name]
            if self._type == "int8":
                flat[*layer, name], flat[*layer, "step"] = _quantized(kernel, 0)
            else:
                flat[*layer, name] = kernel.astype(jnp.dtype(self._type), copy=False)
        return traverse_util.unflatten_dict(flat)

    def _blocks(self, prefix: str, x: Array, first: int) -> tuple[list[Array], Array]:
        """Each block's input, then the last one's output; and the last one's attention."""
        outputs = [x.astype(jnp.float32)]
        pools_top = prefix == "block" and self.details and self.pooling == "attention"
        for number in range(first, self.depth):
            name, short = f"{prefix}{number}", number == self.depth - 1 and not pools_top
            block = Block(self.heads, self.hidden, self.epsilon, self._type, short, parent=None)
            if self.is_initializing():
                initial = block.init(self.make_rng("params"), outputs[-1])["params"]
                self.put_variable("params", name, initial)
            x, attention = _apply_block(block, self.get_variable("params", name), outputs[-1])
            outputs.append(x)
        return outputs, attention

    def _tokens(self, images: Array) -> Array:
        side, normal = self.patch, nn.initializers.normal(0.02)
        count, down, across = images.shape[0], images.shape[1] // side, images.shape[2] // side
        patches = images[:, : down * side, : across * side].reshape(count, down, side, across, -1)
        x = FastDense(self.width, name="patches")(
            patches.swapaxes(2, 3).reshape(count, down, across, -1)
        )
        table = self.param("positions", normal, (self.grid, self.grid, self.width))
        rows, columns = (_resampling(self.grid, n, self.registers > 0) for n in (down, across))
        x += jnp.einsum("ai,ijk,bj->abk", rows, table, columns, precision="highest")
        first = self.param("first_tokens", normal, (1 + self.registers, self.width))
        first = jnp.broadcast_to(first, (count, *first.shape))
        return jnp.concatenate([first, x.reshape(count, -1, self.width)], 1)

    def _norm(self, prefix: str) -> nn.Module:
        return nn.LayerNorm(self.epsilon, use_fast_variance=False, name=f"{prefix}_norm")

    def _details(
        self, images: Array, outputs: list[Array], attention: Array, norm: nn.Module
    ) -> list[Array]:
        """Pooled patches and colours, with lengths that suit a class token of unit length."""
        patches = np.s_[:, 1 + self.registers :]
        lower = norm(outputs[2 * self.depth // 3][patches])
        if self.pooling == "mean":
            return [0.7 * losses.normalize(lower.mean(1)), 0.2 * _colours(images)]
        grid = (side // self.patch for side in images.shape[1:3])
        weights = (attention[patches] * _middle(*grid))[..., None]
        top, lower = ((weights * x).sum(1) for x in (norm(outputs[-1][patches]), lower))
        return [losses.normalize(top), 0.7 * losses.normalize(lower), 0.2 * _colours(images)]

    @nn.compact
    def __call__(self, inputs: Array) -> Any:
        fork = self.depth - self.tuned

        def tuned(tokens: Array) -> Array:
            outputs, _ = self._blocks("tuned", tokens, fork)
            return losses.normalize(self._norm("tuned")(outputs[-1][:, 0]))

        if self.part == "tuned":
            return tuned(inputs)
        outputs, attention = self._blocks("block", self._tokens(inputs), 0)
        norm = self._norm("block")
        features = norm(outputs[-1][:, 0])
        if self.details:
            details = self._details(inputs, outputs, attention, norm)
            features = jnp.concatenate([losses.normalize(features), *details], 1)
        if self.part == "frozen":
            return features, outputs[fork].astype(jnp.float16)
        return jnp.concatenate([features, tuned(outputs[fork])], 1) if self.tuned else features


Network = ViT
