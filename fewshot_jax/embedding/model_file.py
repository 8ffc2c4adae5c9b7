"""A model's file: writing it, opening it, and upgrading it from earlier formats."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, get_args

import jax
import numpy as np
from flax import traverse_util

from fewshot_jax._runtime import storage
from fewshot_jax._runtime.backend import Precision
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.embedding import classifier, pretrained
from fewshot_jax.embedding.classifier import ClassCalibration
from fewshot_jax.embedding.inputs import ArrayInputs
from fewshot_jax.embedding.model import FILE_NAME, SHIPPED, Model, PathLike
from fewshot_jax.embedding.pretrained import Reference
from fewshot_jax.errors import FewshotError
from fewshot_jax.evaluation.calibration import Calibration
from fewshot_jax.models import networks
from fewshot_jax.open_set.classifiers import NearestCentre, TrainingGallery

Header = dict[str, Any]
PHOTO = Preprocessing(224, 3, "whole")
_GALLERY_SIDE = 196  # This takes 70% of the time of 224 pixels.
_KNOWN_RULES: dict[str, Any] = {"neighbourhoods": NearestCentre, "members": TrainingGallery}
_SIGNATURE_TOLERANCE = 0.02  # of the largest output, which allows for an accelerator's rounding


def load_model(path: PathLike | None = None, module: Any = None) -> Model:
    """The model in a file or a run's folder; by default, or as "shipped", the shipped encoder.

    A hub id such as "facebook/dinov2-small", or a folder of its files, gives a pretrained backbone.
    A model that `train` made from your own `module` needs that again: no file holds code.
    """
    if path is None or (str(path) == "shipped" and not Path(path).exists()):
        path = SHIPPED
    file = Path(path)
    if pretrained.is_folder(file) or pretrained.is_hub_id(str(path)):
        network, params, reference = pretrained.load(str(path))
        weights = {"params": params}
        return Model(
            network=network, variables=weights, inputs=PHOTO, head="cosine", backbone=reference
        )
    file = (file / FILE_NAME if file.is_dir() else file).resolve()
    header, arrays, version, _ = storage.load_whole(file, "model")
    return from_parts(header, arrays, version, module, path=file)


def for_galleries(model: Model, precision: str = "fastest") -> Model:
    """A backbone with the features that tell similar things apart, at this precision."""
    if precision not in get_args(Precision):
        raise FewshotError(
            f"The precision is one of {', '.join(get_args(Precision))}, not {precision!r}."
        )
    if not model.backbone:
        return model
    if not model.network.details and model.preprocessing.framing == "whole":
        patch, network = model.network.patch, model.network.clone(pooling="attention")
        inputs = model.preprocessing.updated(size=patch * round(_GALLERY_SIDE / patch))
        model = replace(model, network=network, inputs=inputs)
    return replace(model, network=model.network.clone(details=True, precision=precision))


def load_encoder(model: Model | PathLike | None, precision: str = "fastest") -> Model:
    """A model, or the one at a path, as galleries and one-shot trials use it."""
    model = model if isinstance(model, Model) else load_model(model)
    if model.is_classifier:
        raise FewshotError(
            f"{model.name} is a classifier. This needs a one-shot model, from `train-siamese`."
        )
    return for_galleries(model, precision)


def _signature(model: Model) -> np.ndarray:
    """The outputs on fixed noise, which tell apart modules whose weights have the same shapes."""
    assert isinstance(model.inputs, ArrayInputs)
    outputs = jax.tree.leaves(model.embed(model.inputs.noise()))
    return np.concatenate([np.ravel(x)[:256] for x in outputs]).astype(np.float32)


def _require_same_module(model: Model, expected: np.ndarray, class_name: str) -> None:
    problem = f"{model.path or 'The gallery'} was made with another {class_name} than this"
    try:
        found = _signature(model)
    except Exception as error:  # The caller's code may fail in any way on other weights.
        raise FewshotError(f"{problem}: {error}") from error
    tolerance = _SIGNATURE_TOLERANCE * np.abs(np.nan_to_num(expected)).max()
    if found.shape != expected.shape or (np.abs(found - expected) > tolerance).any():
        raise FewshotError(f"{problem}: the same weights give other outputs.")


def to_parts(model: Model) -> tuple[Header, storage.Arrays]:
    """The file's header and arrays."""
    network, arrays = networks.describe(model.network), model.stored_arrays()
    if network["name"] is None:
        arrays["signature"] = _signature(model)
    calibration = model.calibration
    if isinstance(calibration, ClassCalibration):
        for name, kind in _KNOWN_RULES.items():
            if calibration.rule and isinstance(calibration.rule, kind):
                arrays |= traverse_util.flatten_dict({name: calibration.rule._asdict()}, sep="/")
        calibration = calibration._replace(rule=None)._asdict()
    elif calibration:
        calibration = asdict(calibration)
    header = {
        "network": network,
        "reads": "images" if isinstance(model.inputs, Preprocessing) else "arrays",
        "inputs": asdict(model.inputs),
        "calibration": calibration,
    }
    plain = "head", "class_names", "views", "backbone", "training"
    return header | {name: getattr(model, name) for name in plain}, arrays


def _from_format_1(header: Header) -> Header:
    """It knew one network, and no backbone."""
    header = dict(header)
    header["network"] = {"name": "cnn", "config": {"architecture": header.pop("architecture")}}
    return header


def _from_format_2(header: Header) -> Header:
    """It had one header for `train`'s models, one for classifiers, and one for encoders."""
    header = dict(header)
    if "inputs" in header:
        return header | {"reads": "arrays", "inputs": {"leaves": header["inputs"]}}
    if "known_threshold" in header:
        names = {"sharpness", "known_threshold"} & set(header)
        header["calibration"] = {name: header.pop(name) for name in names}
    header["inputs"] = header.pop("preprocessing")
    return header | {"reads": "images"}


def from_parts(
    header: Header,
    arrays: storage.Arrays,
    version: int,
    module: Any = None,
    path: Path | None = None,
    backbone: Reference | None = None,
) -> Model:
    """The inverse of `to_parts`. `backbone` says where else the pretrained weights may be found."""
    for upgrade in (_from_format_1, _from_format_2)[version - 1 :]:
        header = upgrade(header)
    fields, tree = dict(header), networks.unflattened(arrays)
    signature = tree.pop("signature", None)
    fields["head_arrays"] = tree.pop("head", {})
    fields["network"] = networks.build(header["network"], module)
    fields["class_names"] = tuple(header.get("class_names", ()))
    reader = Preprocessing if fields.pop("reads") == "images" else ArrayInputs
    fields["inputs"] = reader(**header["inputs"])
    if (stored := header.get("calibration")) and header["head"] in classifier.HEADS:
        rules = (kind(**tree.pop(name)) for name, kind in _KNOWN_RULES.items() if name in tree)
        fields["calibration"] = ClassCalibration(**stored | {"rule": next(rules, None)})
    elif stored:
        fields["calibration"] = Calibration.from_header(stored)
    if stored := header.get("backbone"):
        named = Reference(*stored)
        if backbone and backbone.sha256 == named.sha256:
            named = named._replace(name=backbone.name, revision=backbone.revision)
        _, params, fields["backbone"] = pretrained.load(*named)
        tree["params"] = params | tree.get("params", {})
    model = Model(**fields, variables=tree, path=path)
    if header["network"]["name"] is None:
        _require_same_module(model, signature, header["network"]["class"])
    return model
