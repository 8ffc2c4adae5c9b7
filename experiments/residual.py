"""A deeper, residual encoder, of the library's fast layers."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from fewshot_jax._runtime.fusion import materialize
from fewshot_jax.models.convolution import fastest_layout
from fewshot_jax.models.layers import BatchNorm, FastConv, FastDense
from fewshot_jax.models.modes import TrainingRows


class Residual(nn.Module):
    """A pooled 5×5 convolution, then stages that each widen, add their blocks, and pool."""

    widths: tuple[int, ...] = (64, 128, 256)
    blocks: tuple[int, ...] = (1, 2, 1)
    features: int = 256

    @nn.compact
    def __call__(self, images: Array, training_rows: TrainingRows | None = None) -> Array:
        layout = fastest_layout(len(images))
        batch_axis, down = layout.index("N"), layout.index("H")

        def layer(x: Array, width: int, side: int = 3, pool: bool = False) -> Array:
            x = FastConv(width, (side, side), use_bias=False, pool=pool, layout=layout)(x)
            return BatchNorm(batch_axis)(x, training_rows)

        def halved(x: Array) -> Array:
            rows, columns = x.shape[down : down + 2]
            windows = (*x.shape[:down], rows // 2, 2, columns // 2, 2, *x.shape[down + 2 :])
            return x.reshape(windows).mean((down + 1, down + 3))

        x = nn.relu(layer(jnp.moveaxis(materialize(images), 0, batch_axis), 32, 5, pool=True))
        for width, blocks in zip(self.widths, self.blocks, strict=True):
            x = nn.relu(layer(x, width))
            for _ in range(blocks):
                x = materialize(nn.relu(x + layer(nn.relu(layer(x, width)), width)))
            x = materialize(halved(x))
        x = materialize(jnp.moveaxis(x, batch_axis, 0).reshape(len(images), -1))
        return BatchNorm()(FastDense(self.features, use_bias=False)(x), training_rows)
