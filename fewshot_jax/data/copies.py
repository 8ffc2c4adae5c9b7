"""Telling which images are copies of one another, by a 64-bit identity of their pixels."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from fewshot_jax._runtime.terminal import log
from fewshot_jax.data import images
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.data.images import decoding

_LARGE_JPEG = 128 * 128
_MAX_NAMED = 10


def identity(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def _decoded(path: Path) -> tuple[int, int, bool]:
    """The pixel count, the identity of the pixels, and True for having decoded them."""
    image = decoding.read(path)
    if image.mode == "RGB":
        red, green, blue = (band.tobytes() for band in image.split())
        content = red if red == green == blue else red + green + blue
    else:
        content = image.tobytes() if image.mode == "L" else np.asarray(image, np.float32).tobytes()
    return image.width * image.height, identity(b"%d " % image.width + content), True


def _undecoded_if_large_jpeg(path: Path) -> tuple[int, int, bool]:
    """As `_decoded`, but a large JPEG is identified by its compressed pixels, which is faster."""
    jpeg = decoding.jpeg_scans(path)
    return (jpeg[0], identity(jpeg[1]), False) if jpeg and jpeg[0] > _LARGE_JPEG else _decoded(path)


def _columns(read: Callable[[Path], tuple[int, int, bool]], paths: Sequence[Path]) -> np.ndarray:
    found = images.unless_failed(images.attempts(read, paths, threads=False))
    return np.fromiter(found, (np.int64, 3)).T


def of_files(paths: Sequence[Path]) -> np.ndarray:
    """Equal for equal pixels, whatever the format and the metadata."""
    areas, identities, decoded = _columns(_undecoded_if_large_jpeg, paths)
    # A photograph is worth decoding in full only if a file of another format could be its copy.
    doubtful = np.flatnonzero((decoded == 0) & np.isin(areas, areas[decoded == 1]))
    identities[doubtful] = _columns(_decoded, [paths[row] for row in doubtful.tolist()])[1]
    return identities


def of_splits(splits: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The identities in each split, which is an array of pixels or of paths."""
    if splits[0].dtype != object:
        return [np.fromiter((identity(x.tobytes()) for x in split), np.int64) for split in splits]
    ends = np.cumsum([len(split) for split in splits])
    return np.split(of_files(list(np.concatenate(splits))), ends[:-1])


def warn_of_conflicting_labels(
    splits: dict[str, Dataset], describe: Callable[[str, int], object]
) -> None:
    """Name each image that is filed under two classes, within a split or across them.

    Each split's `images` are the row numbers that `describe` takes.
    """
    every = np.concatenate([np.asarray(data.identities) for data in splits.values()])
    values, counts = np.unique(every, return_counts=True)
    filed: dict[int, dict[str, tuple[str, int]]] = {}
    for split, data in sorted(splits.items(), key=lambda each: each[0] != "train"):
        assert data.identities is not None
        rows = np.asarray(data.images)
        for row in np.flatnonzero(np.isin(data.identities, values[counts > 1])):
            classes = filed.setdefault(data.identities[row], {})
            classes.setdefault(data.class_names[data.labels[row]], (split, int(rows[row])))
    clashes = [list(classes.items()) for classes in filed.values() if len(classes) > 1]
    for (first, here), (second, there), *_ in clashes[:_MAX_NAMED]:
        log.warning(
            f"Warning: one image is filed under both {first} ({describe(*here)}) and {second} "
            f"({describe(*there)})."
        )
    if len(clashes) > _MAX_NAMED:
        log.warning(f"{len(clashes) - _MAX_NAMED:,} more images are filed under two classes.")
