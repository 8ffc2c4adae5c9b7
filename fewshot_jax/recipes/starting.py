"""What a run takes from earlier work: the model of `--init`, and a resumed run's defaults."""

import contextlib
import json
from typing import Any

import jax
import numpy as np

from fewshot_jax.embedding.inputs import ArrayInputs
from fewshot_jax.embedding.model import Model
from fewshot_jax.embedding.model_file import load_model
from fewshot_jax.errors import FewshotError
from fewshot_jax.models.cnn import Encoder
from fewshot_jax.recipes.settings import Recipe
from fewshot_jax.training import devices, runs
from fewshot_jax.training.settings import RunOptions

_MAY_DIFFER_FROM_INIT = {"dropout", "initializer", "framing", "white"}
_CHANGED_DEFAULTS = ("features", "hidden", "whole")


def initial_model(init: str) -> Model:
    """The model that `--init` names, if a recipe can train its network."""
    model = load_model(None if init == "shipped" else init)
    if model.backbone:
        raise FewshotError(f"--init: {model.name} is a pretrained backbone. Pass it as --backbone.")
    usable = isinstance(model.network, Encoder)
    if usable and isinstance(model.inputs, ArrayInputs):
        height, width, _ = model.inputs.image_shape()
        usable = height == width and model.inputs.leaves["range"][1] <= 1
    if not usable:
        raise FewshotError(
            f"--init: {model.name} comes from `train`, and is no Encoder of square images with "
            "values from 0 to 1. Pass it to `train`, as `variables`."
        )
    return model


def initial_variables(recipe: Recipe) -> dict[str, Any] | None:
    if recipe.init is None:
        return None
    model, asked = initial_model(recipe.init), recipe.flat()
    for name, saved in (model.network.architecture.flat() | model.preprocessing.flat()).items():
        if name not in _MAY_DIFFER_FROM_INIT and saved != asked[name]:
            raise FewshotError(f"--init: {model.name} has {name} {saved}, not {asked[name]}.")
    return model.variables


def earlier_defaults(command: str, options: RunOptions) -> dict[str, int]:
    """The settings of the run to resume whose defaults have changed since it began.

    Those are the widths in format 1, and a backbone's framing in format 2.
    """
    if not options.resume:
        return {}
    # Asking a lone process for its number would start JAX before the CPU is divided into devices.
    alone = not jax.distributed.is_initialized()
    values = np.full(len(_CHANGED_DEFAULTS), -1, np.int32)  # An array, for the other hosts.
    # Opening the run says what is wrong with a folder that cannot be read.
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if alone or devices.is_primary():
            folder = options.out or runs.default_folder(command, resume=True)
            config = json.loads((folder / "config.json").read_bytes())
            if config["format_version"] == 1:
                values[:2] = config["features"], config["hidden"]
            elif config["format_version"] == 2 and "backbone" in config:
                values[2] = False
    values = values if alone else devices.from_primary(values)
    found = zip(_CHANGED_DEFAULTS, values.tolist(), strict=True)
    return {name: bool(value) if name == "whole" else value for name, value in found if value >= 0}
