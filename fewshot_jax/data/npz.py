"""Reading a data set from an `.npz`."""

import re
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fewshot_jax.data import images
from fewshot_jax.data.images.folders import split_named
from fewshot_jax.errors import FewshotError

_PAIRS = (("images", "labels"), ("x", "y"))
Splits = dict[str, tuple[np.ndarray, np.ndarray]]


def _keys(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Each split's arrays, under names such as `images`, `x_train`, `testX` or `val_labels`."""
    spelled = {name.lower(): name for name in names}
    found: dict[str, tuple[str, str]] = {}
    for pixels, labels in _PAIRS:
        for name in sorted(spelled, key=len, reverse=True):
            if not (match := re.fullmatch(rf"(.*?){pixels}(.*)", name)):
                continue
            rest, partner = (match[1] + match[2]).strip("_-. "), match[1] + labels + match[2]
            if partner in spelled and (split := split_named(rest) if rest else "train"):
                found.setdefault(split, (spelled[name], spelled[partner]))
    return found


def _lone_images(names: Iterable[str]) -> str | None:
    """The array of training images in a file without labels."""
    names = list(names)
    found = _keys([*names, *(re.sub("(?i)images", "labels", name) for name in names)])
    found = found or _keys([*names, *(re.sub("(?i)x", "y", name) for name in names)])
    return found["train"][0] if "train" in found else names[0] if len(names) == 1 else None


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
    """Images and labels, by split. Where the labels are only zeros, also why."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            if "train" in (keys := _keys(arrays)):
                splits, why = {split: (arrays[x], arrays[y]) for split, (x, y) in keys.items()}, ""
            elif may_lack_labels and "labels" not in arrays and (name := _lone_images(arrays)):
                pixels, others = arrays[name], [each for each in arrays if each != name]
                splits = {"train": (pixels, np.zeros(pixels.shape[:1], int))}
                why = "it has no array `labels`" + f", and {others} are not read" * bool(others)
            else:
                missing = sorted({"images", "labels"} - set(arrays))
                raise ValueError(f"it holds {list(arrays)}, without {missing}")
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise FewshotError(
            f"{path} is not an .npz of plain arrays `images` and `labels`, or `x_train` and "
            f"`y_train`: {error}"
        ) from error
    return {split: _checked(path, *pair) for split, pair in splits.items()}, why
