"""Resuming a run of format 1, which began under other defaults."""

import contextlib
import json

import numpy as np

from fewshot_jax import recipes
from fewshot_jax.data.sources import Source
from fewshot_jax.recipes.settings import MCRRecipe
from fewshot_jax.training import devices, runs
from fewshot_jax.training.settings import RunOptions

_CHANGED_DEFAULTS = ("features", "hidden")


def _format_1_widths(command: str, options: RunOptions) -> list[int] | None:
    if not options.resume:
        return None
    widths = np.full(len(_CHANGED_DEFAULTS), -1, np.int32)
    # Opening the run says what is wrong with a folder that cannot be read.
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if devices.is_primary():
            folder = options.out or runs.default_folder(command, True)
            config = json.loads((folder / "config.json").read_bytes())
            if config["format_version"] == 1:
                widths[:] = [config[name] for name in _CHANGED_DEFAULTS]
    widths = devices.from_primary(widths)
    return None if widths[0] < 0 else widths.tolist()


def began_from_scratch(command: str, options: RunOptions) -> bool:
    """Format 1 knew no backbone, so its runs go on without one."""
    return _format_1_widths(command, options) is not None


def format_1_recipe(recipe: MCRRecipe, source: Source, options: RunOptions) -> MCRRecipe | None:
    """If the run to resume has format 1: the recipe, with that run's widths as defaults."""
    if not (widths := _format_1_widths("train-mcr", options)):
        return None
    defaults, asked = recipes.adapted(recipes.MCR["fast"], source).flat(), recipe.flat()
    earlier = zip(_CHANGED_DEFAULTS, widths, strict=True)
    return recipe.updated(
        **{name: value for name, value in earlier if asked[name] == defaults[name]}
    )
