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
from jax import Array

from fewshot_jax import losses
from fewshot_jax._runtime import backend
from fewshot_jax.models import colours
from fewshot_jax.models.convolution.products import product
from fewshot_jax.models.layers import FastDense

# Beside a class token of unit length.
_PATCH_WEIGHT, _COLOUR_WEIGHT = 0.7, 0.2


def _normalized(x: Array, epsilon: float) -> Array:
    x = x - x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon)


class Block(nn.Module):
    """Attention, then an MLP, on (batch, tokens, width). With `last`, for the class token alone."""

    heads: int
    hidden: int
    epsilon: float
    precision: str
    last: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width, dtype = x.shape[2], jnp.dtype(self.precision)
        dense = functools.partial(FastDense, dtype=dtype)
        normal = _normalized(x, self.epsilon).astype(dtype)
        x = x[:, :1] if self.last else x

        def by_head(name: str, tokens: Array) -> Array:
            # A key's bias cancels in the softmax, and a value's is folded into `mix`.
            y = dense(width, name == "query", name=name)(tokens)
            return y.astype(dtype).reshape(*y.shape[:2], self.heads, -1).swapaxes(1, 2)

        query = by_head("query", normal[:, : x.shape[1]])
        logits = product(query, by_head("key", normal).mT, dtype)
        weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
        mixed = product(weights, by_head("value", normal), dtype) / weights.sum(-1, keepdims=True)
        x += dense(width, name="mix")(mixed.swapaxes(1, 2).reshape(x.shape))
        inner = dense(self.hidden, name="up")(_normalized(x, self.epsilon))
        return x + dense(width, name="down")(inner * (0.5 + 0.5 * jax.lax.erf(inner * 0.5**0.5)))


@functools.partial(jax.jit, static_argnums=0)
def _apply_block(block: Block, params: Any, x: Array) -> Any:
    """Traced once for all blocks, which is most of a short process's time otherwise."""
    return block.apply({"params": params}, x)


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

    With `details`, it joins on what tells similar things apart: the mean patch two thirds of the
    way up, and the colours. With `tuned`, it also joins the class token from a second, trained copy
    of that many last blocks.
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
    tuned: int = 0
    precision: str = "float32"  # or "bfloat16", or "fastest" on these devices
    # "frozen" stops at the frozen features and the copy's input tokens; "tuned" goes on from those.
    part: str = "whole"

    @property
    def _type(self) -> str:
        return backend.fastest_type() if self.precision == "fastest" else self.precision

    @nn.nowrap
    def for_inference(self, variables: dict[str, Any]) -> dict[str, Any]:
        """The blocks' kernels in the type that they are multiplied in."""

        def cast(path: Any, x: Any) -> Any:
            is_kernel = path[-1].key == "kernel" and path[1].key != "patches"
            return x.astype(jnp.dtype(self._type), copy=False) if is_kernel else x

        return jax.tree.map_with_path(cast, variables)

    def _blocks(self, prefix: str, x: Array, numbers: range) -> list[Array]:
        outputs = [x]
        for number in numbers:
            last, name = number == self.depth - 1, f"{prefix}{number}"
            block = Block(self.heads, self.hidden, self.epsilon, self._type, last, parent=None)
            if self.is_initializing():
                first = block.init(self.make_rng("params"), outputs[-1])["params"]
                self.put_variable("params", name, first)
            outputs.append(_apply_block(block, self.get_variable("params", name), outputs[-1]))
        return outputs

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

    def _top(self, prefix: str, tokens: Array, first: int) -> tuple[list[Array], Any]:
        """Each block's input, then the last one's output; and the final norm."""
        norm = nn.LayerNorm(self.epsilon, use_fast_variance=False, name=f"{prefix}_norm")
        return self._blocks(prefix, tokens.astype(jnp.float32), range(first, self.depth)), norm

    @nn.compact
    def __call__(self, inputs: Array) -> Any:
        fork = self.depth - self.tuned

        def tuned(tokens: Array) -> Array:
            outputs, norm = self._top("tuned", tokens, fork)
            return losses.normalize(norm(outputs[-1][:, 0]))

        if self.part == "tuned":
            return tuned(inputs)
        outputs, norm = self._top("block", self._tokens(inputs), 0)
        features = norm(outputs[-1][:, 0])
        if self.details:
            patches = norm(outputs[2 * self.depth // 3][:, 1 + self.registers :]).mean(1)
            extras = (
                _PATCH_WEIGHT * losses.normalize(patches),
                _COLOUR_WEIGHT * colours.histogram(inputs),
            )
            features = jnp.concatenate([losses.normalize(features), *extras], 1)
        if self.part == "frozen":
            return features, outputs[fork].astype(jnp.float16)
        return jnp.concatenate([features, tuned(outputs[fork])], 1) if self.tuned else features


Network = ViT
