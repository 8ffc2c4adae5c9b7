"""Flax networks, a file each, with their heads and the fast layers under them."""

from typing import TYPE_CHECKING

from fewshot_jax._runtime import lazy

if TYPE_CHECKING:
    from fewshot_jax.models.cnn import Encoder
    from fewshot_jax.models.heads import LabelHScore, LogLoss, PairedHScore
    from fewshot_jax.models.layers import FastConv, FastDense
    from fewshot_jax.models.mlp import MLP

__all__ = ["MLP", "Encoder", "FastConv", "FastDense", "LabelHScore", "LogLoss", "PairedHScore"]
__getattr__ = lazy.names(
    __name__,
    {
        "Encoder": "cnn",
        "FastConv": "layers",
        "FastDense": "layers",
        "LabelHScore": "heads",
        "LogLoss": "heads",
        "MLP": "mlp",
        "PairedHScore": "heads",
    },
)
