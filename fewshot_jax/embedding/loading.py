"""Opening a saved model of any kind and any format version."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import flax.linen as nn
from flax import traverse_util

from fewshot_jax._runtime import storage
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.embedding import pretrained
from fewshot_jax.embedding.classifier import Classifier
from fewshot_jax.embedding.embedder import Embedder
from fewshot_jax.embedding.members import Members
from fewshot_jax.embedding.model import FILE_NAME, SHIPPED, Model
from fewshot_jax.embedding.one_shot import OneShotModel
from fewshot_jax.embedding.pretrained import Reference
from fewshot_jax.errors import FewshotError
from fewshot_jax.evaluation.calibration import (
    from_header,
)
from fewshot_jax.models import networks
from fewshot_jax.open_set.strangers import Neighbourhoods

PHOTO = Preprocessing(224, 3, "photo")
# `experiments/photos/prior.py` writes it.
PHOTO_CALIBRATION = SHIPPED.with_name("dinov2-small.json")


def load_model(path: str | os.PathLike[str] | None = None, module: nn.Module | None = None) -> Any:
    """The model in a file or a run's folder; by default, or as "shipped", the shipped encoder.

    A hub id such as "facebook/dinov2-small", or a folder of its files, gives a pretrained backbone.
    A model that `train` made from your own `module` needs that again: no file holds code.
    """
    name = "shipped" if path is None else os.fspath(path)
    file = Path(name)
    if pretrained.is_folder(file) or pretrained.is_hub_id(name):
        network, params, reference = pretrained.load(name)
        return OneShotModel(
            network=network,
            preprocessing=PHOTO,
            class_names=(),
            variables={"params": params},
            head="cosine",
            head_arrays={},
            backbone=reference,
        )
    file = SHIPPED if path is None or (name == "shipped" and not file.exists()) else file
    file = (file / FILE_NAME if file.is_dir() else file).resolve()
    return from_parts(*storage.load(file, "model"), file, module)


def for_galleries(model: Any, precision: str = "fastest") -> Any:
    """A backbone with the features that tell similar things apart, at this precision."""
    if precision not in ("fastest", "float32", "bfloat16"):
        raise FewshotError(f"The precision is fastest, float32 or bfloat16, not {precision!r}.")
    if not getattr(model, "backbone", None):
        return model
    if not model.network.details and model.backbone.sha256 == pretrained.DEFAULT_SHA256:
        model = replace(model, calibration=from_header(json.loads(PHOTO_CALIBRATION.read_bytes())))
    return replace(model, network=model.network.clone(details=True, precision=precision))


def from_parts(
    header: dict[str, Any],
    arrays: storage.Arrays,
    path: Path | None,
    module: nn.Module | None = None,
    backbone: Reference | None = None,
) -> Any:
    """`backbone` says where else the pretrained weights may be found."""
    if "inputs" in header:
        return Embedder.from_parts(header, arrays, path, module)
    header, tree = dict(header), traverse_util.unflatten_dict(arrays, sep="/")
    if "architecture" in header:  # Format 1 knew one network.
        header["network"] = {"name": "cnn", "config": {"architecture": header.pop("architecture")}}
    if stored := header.get("backbone"):
        named = Reference(*stored)
        found = backbone if backbone and backbone.sha256 == named.sha256 else named
        _, params, header["backbone"] = pretrained.load(*found)
        tree["params"] = params | tree.get("params", {})
    header |= {
        "network": networks.build(header["network"]),
        "preprocessing": Preprocessing(**header["preprocessing"]),
        "class_names": tuple(header["class_names"]),
        "head_arrays": tree.pop("head", {}),
        "variables": tree,
        "path": path,
    }
    if "known_threshold" in header:
        near, members = tree.pop("neighbourhoods", None), tree.pop("members", None)
        near, members = near and Neighbourhoods(**near), members and Members(members)
        return Classifier(**header, neighbourhoods=near, members=members)
    calibration = header.pop("calibration")
    return OneShotModel(**header, calibration=calibration and from_header(calibration))


def require_images(model: Model | Embedder) -> Model:
    if isinstance(model, Embedder):
        raise FewshotError(
            f"{model.name} comes from `train`. Export its module with jax.export, and a gallery of "
            "its embeddings from `Gallery.from_embeddings`."
        )
    return model


def load_encoder(model: Any, precision: str = "fastest") -> OneShotModel | Embedder:
    """What a gallery can use, from a model or its path."""
    model = model if isinstance(model, Model | Embedder) else load_model(model)
    if not isinstance(model, OneShotModel | Embedder):
        raise FewshotError(
            f"{model.name} is a classifier. This needs a one-shot model, from `train-siamese`."
        )
    return for_galleries(model, precision)


def load_oneshot_model(
    model: Model | str | os.PathLike[str] | None, precision: str = "fastest"
) -> OneShotModel:
    if isinstance(encoder := load_encoder(model, precision), Embedder):
        raise FewshotError(f"{encoder.name} comes from `train`: give its embeddings to `evaluate`.")
    return encoder
