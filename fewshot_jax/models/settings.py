"""The shape of the convolutional encoder."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fewshot_jax._runtime.settings import Settings, bounded
from fewshot_jax.errors import FewshotError

_MAX_LAYERS, _MAX_CHANNELS, _MAX_KERNEL = 64, 8192, 32


class Convolution(NamedTuple):
    channels: int
    kernel: int
    stride: int
    pool: bool


def _convolution(text: str) -> Convolution:
    match = re.fullmatch(r"([1-9]\d{0,99})x([1-9]\d{0,99})(?:s([1-9]))?(p?)", text)
    if not match:
        raise FewshotError(f"--layers takes entries such as 32x3, 32x3p or 32x5s2, not {text!r}.")
    if int(match[1]) > _MAX_CHANNELS or int(match[2]) > _MAX_KERNEL:
        raise FewshotError(
            f"--layers takes at most {_MAX_CHANNELS:,} channels and kernels of {_MAX_KERNEL}, "
            f"not {text}."
        )
    return Convolution(int(match[1]), int(match[2]), int(match[3] or 1), bool(match[4]))


@dataclass(frozen=True)
class Architecture(Settings):
    """The encoder."""

    layers: tuple[str, ...]
    """Convolutions as CHANNELSxKERNEL; add s2 for stride 2, and p to pool: 32x5s2 64x3p."""
    features: int = bounded(128, 1, 65_536)
    """Width of the embedding."""
    hidden: int = bounded(0, 0, 65_536)
    """Width of a dense layer before the embedding; 0 for none."""
    padding: Literal["same", "valid"] = "same"
    """Padding of the convolutions."""
    batch_norm: bool = True
    """Batch norm before each ReLU."""
    dropout: float = bounded(0.0, 0, 0.99)
    """Dropout after the convolutions."""
    output: Literal["linear", "norm", "sigmoid", "norm-sigmoid"] = "linear"
    """What follows the last dense layer; norm is batch norm."""
    initializer: Literal["glorot", "small-output", "he", "koch"] = "glorot"
    """Initial weights."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.layers) > _MAX_LAYERS:
            raise FewshotError(f"--layers takes at most {_MAX_LAYERS}, not {len(self.layers)}.")
        self.convolutions  # noqa: B018  (parsing checks them)

    @property
    def convolutions(self) -> list[Convolution]:
        return [_convolution(text) for text in self.layers]
