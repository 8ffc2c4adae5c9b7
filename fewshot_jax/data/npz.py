"""Reading a data set from an `.npz`."""

import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from fewshot_jax.data import images
from fewshot_jax.data.images.folders import split_named
from fewshot_jax.errors import FewshotError

_PAIRS = (("images", "labels"), ("x", "y"))
Splits = dict[str, tuple[np.ndarray, np.ndarray]]


def _image_arrays(names: Iterable[str]) -> list[tuple[str, str, str | None]]:
    """Arrays named like `images`, `x_train` or `testX`, as (split, name, name of its labels)."""
    spelled = {name.lower(): name for name in names}
    found = []
    for pixels, labels in _PAIRS:
        for name in sorted(spelled, key=len, reverse=True):
            before, word, after = name.partition(pixels)
            rest = (before + after).strip("_-. ")
            if word and (split := split_named(rest) if rest else "train"):
                found.append((split, spelled[name], spelled.get(before + labels + after)))
    return found


def _splits(arrays: Mapping[str, np.ndarray], may_lack_labels: bool) -> tuple[Splits, str]:
    candidates = _image_arrays(arrays)
    splits: Splits = {}
    for split, pixels, labels in candidates:
        if labels and split not in splits:
            splits[split] = arrays[pixels], arrays[labels]
    if "train" in splits:
        return splits, ""
    names = list(arrays)
    unlabelled = names if len(names) == 1 else [x for split, x, _ in candidates if split == "train"]
    if not may_lack_labels or not unlabelled or "labels" in names:
        raise ValueError(f"it holds {names}, without {sorted({'images', 'labels'} - set(names))}")
    why = "it has no array `labels`"
    if others := [name for name in names if name != unlabelled[0]]:
        why += f", and {others} are not read"
    train = arrays[unlabelled[0]]
    return {"train": (train, np.zeros(train.shape[:1], int))}, why


def _checked(path: Path, pixels: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if pixels.ndim < 3 or not pixels.size or labels.shape != pixels.shape[:1]:
        raise FewshotError(
            f"{path} has images of shape {pixels.shape} and labels of shape {labels.shape}; "
            "they must be (n, height, width[, channels]) and (n,)."
        )
    if pixels.dtype.kind not in "biuf" or not np.isfinite([pixels.min(), pixels.max()]).all():
        raise FewshotError(f"{path}: the images must be finite numbers, such as from 0 to 1.")
    if labels.dtype.kind == "f":
        if not np.isfinite(labels).all() or (labels % 1).any():
            raise FewshotError(f"{path}: `labels` must be whole numbers or text.")
        labels = labels.astype(int)
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "replace")
    return np.asarray(images.as_sequence(pixels)), labels


def read(path: Path, may_lack_labels: bool = False) -> tuple[Splits, str]:
    """Images and labels by split; and, if the file has no labels and all are 0, why."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            splits, why = _splits(arrays, may_lack_labels)
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise FewshotError(
            f"{path} is not an .npz of plain arrays `images` and `labels`, or `x_train` and "
            f"`y_train`: {error}"
        ) from error
    return {split: _checked(path, *pair) for split, pair in splits.items()}, why
