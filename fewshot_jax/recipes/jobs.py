"""Running any training recipe: once, or once for each of several seeds."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fewshot_jax.data.sources import Source
from fewshot_jax.errors import FewshotError
from fewshot_jax.recipes.settings import BackboneClassifier, BackboneRecipe, MCRRecipe
from fewshot_jax.recipes.train_mcr import train_mcr
from fewshot_jax.recipes.train_siamese import train_siamese
from fewshot_jax.training import devices, runs
from fewshot_jax.training.settings import RunOptions

Results = dict[str, Any] | None  # None on every host but the first


def run(recipe: Any, source: Source, options: RunOptions) -> Results:
    job: Any = train_mcr if isinstance(recipe, MCRRecipe) else train_siamese
    if isinstance(recipe, BackboneRecipe):
        from fewshot_jax.recipes.train_on_backbone import classifiers, encoder

        job = classifiers if isinstance(recipe, BackboneClassifier) else encoder
    return job(recipe, source, options)


def for_seeds(
    command: str, recipe: Any, source: Source, options: RunOptions, seeds: Sequence[int]
) -> Iterator[Results]:
    """Into a folder each. What would refuse a later seed does so before the first is trained."""
    recipes, top = [recipe.updated(seed=seed) for seed in seeds], options.out or Path()
    if devices.is_primary() and not options.out:
        top = runs.default_folder(command, options.resume)
    folders = [top / f"seed-{seed}" for seed in seeds]
    if devices.is_primary():
        if top.is_file() or (top / "config.json").exists():
            raise FewshotError(f"{top} is a file or a single run. Choose another --out.")
        if not options.resume and (taken := [f for f in folders if (f / "config.json").exists()]):
            raise FewshotError(f"{taken[0]} holds a run. Choose another --out, or add --resume.")
    try:
        for each, folder in zip(recipes, folders, strict=True):
            yield run(each, source, replace(options, out=folder))
    finally:
        if devices.is_primary() and not options.out:
            with contextlib.suppress(OSError):  # It is not empty.
                top.rmdir()
