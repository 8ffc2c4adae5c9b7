"""tensorflow-datasets builders for MNIST and Omniglot that need no TensorFlow."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import tensorflow_datasets as tfds

from fewshot_jax.data.tfds import archives
from fewshot_jax.data.tfds.archives import Archive, Example
from fewshot_jax.errors import FewshotError


def _image(side: int) -> Any:
    return tfds.features.Tensor(shape=(side, side, 1), dtype=np.uint8, encoding="bytes")


@contextlib.contextmanager
def _opened(archive: Archive, manager: Any) -> Iterator[Path]:
    path = archives.locate(archive, Path(manager.download_dir))
    try:
        yield path
    except archives.UNREADABLE as error:
        raise FewshotError(
            f"{path} is damaged ({error}). Replace it with a fresh copy of {archive.url}"
        ) from error


class FewshotMnist(tfds.core.GeneratorBasedBuilder):
    """MNIST, by Yann LeCun, Corinna Cortes and Christopher Burges."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self) -> Any:
        features = {"image": _image(28), "label": tfds.features.ClassLabel(num_classes=10)}
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        splits = {}
        for split, (images_file, labels_file) in archives.MNIST.items():
            with _opened(images_file, dl_manager) as path:
                images = archives.read_idx(path, (images_file.images, 28, 28))
            with _opened(labels_file, dl_manager) as path:
                labels = archives.read_idx(path, (labels_file.images,))
            splits[split] = self._generate_examples(images, labels)
        return splits

    def _generate_examples(self, images: np.ndarray, labels: np.ndarray) -> Iterable[Any]:
        for row, (image, label) in enumerate(zip(images, labels, strict=True)):
            yield row, {"image": image[..., None], "label": int(label)}


class FewshotOmniglot(tfds.core.GeneratorBasedBuilder):
    """Omniglot, by Brenden Lake, Ruslan Salakhutdinov and Joshua Tenenbaum: a config an archive."""

    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS: ClassVar = [tfds.core.BuilderConfig(name=name) for name in archives.OMNIGLOT]

    def _info(self) -> Any:
        text = tfds.features.Text
        features = {
            "image": _image(105),
            "alphabet": text(),
            "character": text(),
            "drawer": np.int64,
        }
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        archive = archives.OMNIGLOT[self.builder_config.name]
        read = archives.read_runs if self.builder_config.name == "runs" else archives.read_alphabets
        with _opened(archive, dl_manager) as path:
            examples = list(read(path))
            if len(examples) != archive.images:
                raise ValueError(f"it holds {len(examples)} images, not {archive.images}")
        return {"train": self._generate_examples(examples)}

    def _generate_examples(self, examples: list[Example]) -> Iterable[Any]:
        return enumerate(examples)
