"""Flax encoders, their heads, and the fast layers under them."""

from fewshot_jax.models.encoder import Encoder
from fewshot_jax.models.layers import FastConv, FastDense

__all__ = ["Encoder", "FastConv", "FastDense"]
