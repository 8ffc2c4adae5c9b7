"""The `koch-hour` recipe, measured as exactly Koch's layers: its splits, and accuracy against N."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from experiments import koch
from experiments.koch import replication
from experiments.lab import Lab, Outputs, Record
from experiments.oneshot import measures
from fewshot_jax.embedding.model import Model
from fewshot_jax.embedding.model_file import load_model
from fewshot_jax.models.cnn import Encoder
from fewshot_jax.models.layers import BatchNorm
from fewshot_jax.recipes import SIAMESE

_SEEDS = 3


def _folded(model: Model) -> Model:
    """The same function with no batch norm: each one becomes part of the layer before it."""
    params, layers = model.variables["params"], {}
    for norm, statistics in model.variables["batch_stats"].items():
        name = norm.removesuffix("_norm")
        gain = params[norm]["scale"] / np.sqrt(statistics["var"] + BatchNorm.epsilon)
        layers[name] = {
            "kernel": params[name]["kernel"] * gain,
            "bias": params[norm]["bias"] - statistics["mean"] * gain,
        }
    plain = model.network.architecture.updated(batch_norm=False, output="sigmoid")
    folded = replace(model, network=Encoder(plain), variables={"params": layers})
    # Pooling comes before the norm, so a negative gain would make the two models differ.
    noise = np.random.default_rng(0).integers(256, size=(4, 105, 105, 1), dtype=np.uint8)
    np.testing.assert_allclose(folded.embed_prepared(noise), model.embed_prepared(noise), atol=1e-3)
    return folded


def _measure(folder: Path) -> Record:
    return {"evaluation": measures.evaluation(_folded(load_model(folder)))}


def build(lab: Lab) -> Outputs:
    recipe = SIAMESE["koch-hour"]
    if not (runs := lab.seeds("koch-hour", _SEEDS, recipe, "omniglot", _measure)):
        return {}
    spread = f"{len(runs)} seeds" if len(runs) > 1 else koch.ONE_SEED
    note = f"`koch-hour`: 105×105, {recipe.steps:,} steps, one view; {spread}."
    return replication.tables("koch-hour", runs, note)
