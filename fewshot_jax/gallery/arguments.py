"""Checking the vectors and labels that a caller gives a gallery."""

from numbers import Real
from typing import Any

import numpy as np

from fewshot_jax.data.images.folders import normal_name
from fewshot_jax.errors import FewshotError
from fewshot_jax.gallery.examples import Label
from fewshot_jax.open_set.class_scores import chunks


def unit_vectors(given: Any, width: int | None) -> np.ndarray:
    """A float32 copy, (n, width), with rows of unit length. One vector alone is one row."""
    try:
        x = np.atleast_2d(np.asarray(given))
    except (TypeError, ValueError, RuntimeError) as error:
        raise FewshotError(f"The vectors cannot be made into one NumPy array: {error}") from error
    if not np.can_cast(x.dtype, np.float64):
        raise FewshotError(f"This gallery takes vectors of real numbers, not {x.dtype}.")
    x = x.reshape(0, width) if width and not x.size else x
    if x.ndim != 2 or x.shape[1] != (width or x.shape[1]) or x.shape[1] < 2:
        raise FewshotError(f"The vectors have shape {x.shape}, not (n, {width or 'width ≥ 2'}).")
    units = np.empty(x.shape, np.float32)
    for chunk in chunks(len(x), 8 * x.shape[1]):
        part = x[chunk].astype(np.float64)
        lengths = np.sqrt(np.vecdot(part, part))
        if len(bad := np.flatnonzero(~np.isfinite(lengths) | (lengths == 0))):
            cause = "is all zeros" if lengths[bad[0]] == 0 else "holds NaN or infinity"
            raise FewshotError(f"Vector {chunk.start + bad[0]} {cause}.")
        units[chunk] = part / lengths[:, None]
    return units


def checked_label(label: Any) -> Label:
    label = label.item() if getattr(label, "shape", None) == () else label
    if isinstance(label, str) and label:
        return normal_name(label)
    if isinstance(label, Real) and label % 1 == 0:
        return int(label)  # type: ignore[call-overload]
    raise FewshotError(f"A class needs a name or a whole number, not {label!r}.")


def checked_labels(rows: np.ndarray, labels: Any) -> list[Label]:
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    if isinstance(labels, str) or np.shape(labels) != (len(rows),):
        raise FewshotError(
            f"There are {len(rows):,} examples, and labels of shape {np.shape(labels)}."
        )
    return [checked_label(label) for label in labels]
