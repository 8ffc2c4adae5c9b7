"""Optax optimisers and schedules: Koch's, and Muon."""

from fewshot_jax.optim.koch import (
    LayerSettings,
    l2_penalty,
    layerwise_sgd,
    matrices,
    momentum_ramp,
    momentum_sgd,
    per_layer,
    step_decay,
    warmup_and_decay,
)
from fewshot_jax.optim.orthogonal import muon

__all__ = [
    "LayerSettings",
    "l2_penalty",
    "layerwise_sgd",
    "matrices",
    "momentum_ramp",
    "momentum_sgd",
    "muon",
    "per_layer",
    "step_decay",
    "warmup_and_decay",
]
