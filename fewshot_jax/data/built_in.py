"""MNIST and Omniglot, preprocessed once and cached, so that later runs need no tfds."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fewshot_jax._runtime import storage
from fewshot_jax._runtime.terminal import log
from fewshot_jax.data import images
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.data.tfds import data_folder
from fewshot_jax.errors import FewshotError

# Raise this when preprocessing changes.
_REVISION = 1


def _cached(name: str, preprocessing: Preprocessing, build: Callable[[], Dataset]) -> Dataset:
    style = "-".join(str(value) for value in preprocessing.flat().values() if value)
    path = data_folder() / "fewshot_arrays" / f"{name}-{style}-r{_REVISION}.safetensors"
    if os.access(path, os.R_OK):
        try:
            header, arrays = storage.load(path, "data cache")
            alphabets = header["alphabets"] and tuple(header["alphabets"])
            return Dataset(class_names=tuple(header["class_names"]), alphabets=alphabets, **arrays)
        except FewshotError, OSError:
            log.warning(f"The data cache {path} cannot be read; building it again.")
    data = build()
    columns = {"images": data.images, "labels": data.labels, "drawers": data.drawers}
    names = {"class_names": data.class_names, "alphabets": data.alphabets}
    with contextlib.suppress(OSError):  # A read-only or full data folder only costs time.
        storage.save(
            path,
            "data cache",
            names,
            {k: v for k, v in columns.items() if v is not None},
            overwrite=True,
        )
    return data


def mnist(split: str, preprocessing: Preprocessing) -> Dataset:
    def build() -> Dataset:
        from fewshot_jax.data.tfds.records import Records

        pixels, labels = zip(*Records("fewshot_mnist").scan(split, "image", "label"), strict=True)
        prepared = images.prepare(np.stack(pixels), preprocessing)
        return Dataset(prepared, np.array(labels, np.int32), tuple(map(str, range(10))))

    return _cached(f"mnist-{split}", preprocessing, build)


def omniglot(background: str, split: str, preprocessing: Preprocessing) -> Dataset:
    """`background` names the archive that is the training split."""
    config = background if split == "train" else split

    def build() -> Dataset:
        from fewshot_jax.data.tfds.records import Records

        pixels, names, drawers = [], [], []
        features = "image", "drawer", "alphabet", "character"
        for image, drawer, *name in Records(f"fewshot_omniglot/{config}").scan("train", *features):
            pixels.append(images.prepare_one(image, preprocessing))
            names.append(b"/".join(name).decode())
            drawers.append(drawer)
        data = Dataset.named(np.stack(pixels), names, drawers=np.array(drawers, np.int32))
        return replace(data, alphabets=tuple(name.split("/")[0] for name in data.class_names))

    return _cached(f"omniglot-{config}", preprocessing, build)
