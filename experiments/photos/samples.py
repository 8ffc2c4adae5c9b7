"""The seven sets of photographs, and their embeddings, which are kept under `runs/`."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from experiments import dependence
from fewshot_jax._runtime import backend
from fewshot_jax.data.images import folders
from fewshot_jax.embedding.model import Model
from fewshot_jax.embedding.model_file import load_encoder
from fewshot_jax.embedding.pretrained import DEFAULT
from fewshot_jax.gallery import reading
from fewshot_jax.open_set.crops import EXAMPLES_WITH_CROPS

NAMES = {
    "caltech101": "Caltech-101",
    "cifar100": "CIFAR-100",
    "dtd": "textures",
    "grocery": "grocery",
    "gtsrb": "traffic signs",
    "trashnet": "TrashNet",
    "ucmerced": "UC Merced",
}
Arrays = dict[str, np.ndarray]


class Listing(NamedTuple):
    files: list[Path]
    labels: np.ndarray
    asked: np.ndarray  # which are in `test`; a set that has none takes queries from any file


def folder(name: str) -> Path:
    return Path(os.environ.get("FEWSHOT_PHOTOS", "photos"), name)


def available() -> bool:
    return all(folder(name).is_dir() for name in NAMES)


@cache
def listing(name: str) -> Listing:
    splits = folders.split_files(folder(name))
    rows = [(*entry, split == "test") for split, entries in splits.items() for entry in entries]
    files, labels, asked = zip(*rows, strict=True)
    return Listing(list(files), np.array(labels), np.array(asked))


@cache
def encoder(backbone: str = DEFAULT, precision: str | None = None) -> Model:
    """By default in bfloat16, unless the devices would have to emulate that."""
    usual = "float32" if backend.fastest_type() == "float32" else "bfloat16"
    return load_encoder(backbone, precision or usual)


def _with_crops(model: Model, items: list[Any], asked: np.ndarray) -> Arrays:
    # Each image is a class of its own, and so gets crops, unless that class is said to be full.
    full = {str(row): EXAMPLES_WITH_CROPS for row in np.flatnonzero(asked)}
    found = reading.examples(model, items, list(range(len(items))), enrolled=full).columns
    return {"x": found["embeddings"], "crops": found["views"]}


@cache
def behaviour() -> list[float]:
    """A few features of a made-up picture and its crops. They change when features do."""
    pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    found = _with_crops(encoder(), [Image.fromarray(pixels).resize((320, 240))], np.zeros(1, bool))
    return np.concatenate([found["x"], found["crops"][0]])[:, ::150].ravel().tolist()


def kept(name: str, compute: Callable[[], Arrays]) -> Arrays:
    """`compute()`, from a file unless the features have changed since that was written."""
    path = Path("runs/photos", f"{name}.npz")
    if not path.exists() or not dependence.same(np.load(path)["code"].tolist(), behaviour()):
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, allow_pickle=False, code=behaviour(), **compute())
    return {key: array for key, array in np.load(path).items() if key != "code"}


@cache
def embedded(name: str, crops: bool = False) -> Arrays:
    """Every image as a gallery embeds it, in `x`, with `labels`, `asked` and perhaps `crops`."""
    files, labels, asked = listing(name)
    found = (
        kept(f"{name}-crops", lambda: _with_crops(encoder(), files, asked))
        if crops
        else kept(name, lambda: {"x": encoder().embed(files)})
    )
    return found | {"labels": labels, "asked": asked}
