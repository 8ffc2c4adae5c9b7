"""Pure loss functions for few-shot and metric learning. They need only JAX and Optax.

Each takes JAX or NumPy arrays, computes in float32 or wider, and works under `jit`, `grad`, `vmap`,
`pmap` and `shard_map`.
"""

from fewshot_jax.losses.correlation import (
    hscore,
    label_hscore,
    multimodal_hscore,
    neg_hscore,
    nested_hscore,
    two_view_hscore,
)
from fewshot_jax.losses.distances import (
    cosine_similarity,
    normalize,
    pairwise_cosine,
    pairwise_l1,
    pairwise_l2,
    pairwise_squared_l2,
)
from fewshot_jax.losses.pairs import (
    all_pairs_contrastive_loss,
    all_pairs_siamese_loss,
    contrastive_loss,
    siamese_loss,
    triplet_loss,
)
from fewshot_jax.losses.softmax import (
    arcface_loss,
    cosine_softmax_loss,
    multi_similarity_loss,
    prototypical_loss,
    proxy_anchor_loss,
    supervised_contrastive_loss,
)

__all__ = [
    "all_pairs_contrastive_loss",
    "all_pairs_siamese_loss",
    "arcface_loss",
    "contrastive_loss",
    "cosine_similarity",
    "cosine_softmax_loss",
    "hscore",
    "label_hscore",
    "multi_similarity_loss",
    "multimodal_hscore",
    "neg_hscore",
    "nested_hscore",
    "normalize",
    "pairwise_cosine",
    "pairwise_l1",
    "pairwise_l2",
    "pairwise_squared_l2",
    "prototypical_loss",
    "proxy_anchor_loss",
    "siamese_loss",
    "supervised_contrastive_loss",
    "triplet_loss",
    "two_view_hscore",
]
