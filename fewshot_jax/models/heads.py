"""What a loss learns beside the network: a function of the labels, or a judge of pairs."""

import flax.linen as nn
import jax.numpy as jnp
import optax
from jax import Array

from fewshot_jax import losses
from fewshot_jax.models.modes import TrainingRows
from fewshot_jax.models.settings import Architecture

Params = dict[str, Array]
_GLOROT = nn.initializers.glorot_uniform()


class LabelHScore(nn.Module):
    """Minus the H-score of the features against a learned g: a dense layer on the one-hot label."""

    classes: int
    center: bool = True
    nested: bool = False

    @nn.compact
    def __call__(self, f: Array, labels: Array, training_rows: TrainingRows | None = None) -> Array:
        g = self.param("table", _GLOROT, (self.classes, f.shape[1]), jnp.float32)
        g += self.param("bias", nn.initializers.zeros, f.shape[1:], jnp.float32)
        weights = training_rows.weights if training_rows else None
        return -losses.label_hscore(
            f, labels, g, nested=self.nested, center=self.center, weights=weights
        )


class PairedHScore(nn.Module):
    """Minus the centred H-score of the features against `g(labels)`, which is learned too.

    With no `g`, the labels are its values, which must be centred and uncorrelated. Their second
    moment is then known, and a batch's would only add noise. Larger columns count for more.
    """

    g: nn.Module | None = None

    def __call__(self, f: Array, labels: Array) -> Array:
        if self.g is None:
            return -jnp.vecdot(f, labels - f / 2).mean()
        return -losses.hscore(f, self.g(labels), center=True)


class LogLoss(nn.Module):
    """Cross-entropy under a learned softmax layer. A label outside the classes gives NaN."""

    classes: int

    @nn.compact
    def __call__(self, f: Array, labels: Array, training_rows: TrainingRows | None = None) -> Array:
        table = self.param("table", _GLOROT, (self.classes, f.shape[1]), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.classes,), jnp.float32)
        each = optax.losses.softmax_cross_entropy_with_integer_labels(f @ table.T + bias, labels)
        each = jnp.where((labels >= 0) & (labels < self.classes), each, jnp.nan)
        return jnp.average(each, weights=training_rows.weights if training_rows else None)


def init_pair_head(head: str, key: Array, architecture: Architecture) -> Params:
    if head == "l1":
        weights = _GLOROT(key, (architecture.features, 1))[:, 0]
        return {"weights": weights, "bias": jnp.zeros(())}
    if head == "l2" and architecture.output == "norm-sigmoid":
        # A short run barely moves the bias, so it must start well. Unrelated images begin at a
        # squared distance of 0.087 a feature, which gives them a logit of -5, and equal ones 5.
        return {"scale": jnp.array(-115 / architecture.features), "bias": jnp.array(5.0)}
    if head == "l2":
        # Zero suits distances of any size, but is a saddle that Koch's small ones barely leave.
        scale = -1.0 if architecture.initializer == "koch" else 0.0
        return {"scale": jnp.array(scale), "bias": jnp.zeros(())}
    return {"scale": jnp.array(10.0), "bias": jnp.array(-3.0)}


def pair_logits(head: str, params: Params, a: Array, b: Array) -> Array:
    """Logits for all pairs of rows of `a` (n, k) and `b` (m, k), as (n, m)."""
    if head == "l1":
        return losses.pairwise_l1(a, b, weights=params["weights"]) + params["bias"]
    compare = losses.pairwise_squared_l2 if head == "l2" else losses.cosine_similarity
    return params["scale"] * compare(a, b) + params["bias"]
