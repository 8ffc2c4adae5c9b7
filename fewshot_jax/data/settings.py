"""How images are prepared and jittered."""

from dataclasses import dataclass
from typing import Literal

from fewshot_jax._runtime.settings import Settings, bounded
from fewshot_jax.errors import FewshotError


@dataclass(frozen=True)
class Preprocessing(Settings):
    """How an image becomes the encoder's input."""

    size: int = bounded(28, 4, 512)
    """Side of the square input, in pixels."""
    channels: Literal[1, 3] = 1
    """1 for grey, 3 for colour."""
    framing: Literal["pixels", "strokes", "digits", "whole", "photo"] = "pixels"
    """pixels and whole resize; photo crops; strokes redraws ink in one pen, digits as MNIST."""
    white: float | None = bounded(None, 1e-30)
    """The stored value that is white, in images that are not 8-bit. Found from the data."""

    @property
    def redraws(self) -> bool:
        return self.framing in ("strokes", "digits")

    @property
    def reads_photographs(self) -> bool:
        return self.framing in ("whole", "photo")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reads_photographs and self.channels != 3:
            raise FewshotError(f"--framing {self.framing} needs --channels 3.")
        if self.redraws and self.channels != 1:
            raise FewshotError(f"--framing {self.framing} is grey: it needs --channels 1.")


@dataclass(frozen=True)
class Augmentation(Settings):
    """Random changes to training images."""

    rotation: float = bounded(0.0, 0, 180)
    """Largest rotation, in degrees."""
    shear: float = bounded(0.0, 0, 0.9)
    """Largest shear along each axis."""
    zoom: float = bounded(0.0, 0, 0.9)
    """Largest relative change of scale along each axis."""
    shift: float = bounded(0.0, 0, 1)
    """Largest shift, as a share of the side."""
    elastic: float = bounded(0.0, 0, 1)
    """Largest smooth local displacement, as a share of the side."""
    tone: float = bounded(0.0, 0, 1)
    """How far black and contrast move. It thins and thickens ink, and tints colour."""
    flip: bool = False
    """Mirror half of the images, keeping their class."""
    chance: float = bounded(1.0, 0, 1)
    """Probability of each affine change."""
