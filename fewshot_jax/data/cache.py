"""Preprocessed copies of the built-in data sets, so that later runs start at once."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from fewshot_jax._runtime import storage
from fewshot_jax._runtime.terminal import log
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.errors import FewshotError

# Raise this when preprocessing changes.
_REVISION = 1


def data_folder() -> Path:
    """tfds's own folder, found without the second that importing it takes."""
    return Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()


def cached(name: str, preprocessing: Preprocessing, build: Callable[[], Dataset]) -> Dataset:
    style = "-".join(str(value) for value in preprocessing.flat().values() if value)
    path = data_folder() / "fewshot_arrays" / f"{name}-{style}-r{_REVISION}.safetensors"
    if os.access(path, os.R_OK):
        try:
            header, arrays = storage.load(path, "data cache")
            alphabets = header["alphabets"] and tuple(header["alphabets"])
            return Dataset(class_names=tuple(header["class_names"]), alphabets=alphabets, **arrays)
        except (FewshotError, OSError):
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
