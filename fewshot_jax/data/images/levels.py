"""Finding which stored value is white, and scaling images by it to 8 bits."""

from collections.abc import Iterable

import numpy as np

from fewshot_jax.errors import FewshotError

FEW_LEVELS = 16  # Masks and counts reach no higher; as grey levels of 255 they would be black.
_OVERSHOOT = 0.25  # Resampling and noise carry floats this far past black and white.
_STRAY_SHARE = 0.001  # This share of the values may lie further out, as hot pixels do.
_USUAL_FLOAT_WHITES = (1, 255)


def white_of(images: Iterable[np.ndarray], name: str) -> float | None:
    """One white for all these images of a data set. None for ordinary 8-bit ones."""
    low, peak, peak_of_bytes, lit, floats = 0.0, 0.0, 0.0, 0, False
    beyond = dict.fromkeys(_USUAL_FLOAT_WHITES, 0)
    for values in images:
        if values.dtype == np.uint8:
            peak_of_bytes = max(peak_of_bytes, float(values.max()))
            continue
        if values.dtype.kind == "f":
            values, floats = values[np.isfinite(values)], True
        low, peak = min(low, float(values.min(initial=0))), max(peak, float(values.max(initial=0)))
        lit += int(np.count_nonzero(values))
        for white in beyond:
            beyond[white] += int(np.count_nonzero(values > white * (1 + _OVERSHOOT)))
    if not lit:
        return peak_of_bytes if 0 < peak_of_bytes <= FEW_LEVELS else None
    usual = [
        white
        for white in beyond
        if floats and peak > white / FEW_LEVELS and beyond[white] <= max(_STRAY_SHARE * lit, 1)
    ]
    if usual:
        found = float(usual[0])
    elif peak <= FEW_LEVELS:
        found = peak
    else:
        found = float(max(2 ** int(peak).bit_length() - 1, 255))
    if low < -_OVERSHOOT * found:
        raise FewshotError(
            f"{name} has values from {low:g} to {peak:g}. Black must be 0: "
            "scale them to run from 0 to 1, or from 0 to 255."
        )
    return found


def own_white(values: np.ndarray, drawing: bool) -> float | None:
    """The white of an image that comes with no data set.

    A drawing's brightness says nothing, so it may be stretched; another image's must be kept.
    """
    if values.dtype == np.uint8:
        return 1 if drawing and values.flat[0] <= 1 and values.max() == 1 else None
    if values.dtype.kind == "u" and values.dtype.itemsize == 2 and not drawing:
        return 65535
    peak = float(values[np.isfinite(values)].max(initial=0))
    slack = 1 + _OVERSHOOT if values.dtype.kind == "f" else 1
    runs_to_one = 1 / FEW_LEVELS < peak <= slack
    if drawing and 0 < peak / slack <= FEW_LEVELS and not runs_to_one:
        return peak
    return next((top for top in (1, 255, 4095, 65535) if peak <= top * slack), peak)


def eight_bit(batch: np.ndarray, white: float | None) -> np.ndarray:
    """uint8 images (n, ...). Those that are uint8 already change only if they have few levels."""
    if white is None or (batch.dtype == np.uint8 and not 1 <= white <= FEW_LEVELS):
        return batch
    scale = np.full((len(batch), *[1] * (batch.ndim - 1)), 255 / white, np.float32)
    if batch.dtype == np.uint8:
        scale[batch.max(tuple(range(1, batch.ndim))) > white] = 1
    scaled = np.nan_to_num(np.multiply(batch, scale, dtype=np.float32), copy=False)
    return np.round(scaled.clip(0, 255)).astype(np.uint8)
