"""What a stored result depends on, so that it goes stale with that and with nothing else."""

import contextlib
import dataclasses
import functools
import io
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image, ImageDraw

import fewshot_jax
from fewshot_jax.data.sources import open_source
from fewshot_jax.recipes import job
from fewshot_jax.recipes.settings import Recipe
from fewshot_jax.training.runs import Run
from fewshot_jax.training.settings import RunOptions


def train(recipe: Any, dataset: str | Path, folder: Path) -> dict[str, Any]:
    return job.run(recipe, open_source(dataset), RunOptions(folder, True, report=False)) or {}


def defaults(settings: Any) -> dict[str, Any]:
    """Each field's default. A field that is added must default to what happened without it."""
    found: dict[str, Any] = {}
    for each in dataclasses.fields(settings):
        value = getattr(settings, each.name)
        if dataclasses.is_dataclass(value):
            found |= defaults(value)
        elif each.default is not dataclasses.MISSING:
            found[each.name] = each.default
    return found


def scribbles(folder: str) -> Path:
    """Write a toy data set of 12 classes of 6 drawings."""
    rng, images = np.random.default_rng(0), []
    for points in rng.uniform(6, 34, (12, 1, 5, 2)) + rng.normal(0, 2, (12, 6, 5, 2)):
        for hand in points:
            images.append(Image.new("L", (40, 40), 255))
            ImageDraw.Draw(images[-1]).line(hand.ravel().tolist(), 0, 2)
    np.savez(path := Path(folder, "toy.npz"), images=np.array(images), labels=np.arange(72) // 6)
    return path


@functools.cache
@jax.default_matmul_precision("highest")  # So that a GPU's results hold on a CPU too.
def _toy_run(recipe: Recipe) -> list[float]:
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
        data, folder = scribbles(scratch), Path(scratch, "run")
        train(recipe, data, folder)
        model = fewshot_jax.load_model(folder)
        some = np.load(data)["images"][::24]
        answers = (
            model.predict_proba(some).max(1) if model.is_classifier else model.scores(some, some)
        )
        losses = [line["loss"] for line in Run(folder, {}, RunOptions()).metrics()]
    return [*losses, *answers.ravel().tolist()]


def behaviour(recipe: Recipe) -> list[float]:
    """The losses and answers of the recipe at toy size, from preparing images to the saved model.

    A changed algorithm or random draw moves these numbers. Moving or renaming code does not.
    """
    sizes: dict[str, Any] = {"layers": ("6x3p", "6x3"), "size": 16, "features": 8, "seed": 0}
    sizes |= {"steps": 6, "batch_size": 16, "period": 2, "validate_every": 0, "keep_best": False}
    # Sizes and rates are compared as settings, so recipes that differ in them share a run.
    sizes |= {"hidden": min(recipe.architecture.hidden, 8), "learning_rate": 0.01, "epochs": 1}
    sizes |= {"samples": None, "holdout": 0, "pairs": None}
    sizes["layerwise"] = (("conv1", 0.02, 0.6, 1e-3),) * bool(recipe.optimization.layerwise)
    return _toy_run(recipe.updated(**{k: v for k, v in sizes.items() if k in recipe.flat()}))


def same(earlier: Any, now: Any) -> bool:
    if not isinstance(earlier, list) or not isinstance(now, list):
        return bool(earlier == now)
    # Other devices round differently, and Muon's steps magnify that to about a hundredth.
    return len(earlier) == len(now) and bool(np.allclose(earlier, now, rtol=1e-2, atol=5e-3))
