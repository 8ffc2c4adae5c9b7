"""The `koch` recipe at its two scales, for the experiments that vary it."""

from typing import Any

from experiments.lab import Lab, Record
from experiments.oneshot import measures
from fewshot_jax.recipes import SIAMESE
from fewshot_jax.recipes.settings import SiameseRecipe

VALIDATION = ("splits", "validation", "within-alphabet")
ONE_SEED = "one seed, and ± is over classes and images"
_SMALL_STEPS = 25_000


def recipe(lab: Lab, **changes: Any) -> SiameseRecipe:
    full = SIAMESE["koch"]
    if lab.scale == "full":
        return full.updated(**changes)
    small = full.updated(
        size=35,
        layers=("16x4p", "32x3p", "64x2p", "128x2"),
        features=512,
        initializer="he",
        steps=_SMALL_STEPS,
        period=_SMALL_STEPS // 100,
        learning_rate=2e-2,
        validate_every=_SMALL_STEPS // 25,
    )
    return small.updated(**changes)


def shortened(lab: Lab, **changes: Any) -> SiameseRecipe:
    """The whole schedule in a fifth of the steps, for comparing settings on validation."""
    steps = recipe(lab).steps // 5
    return recipe(lab, steps=steps, period=steps // 100, validate_every=steps, **changes)


def unchanged(lab: Lab) -> Record | None:
    """The run of the recipe itself, which the other runs are compared with."""
    return lab.run(f"koch-{lab.scale}-replication", recipe(lab), "omniglot", measures.everything)


def varied(lab: Lab, name: str, **changes: Any) -> list[Record]:
    """The recipe with these changes, measured on the test alphabets; empty if not yet run."""
    if (changed := recipe(lab, **changes)) == recipe(lab):
        run = unchanged(lab)
    else:
        run = lab.run(f"koch-{lab.scale}-{name}", changed, "omniglot", measures.on_test_alphabets)
    return [run] if run else []


def note(lab: Lab, seeds: int = 1) -> str:
    used = recipe(lab)
    size = used.preprocessing.size
    spread = ONE_SEED if seeds == 1 else f"± is over {seeds} seeds"
    return f"Scale `{lab.scale}`: {size}×{size}, {used.steps:,} steps, one view; {spread}."
