"""The `koch` recipe at its two scales, for the experiments that vary it."""

from typing import Any

from experiments.lab import Lab
from fewshot_jax.recipes import SIAMESE
from fewshot_jax.settings import SiameseRecipe

_SMALL_STEPS = 6000


def recipe(lab: Lab, **changes: Any) -> SiameseRecipe:
    full = SIAMESE["koch"]
    if lab.scale == "full":
        return full.but(**changes)
    small = full.but(
        size=35,
        layers=("16x4p", "32x3p", "64x2p", "128x2"),
        features=512,
        initializer="he",
        steps=_SMALL_STEPS,
        period=_SMALL_STEPS // 100,
        learning_rate=1e-2,
        validate_every=_SMALL_STEPS // 10,
    )
    return small.but(**changes)


def note(lab: Lab) -> str:
    used = recipe(lab)
    size = used.preprocessing.size
    return (
        f"Scale `{lab.scale}`: {size}×{size}, {used.steps:,} steps, one seed, one view; ± is "
        "over trials."
    )
