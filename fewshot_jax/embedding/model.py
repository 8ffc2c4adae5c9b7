"""What every trained model of images has: a network, its preprocessing, and its file."""

import os
import re
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from fewshot_jax._runtime import storage
from fewshot_jax.data import images as image_io
from fewshot_jax.data.dataset import Images
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.embedding import batches, exporting
from fewshot_jax.embedding.pretrained import Reference
from fewshot_jax.errors import FewshotError
from fewshot_jax.models import networks

SHIPPED = Path(__file__).resolve().with_name("omniglot.safetensors")
FILE_NAME = "model.safetensors"


class Read(NamedTuple):
    embeddings: np.ndarray
    prepared: np.ndarray
    problems: dict[int, str]  # the cause for each unusable image, whose rows are void
    photographs: np.ndarray  # which are photographs, shown to a model of ink


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Model:
    """An encoder with its preprocessing, and the classes that it was trained on."""

    network: Any  # a kind that `models.networks` can name
    preprocessing: Preprocessing
    class_names: tuple[str, ...]
    variables: dict[str, Any]
    head: str
    head_arrays: dict[str, np.ndarray]
    views: int = 1
    training: dict[str, Any] = field(default_factory=dict)
    backbone: Reference | None = None  # the pretrained weights, which its file does not repeat
    path: Path | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}, {self.head} head>"

    @property
    def name(self) -> str:
        unsaved = self.backbone.name if self.backbone else "(not saved)"
        return "the shipped encoder" if self.path == SHIPPED else str(self.path or unsaved)

    @property
    def has_numbered_classes(self) -> bool:
        return all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in self.class_names)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for models that embed and score alike, whatever their calibration."""
        network = networks.describe(
            self.network.clone(precision="float32") if self.backbone else self.network
        )
        spec = [network, asdict(self.preprocessing), self.head, self.views]
        return storage.digest([spec, self.backbone and self.backbone.sha256], self._arrays())

    @cached_property
    def weights_on(self) -> Any:
        variables = getattr(self.network, "for_inference", dict)(self.variables)
        return batches.on_each_device((variables, self.head_arrays.get("whitening")))

    def _embed(self, read: Any, count: int) -> np.ndarray:
        def embed(device: Any, images: np.ndarray) -> jax.Array:
            spec = self.network, self.views, self.head == "cosine"
            return batches.embed_batch(*spec, self.weights_on(device), images)

        sizes = batches.batch_sizes(self.preprocessing.size, self.views)
        return batches.in_batches(embed, read, count, sizes)

    def embed(self, images: Any) -> np.ndarray:
        """(n, width) embeddings of a uint8 array (n, h, w[, c]), or of paths or Pillow images."""
        items = image_io.as_sequence(images)
        numbers, style = range(len(items)), self.preprocessing
        if isinstance(items, np.ndarray) or not items:
            return self._embed(
                lambda part: image_io.prepare(items[part], style, numbers[part]), len(items)
            )
        image_io.require_scale(items, style.white)
        prepared = image_io.each_prepared(items, style)

        def read(part: slice) -> np.ndarray:
            return np.stack([next(prepared) for _ in numbers[part]])

        return self._embed(read, len(items))

    def embed_readable(self, images: Any) -> Read:
        """`embed` that goes on past images which it cannot use."""
        items, style = image_io.as_sequence(images), self.preprocessing
        image_io.require_scale(items, style.white)
        prepared = np.zeros((len(items), style.size, style.size, style.channels), np.uint8)
        problems, photographs = {}, np.zeros(len(items), bool)
        work = partial(image_io.prepare_and_judge, style)
        results = image_io.attempts(work, items, threads=style.framing == "photo")

        def read(part: slice) -> np.ndarray:
            for index in range(len(items))[part]:
                if isinstance(result := next(results), FewshotError):
                    problems[index] = str(result)
                else:
                    prepared[index], photographs[index] = result
            return prepared[part]

        return Read(self._embed(read, len(items)), prepared, problems, photographs)

    def embed_prepared(self, images: Images) -> np.ndarray:
        """`embed` for images that `prepare` has already been applied to."""
        return self._embed(images.__getitem__, len(images))

    def prepare(self, images: Any) -> np.ndarray:
        """The images as the encoder sees them: uint8 (n, size, size, channels)."""
        return image_io.prepare(images, self.preprocessing)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the encoder with its weights as a `jax.export` file, for any batch size."""
        exporting.write(path, exporting.of_images(self))

    def _arrays(self) -> dict[str, np.ndarray]:
        tree = traverse_util.flatten_dict({**self.variables, "head": self.head_arrays}, sep="/")
        own = ("head/", "params/tuned") if self.backbone else ""
        return {name: np.asarray(array) for name, array in tree.items() if name.startswith(own)}

    def _own_header(self) -> dict[str, Any]:
        raise NotImplementedError

    def to_parts(self) -> tuple[dict[str, Any], storage.Arrays]:
        """The file's header and arrays."""
        header = {
            "network": networks.describe(self.network),
            "preprocessing": asdict(self.preprocessing),
            "class_names": self.class_names,
            "head": self.head,
            "views": self.views,
            "backbone": self.backbone,
            "training": self.training,
        }
        return header | self._own_header(), self._arrays()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the one file that `load_model` opens."""
        storage.save(Path(path), "model", *self.to_parts())
