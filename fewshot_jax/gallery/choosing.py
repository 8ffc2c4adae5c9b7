"""Whether a gallery's examples need the pretrained backbone, or the encoder of drawings will do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from fewshot_jax._runtime.arrays import unit_rows
from fewshot_jax.data import images
from fewshot_jax.data.images import kinds
from fewshot_jax.embedding.answers import Label
from fewshot_jax.errors import FewshotError
from fewshot_jax.open_set.class_scores import Layout

_KEPT_FILE_BYTES, _KEPT_SIDE = 1 << 18, 256
_JUDGED, _COMPARED, _COMPARED_A_CLASS = 100, 240, 4  # at most so many examples
# Fewer photographs than this among drawings are strays, which the user is asked about.
_STRAY_SHARE = 0.02
_SAME_SHAPE = 0.75  # Redrawn ink above this cosine may well be one class.
_COLOUR_GAP = 50  # in levels of 255


@dataclass(frozen=True, eq=False)
class Original:
    """An example as it was given, for as long as the choice of encoder may change."""

    label: Label
    origin: tuple[str, bytes]
    image: Any

    def copied(self) -> Self:
        """With its own copy of the image, since the caller may reuse the file or the array."""
        if images.is_path(self.image) and Path(self.image).stat().st_size < _KEPT_FILE_BYTES:
            return replace(self, image=Path(self.image).read_bytes())
        return replace(self, image=images.decode(self.image, _KEPT_SIDE, drawing=True).copy())

    @cached_property
    def look(self) -> kinds.Look:
        """One that cannot be read has no say. Enrolling it will name the cause."""
        try:
            return kinds.look(images.decode(self.image, drawing=True))
        except FewshotError:
            return "blank"

    @cached_property
    def tints(self) -> np.ndarray:
        """How far the ink's colour, and the paper's, lie from grey."""
        if self.look == "blank":
            return np.zeros(6)
        pixels = np.asarray(images.decode(self.image, 64).convert("RGB"), np.float32).reshape(-1, 3)
        paper = np.median(pixels, 0)
        weights = np.abs(pixels - paper).max(1) ** 2 + 1e-6
        both = np.stack([weights @ pixels / weights.sum(), paper])
        return (both - both.mean(1, keepdims=True)).ravel()


def _differ_only_in_colour(originals: Sequence[Original], ink_model: Any) -> bool:
    """Whether two classes have one shape, and colours that their own examples do not span."""
    classes = np.unique([str(each.label) for each in originals], return_inverse=True)[1]
    layout = Layout(classes)
    rows = layout.order[layout.places[layout.order] < _COMPARED_A_CLASS][:_COMPARED]
    classes, tints = classes[rows], np.stack([originals[row].tints for row in rows])
    averaging = np.eye(classes.max() + 1)[classes].T / np.bincount(classes)[:, None]
    means = averaging @ tints
    spreads = averaging @ np.linalg.norm(tints - means[classes], axis=1)
    gaps = np.linalg.norm(means[:, None] - means, axis=2) - 2 * (spreads[:, None] + spreads)
    if not (gaps > _COLOUR_GAP).any():
        return False
    ink = ink_model.embed_readable([originals[row].image for row in rows]).embeddings
    shapes = unit_rows(averaging @ ink)
    return bool(((gaps > _COLOUR_GAP) & (shapes @ shapes.T > _SAME_SHAPE)).any())


def why_backbone(originals: Sequence[Original], ink_model: Any) -> str:
    """Why these examples need the backbone; empty if they are drawings that `ink_model` suits."""
    sample = np.linspace(0, len(originals) - 1, min(len(originals), _JUDGED), dtype=int)
    looks, photographs = list[kinds.Look](), 0
    for row in sample:
        looks.append(originals[row].look)
        photographs += looks[-1] == "photograph"
        if photographs > _STRAY_SHARE * len(sample):
            return "these are photographs" if "drawing" not in looks else "some are photographs"
    if not kinds.are_drawings(looks):
        return "these are not line drawings"
    only_colour = _differ_only_in_colour(originals, ink_model)
    return "some classes differ only in colour" if only_colour else ""
