"""A tfds data set of random images of MNIST's shape, at MNIST's size and ten times that."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import tensorflow_datasets as tfds

from fewshot_jax.data.tfds.builders import FewshotMnist


class FewshotNoise(FewshotMnist):
    """Random pixels, for timing."""

    BUILDER_CONFIGS: ClassVar = [tfds.core.BuilderConfig(name=f"n{n}") for n in (60_000, 600_000)]

    def _split_generators(self, dl_manager: Any) -> dict[str, Iterable[Any]]:
        count = int(self.builder_config.name[1:])
        images = np.random.default_rng(0).integers(0, 256, (count, 28, 28), np.uint8)
        return {"train": self._generate_examples(images, np.arange(count) % 10)}
