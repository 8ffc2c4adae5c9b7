"""Telling photographs from drawings."""

from typing import Literal

import numpy as np
from PIL import Image

from fewshot_jax.data.images import ink

Look = Literal["drawing", "graphic", "photograph"]


def is_photograph(grey: np.ndarray) -> bool:
    """Whether this is surely no ink on paper: it has many tones, and they fill whole areas."""
    step = max(min(grey.shape) // 48, 1)
    counts = np.bincount(grey[::step, ::step].ravel() >> 3, minlength=32)
    if np.sort(counts)[-3:].sum() > 0.93 * counts.sum() or min(grey.shape) < 20:
        return False
    small = Image.fromarray(grey)
    small.thumbnail((160, 160))
    return ink.fills_areas(np.asarray(small))


def look(grey: np.ndarray) -> Look:
    if is_photograph(grey):
        return "photograph"
    return "drawing" if ink.is_line_drawing(grey) else "graphic"
