"""Each `train-siamese --loss`: the head that it learns, and its value."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from fewshot_jax import episodic, losses
from fewshot_jax.models.heads import init_pair_head, pair_logits
from fewshot_jax.models.layers import BatchNorm, FastDense
from fewshot_jax.models.modes import TrainingRows
from fewshot_jax.recipes.settings import SiameseRecipe
from fewshot_jax.training.step import Metrics

_PROJECTOR_WIDTH = 128
_SCALES = {"cosine-softmax": 20.0, "prototypical": 15.0, "hscore-table": 100.0}


def _given(**options: float | None) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _on_given_pairs(recipe: SiameseRecipe, head: Any, f: Array, batch: TrainingRows) -> Metrics:
    # Each pair is a batch of one, so that padding can be weighed out.
    a, b = f.reshape(2, -1, 1, f.shape[1])
    same = jnp.equal(*batch.labels.reshape(2, -1, 1))
    mean = partial(jnp.average, weights=batch.weights[: len(a)])
    if recipe.loss == "contrastive":
        loss: Any = partial(losses.contrastive_loss, **_given(margin=recipe.margin))
        return {"loss": mean(jax.vmap(loss)(losses.normalize(a), losses.normalize(b), same))}
    logits = jax.vmap(partial(pair_logits, recipe.head, head))(a, b)[:, 0]
    each = jax.vmap(losses.siamese_loss)(logits, same)
    return {"loss": mean(each), "pair_accuracy": mean(((logits > 0) == same)[:, 0])}


def _on_classes(recipe: SiameseRecipe, head: Any, f: Array, batch: TrainingRows) -> Metrics:
    labels, margin = batch.labels, _given(margin=recipe.margin)
    scale, count = recipe.scale or _SCALES.get(recipe.loss, 30.0), len(f) // recipe.examples
    unit, given_scale = losses.normalize(f), _given(scale=recipe.scale)
    # On a sphere of fixed radius, a loss cannot spend its effort on the lengths.
    sphere = unit * scale**0.5
    # The batch holds one example of every class, then a second of each, and so on.
    examples = list(sphere.reshape(recipe.examples, count, -1))
    first, others = jnp.tile(examples[0], (recipe.examples - 1, 1)), sphere[count:]
    choices: dict[str, Callable[[], Array]] = {
        "cosine-softmax": lambda: losses.cosine_softmax_loss(
            f, labels, head["table"], scale=scale, **margin
        ),
        "arcface": lambda: losses.arcface_loss(f, labels, head["table"], **given_scale, **margin),
        "proxy-anchor": lambda: losses.proxy_anchor_loss(
            f, labels, head["table"], **given_scale, **margin
        ),
        "multi-similarity": lambda: losses.multi_similarity_loss(
            f, labels, **_given(beta=recipe.scale, base=recipe.margin)
        ),
        "mcr": lambda: episodic.loss(partial(episodic.mcr, **given_scale), recipe.examples - 1)(
            unit, labels, recipe.examples
        ),
        "supcon": lambda: losses.supervised_contrastive_loss(f, labels, temperature=1 / scale),
        "prototypical": lambda: losses.prototypical_loss(
            others, labels[count:], examples[0], labels[:count]
        ),
        "triplet-hard": lambda: losses.triplet_loss(unit, labels, mining="hard", **margin),
        "triplet-semihard": lambda: losses.triplet_loss(unit, labels, mining="semihard", **margin),
        "all-pairs": lambda: losses.all_pairs_siamese_loss(
            pair_logits(recipe.head, head, f, f), labels
        ),
        "all-pairs-contrastive": lambda: losses.all_pairs_contrastive_loss(unit, labels, **margin),
        "hscore": lambda: -losses.two_view_hscore(first, others),
        "hscore-nested": lambda: -losses.two_view_hscore(first, others, nested=True) / f.shape[1],
        "hscore-table": lambda: (
            -losses.label_hscore(
                sphere, labels, losses.normalize(head["table"]) * scale**0.5, center=True
            )
        ),
        "soft-hgr": lambda: -losses.multimodal_hscore(examples),
    }
    return {"loss": choices[recipe.loss]()}


class SiameseObjective(nn.Module):
    recipe: SiameseRecipe
    table_rows: int  # 0 unless the loss learns a vector for each class

    def _first_head(self, key: Array, width: int) -> dict[str, Array]:
        if self.table_rows:
            return {"table": nn.initializers.glorot_uniform()(key, (self.table_rows, width))}
        return init_pair_head(self.recipe.head, key, self.recipe.architecture)

    @nn.compact
    def __call__(self, f: Array, _: Any, training_rows: TrainingRows) -> Metrics:
        if self.recipe.projector:
            # The loss discards whatever jitter changes. A layer before it keeps more.
            f = FastDense(_PROJECTOR_WIDTH, use_bias=False, name="projector_hidden")(f)
            f = nn.relu(BatchNorm(name="projector_norm")(f, training_rows))
            f = FastDense(self.recipe.projector, name="projector_output")(f)
        if self.is_initializing():
            for name, value in self._first_head(self.make_rng("params"), f.shape[1]).items():
                self.put_variable("params", name, value)
        on = _on_given_pairs if self.recipe.loss in ("pair", "contrastive") else _on_classes
        return on(self.recipe, self.variables["params"], f, training_rows)
