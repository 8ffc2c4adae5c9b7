"""Telling drawings, which the encoder of ink reads, from all other images."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from PIL import Image

from fewshot_jax.data.images import ink
from fewshot_jax.errors import FewshotError

Look = Literal["drawing", "graphic", "photograph", "blank"]
# About one in 100 of MNIST's digits does not look drawn, and as many photographs do.
_SHARE_OF_DRAWINGS = 0.8
_COLOURFUL = 24  # grey levels between channels


def is_photograph(grey: np.ndarray) -> bool:
    """Whether this is surely no ink on paper: it has many tones, and they fill whole areas."""
    step = max(min(grey.shape) // 48, 1)
    counts = np.bincount(grey[::step, ::step].ravel() >> 3, minlength=32)
    if np.sort(counts)[-3:].sum() > 0.93 * counts.sum() or min(grey.shape) < 20:
        return False
    small = Image.fromarray(grey)
    small.thumbnail((160, 160))
    return ink.fills_areas(np.asarray(small))


def has_colour(image: Image.Image) -> bool:
    return image.mode != "L" and bool(np.ptp(np.asarray(image), axis=2).max() > _COLOURFUL)


def look(image: Image.Image) -> Look:
    """A "graphic" is a logo, a filled shape, a plain colour, or a thing on a plain backdrop."""
    if is_photograph(grey := ink.in_grey(image)):
        return "photograph"
    try:
        return "drawing" if ink.is_pen_drawn(grey) else "graphic"
    except FewshotError:
        return "graphic" if has_colour(image.resize((1, 1))) else "blank"


def are_drawings(looks: Sequence[Look]) -> bool:
    """Whether a set of images is ink. Blank ones have no say."""
    return looks.count("drawing") >= _SHARE_OF_DRAWINGS * (len(looks) - looks.count("blank"))
