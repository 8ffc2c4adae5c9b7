"""The sets of photographs, embedded as a gallery would. Even classes tune, and odd ones report."""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from experiments import dependence
from experiments.gallery_grid import Pool
from experiments.mcr import fashion
from fewshot_jax import load_model
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.images import folders
from fewshot_jax.embedding.model_file import load_encoder
from fewshot_jax.embedding.pretrained import DEFAULT
from fewshot_jax.gallery import reading
from fewshot_jax.open_set.rule import ModelTraits

NAMES = {"grocery": "grocery", "ucmerced": "UC Merced", "fashion": "Fashion-MNIST"}
FEATURES = ("models/vit.py", "models/colours.py", "data/images/photos.py")


def folder(name: str) -> Path:
    return Path(os.environ.get("FEWSHOT_PHOTOS", "photos"), name)


def available() -> bool:
    return (
        folder("grocery").is_dir()
        and folder("ucmerced").is_dir()
        and fashion.DEBIAN_PACKAGE.exists()
    )


@cache
def embedded(name: str) -> dict[str, np.ndarray]:
    path = Path(f"runs/photos/{name}-{dependence.source(*FEATURES)}.npz")
    if not path.exists():
        if name == "fashion":
            images, labels = (each[:600] for each in fashion.read("t10k", 10_000))
            items, asked = list(images), np.zeros(len(images), bool)
        else:
            splits = folders.split_files(folder(name))
            items = [file for files in splits.values() for file, _ in files]
            labels = np.array([label for files in splits.values() for _, label in files])
            asked = np.repeat(
                [split == "test" for split in splits], list(map(len, splits.values()))
            )
        model = load_model(DEFAULT)
        model = replace(model, network=model.network.clone(details=True, precision="fastest"))
        found = reading.examples(
            model, items, list(map(str, range(len(items)))), enrolled={}
        ).columns
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, x=found["embeddings"], views=found["views"], labels=labels, asked=asked)
    return dict(np.load(path))


def pool(name: str, half: int = 1, encoder: ModelTraits | None = None) -> Pool:
    found = embedded(name)
    data = Dataset.named(found["x"], found["labels"])
    classes = np.arange(half, len(data.class_names), 2)
    encoder = ModelTraits.of(load_encoder(DEFAULT)) if encoder is None else encoder
    asked = found["asked"] if found["asked"].any() else None
    return Pool(found["x"], data, [classes], encoder, asked, found["views"])
