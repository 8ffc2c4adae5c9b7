"""Opening a saved model of any kind and any format version."""

import os
from pathlib import Path
from typing import Any

import flax.linen as nn
from flax import traverse_util

from fewshot_jax._runtime import storage
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.errors import FewshotError
from fewshot_jax.evaluation.calibration import (
    from_header,
)
from fewshot_jax.evaluation.strangers import Neighbourhoods
from fewshot_jax.inference.classifier import Classifier
from fewshot_jax.inference.one_shot import OneShotModel
from fewshot_jax.inference.saved_model import FILE_NAME, SHIPPED, Model
from fewshot_jax.models import networks
from fewshot_jax.models.embedder import Embedder


def load_model(path: str | os.PathLike[str] | None = None, module: nn.Module | None = None) -> Any:
    """The model in a file or a run's folder; by default the shipped encoder.

    One that `train` made from your own `module` needs that again: no file holds code.
    """
    file = SHIPPED if path is None else Path(path)
    file = (file / FILE_NAME if file.is_dir() else file).resolve()
    return from_parts(*storage.load(file, "model"), file, module)


def from_parts(
    header: dict[str, Any],
    arrays: storage.Arrays,
    path: Path | None,
    module: nn.Module | None = None,
) -> Any:
    if "inputs" in header:
        return Embedder.from_parts(header, arrays, path, module)
    header, tree = dict(header), traverse_util.unflatten_dict(arrays, sep="/")
    if "architecture" in header:  # Format 1 knew one network.
        header["network"] = {"name": "cnn", "config": {"architecture": header.pop("architecture")}}
    header |= {
        "network": networks.build(header["network"]),
        "preprocessing": Preprocessing(**header["preprocessing"]),
        "class_names": tuple(header["class_names"]),
        "head_arrays": tree.pop("head", {}),
        "variables": tree,
        "path": path,
    }
    if "known_threshold" in header:
        arrays = tree.pop("neighbourhoods", None)
        return Classifier(**header, neighbourhoods=Neighbourhoods(**arrays) if arrays else None)
    calibration = header.pop("calibration")
    return OneShotModel(**header, calibration=calibration and from_header(calibration))


def load_encoder(model: Any) -> OneShotModel | Embedder:
    """What a gallery can use, from a model or its path."""
    model = model if isinstance(model, Model | Embedder) else load_model(model)
    if not isinstance(model, OneShotModel | Embedder):
        raise FewshotError(
            f"{model.name} is a classifier. This needs a one-shot model, from `train-siamese`."
        )
    return model


def load_oneshot_model(model: Model | str | os.PathLike[str] | None) -> OneShotModel:
    if isinstance(encoder := load_encoder(model), Embedder):
        raise FewshotError(f"{encoder.name} comes from `train`: give its embeddings to `evaluate`.")
    return encoder
