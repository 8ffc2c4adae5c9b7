"""How a model reads what it is given: images of any form, or arrays like those it trained on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import numpy as np

from fewshot_jax.data import images, rows
from fewshot_jax.data.images import kinds
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.errors import FewshotError


@dataclass(frozen=True)
class ArrayInputs:
    """The arrays that `train` was given."""

    leaves: Any  # their pytree, with each array's "row shape", "type" and "range"

    @classmethod
    def of(cls, sample: Any) -> Self:
        def describe(x: np.ndarray) -> dict[str, Any]:
            span = [float(np.real(x).min()), float(np.real(x).max())]
            return {"row shape": list(x.shape[1:]), "type": x.dtype.name, "range": span}

        return cls(jax.tree.map(describe, sample))

    def map(self, function: Callable[[dict[str, Any]], Any]) -> Any:
        return jax.tree.map(function, self.leaves, is_leaf=_is_leaf)

    def empty(self) -> Any:
        return self.map(lambda leaf: np.empty((0, *leaf["row shape"]), leaf["type"]))

    def noise(self) -> Any:
        """Two rows of fixed noise, in the range of the training inputs."""
        rng = np.random.default_rng(0)

        def draw(leaf: dict[str, Any]) -> np.ndarray:
            shares = rng.random((2, *leaf["row shape"]))
            return np.interp(shares, (0, 1), leaf["range"]).astype(leaf["type"])

        return self.map(draw)

    def checked(self, given: Any) -> Any:
        """Rows of the same ranks. Their lengths may differ, as those of sequences do."""
        given = rows.numeric("inputs", given, arrays=len(jax.tree.leaves(self.empty())))
        now, before = ([x[:1].shape[1:] for x in jax.tree.leaves(t)] for t in (given, self.empty()))
        if list(map(len, now)) != list(map(len, before)):
            raise FewshotError(f"Rows have shapes {now}, and had {before} in training.")
        return given

    @property
    def _row_shape(self) -> list[int]:
        return self.leaves["row shape"] if _is_leaf(self.leaves) else []

    @property
    def _image_shaped(self) -> bool:
        return len(self._row_shape) > 1 and self._row_shape[2:] in ([], [1], [3])

    def are_images(self, given: Any) -> bool:
        """Files are images. So is uint8 where training's pixels ran from 0 to 1."""
        if images.are_files(given):
            return True
        first = given[0] if isinstance(given, list) and given else given
        is_bytes = getattr(first, "dtype", None) == np.uint8 and first.max(initial=0) > 1
        return is_bytes and self._image_shaped and self.leaves["range"][1] <= 1

    def image_shape(self) -> tuple[int, int, int]:
        """Height, width and channels, if training's rows were images on a usual scale."""
        if not self._image_shaped:
            raise FewshotError("This model was not trained on images: give it arrays.")
        low, high = self.leaves["range"]
        if low < 0 or high > 255:
            raise FewshotError(
                f"This model was trained on values from {low:g} to {high:g}, so the scale of an "
                "image file is unknown. Give it arrays, prepared as in training."
            )
        height, width, channels, *_ = *self._row_shape, 1
        return height, width, channels

    def from_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """uint8 images of `image_shape`, in the shape, type and scale of training's rows."""
        scale = np.float32(1 / 255 if self.leaves["range"][1] <= 1 else 1)
        return (pixels.reshape(-1, *self._row_shape) * scale).astype(self.leaves["type"])


def _is_leaf(node: Any) -> bool:
    return isinstance(node, dict) and "row shape" in node


Inputs = Preprocessing | ArrayInputs


def _prepare(inputs: Inputs, check_kind: bool, image: Any) -> tuple[np.ndarray, bool]:
    """The uint8 pixels, and whether a photograph was given to a model of ink."""
    images.require_scale(images.as_sequence([image]), getattr(inputs, "white", None))
    if isinstance(inputs, ArrayInputs):
        return images.resized(image, *inputs.image_shape()), False
    if not (inputs.redraws and check_kind):
        return images.prepare_one(image, inputs), False
    grey = images.decode_ink(image, inputs.white)
    return images.redrawn(grey, inputs), kinds.is_photograph(grey)


class ImageReader:
    """Prepares images a slice at a time, in order, while other cores decode ahead.

    A `lenient` reader goes on past an unusable image, and notes the cause in `problems`.
    With `keep`, it also collects `keep(pixels)` of each image in `pictures`. `show` is told how
    many are left to read.
    """

    def __init__(
        self,
        given: Any,
        inputs: Inputs,
        lenient: bool = False,
        keep: Callable[[np.ndarray], np.ndarray] | None = None,
        show: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.items, self._inputs = images.as_sequence(given, lenient), inputs
        self._lenient, self._keep, self._show = lenient, keep, show
        if isinstance(inputs, ArrayInputs):
            self._shape, white, threads = inputs.image_shape(), None, True
        else:
            self._shape = inputs.size, inputs.size, inputs.channels
            white, threads = inputs.white, not inputs.redraws
        if not lenient or isinstance(self.items, np.ndarray):
            images.require_scale(self.items, white)
        self._results = self._in_order(partial(_prepare, inputs, lenient), threads)
        self.problems: dict[int, str] = {}
        self.photographs = np.zeros(len(self), bool)
        self.pictures: list[np.ndarray] = []

    def _in_order(self, prepare: Callable[[Any], Any], threads: bool) -> Any:
        yield from images.attempts(prepare, self.items, threads)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, part: slice) -> np.ndarray:
        numbers, inputs = range(len(self))[part], self._inputs
        whole_array = isinstance(self.items, np.ndarray) and not self._lenient
        if whole_array and isinstance(inputs, Preprocessing):  # It may need no work at all.
            return images.prepare(self.items[part], inputs, numbers)
        pixels = np.zeros((len(numbers), *self._shape), np.uint8)
        for place, (number, result) in enumerate(zip(numbers, self._results, strict=False)):
            if not isinstance(result, FewshotError):
                pixels[place], self.photographs[number] = result
            elif self._lenient:
                self.problems[number] = str(result)
            else:
                raise result
        self._show(len(self) - numbers.stop)
        if self._keep:
            self.pictures += map(self._keep, pixels)
        return inputs.from_pixels(pixels) if isinstance(inputs, ArrayInputs) else pixels
