"""Trained models: what they do, and their file."""

import os
import re
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from fewshot_jax import mcr, storage
from fewshot_jax.calibration import DEFAULT_FALSE_ACCEPT_RATE, Calibration, from_header, log_softmax
from fewshot_jax.data import images as image_io
from fewshot_jax.data.dataset import Images
from fewshot_jax.errors import FewshotError
from fewshot_jax.evaluation import confidence
from fewshot_jax.evaluation.strangers import Neighbourhoods
from fewshot_jax.models import inference
from fewshot_jax.settings import Architecture, Preprocessing

SHIPPED = Path(__file__).resolve().with_name("omniglot.safetensors")
FILE_NAME = "model.safetensors"
_EXPORT_SUFFIXES = ("", ".jax", ".jaxexport", ".export", ".exported", ".bin")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Model:
    """An encoder with its preprocessing, and the classes that it was trained on."""

    architecture: Architecture
    preprocessing: Preprocessing
    class_names: tuple[str, ...]
    variables: dict[str, Any]
    head: str
    head_arrays: dict[str, np.ndarray]
    views: int = 1
    training: dict[str, Any] = field(default_factory=dict)
    path: Path | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}, {self.head} head>"

    @property
    def name(self) -> str:
        return "the shipped encoder" if self.path == SHIPPED else str(self.path or "(not saved)")

    @property
    def has_numbered_classes(self) -> bool:
        return all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in self.class_names)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for models that embed and score alike, whatever their calibration."""
        spec = [asdict(self.architecture), asdict(self.preprocessing), self.head, self.views]
        return storage.digest(spec, self._arrays())

    @cached_property
    def _weights_on(self) -> Any:
        weights = inference.with_ready_kernels(self.variables), self.head_arrays.get("whitening")
        return cache(lambda device: jax.device_put(weights, device))

    def _embed_batch(self, weights: Any, images: Any) -> jax.Array:
        spec = self.architecture, self.views, self.head == "cosine"
        return inference.embed_batch(*spec, weights, images)

    def _embed(self, read: Any, count: int) -> np.ndarray:
        def embed(device: Any, images: np.ndarray) -> jax.Array:
            return self._embed_batch(self._weights_on(device), images)

        sizes = inference.batch_sizes(self.preprocessing.size, self.views)
        width = self.views * self.architecture.features
        return inference.in_batches(embed, read, count, sizes, width)

    def embed(self, images: Any) -> np.ndarray:
        """(n, width) embeddings of a uint8 array (n, h, w[, c]), or of paths or Pillow images."""
        items = image_io.as_sequence(images)
        numbers = range(len(items))
        return self._embed(
            lambda part: image_io.prepare(items[part], self.preprocessing, numbers[part]),
            len(items),
        )

    def embed_readable(self, images: Any) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
        """Embeddings, prepared images, and the cause for each unusable image, by its void row."""
        items, style = image_io.as_sequence(images), self.preprocessing
        prepared = np.zeros((len(items), style.size, style.size, style.channels), np.uint8)
        problems = {}

        def read(part: slice) -> np.ndarray:
            for index in range(len(items))[part]:
                try:
                    prepared[index] = image_io.prepare([items[index]], style, [index])[0]
                except FewshotError as error:
                    problems[index] = str(error)
            return prepared[part]

        return self._embed(read, len(items)), prepared, problems

    def embed_prepared(self, images: Images) -> np.ndarray:
        """`embed` for images that `prepare` has already been applied to."""
        return self._embed(images.__getitem__, len(images))

    def prepare(self, images: Any) -> np.ndarray:
        """The images as the encoder sees them: uint8 (n, size, size, channels)."""
        return image_io.prepare(images, self.preprocessing)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write `embed_prepared`, for any batch size, as a `jax.export` file with its weights."""
        if (suffix := Path(path).suffix).lower() not in _EXPORT_SUFFIXES:
            raise FewshotError(
                f"An export is a jax.export file, not {suffix}: name it {Path(path).stem}.jax."
            )
        size, channels = self.preprocessing.size, self.preprocessing.channels
        shape = (*jax.export.symbolic_shape("n"), size, size, channels)
        weights = self.variables, self.head_arrays.get("whitening")
        exporter = jax.export.export(
            jax.jit(partial(self._embed_batch, weights)), platforms=("cpu", "cuda", "tpu")
        )
        exported = exporter(jax.ShapeDtypeStruct(shape, np.uint8))
        storage.write_atomically(Path(path), bytes(exported.serialize()))

    def _arrays(self) -> dict[str, np.ndarray]:
        tree = traverse_util.flatten_dict({**self.variables, "head": self.head_arrays}, sep="/")
        return {name: np.asarray(array) for name, array in tree.items()}

    def _own_header(self) -> dict[str, Any]:
        raise NotImplementedError

    def to_parts(self) -> tuple[dict[str, Any], storage.Arrays]:
        """The file's header and arrays."""
        header = {
            "architecture": asdict(self.architecture),
            "preprocessing": asdict(self.preprocessing),
            "class_names": self.class_names,
            "head": self.head,
            "views": self.views,
            "training": self.training,
        }
        return header | self._own_header(), self._arrays()

    def save(self, path: str | os.PathLike[str]) -> None:
        storage.save(Path(path), "model", *self.to_parts())


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class OneShotModel(Model):
    """Says how alike two images are. Its head is "cosine", "l1" or "l2"."""

    calibration: Calibration | None = None

    def compare(self, queries: np.ndarray, support: np.ndarray) -> np.ndarray:
        """Scores (e, n, m) between embeddings (e, n, width) and (e, m, width), for e episodes."""
        if self.head == "cosine":  # The embeddings have unit length already.
            return queries @ support.mT
        return np.asarray(inference.compare_episodes(self.head, self.head_arrays, queries, support))

    def scores(self, queries: Any, support: Any) -> np.ndarray:
        """(queries, support) scores between two sets of images; higher is more alike."""
        return self.compare(self.embed(queries)[None], self.embed(support)[None])[0]

    def _own_header(self) -> dict[str, Any]:
        return {"calibration": self.calibration and asdict(self.calibration)}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Classifier(Model):
    """Names one of `class_names`. Its head is "hscore" or "logloss"."""

    sharpness: float | None = None
    neighbourhoods: Neighbourhoods | None = None
    # Format 1 has neither of those, and calls an image known from this probability on.
    known_threshold: float = 0.0

    def class_scores(self, features: np.ndarray) -> np.ndarray:
        """(n, classes) before calibration: logits, or the paper's posterior made like them."""
        if self.head == "hscore":
            posterior = mcr.posterior(features, mcr.LabelModel(**self.head_arrays))
            # A logarithm for what is well above chance, which also takes negative entries.
            return np.arcsinh(np.float64(posterior) * len(self.class_names))
        return features @ self.head_arrays["table"].T + self.head_arrays["bias"]

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        """(n, classes) distributions from embeddings."""
        if self.sharpness is not None:
            return confidence.probabilities(self.class_scores(features), self.sharpness)
        if self.head == "hscore":
            return mcr.probabilities(features, mcr.LabelModel(**self.head_arrays))
        return np.exp(log_softmax(self.class_scores(features)))

    def known(self, features: np.ndarray, false_accept_rate: float | None = None) -> np.ndarray:
        """For each embedding, whether it is of a trained class. The rate is 0.05 by default."""
        if self.neighbourhoods is None:
            if false_accept_rate is not None:
                raise FewshotError(
                    f"{self.name} has format 1, which knows no false-accept rate. Train it again."
                )
            second, best = np.sort(self.probabilities(features))[:, -2:].T
            return (best >= self.known_threshold) & (best > second)
        rate = DEFAULT_FALSE_ACCEPT_RATE if false_accept_rate is None else false_accept_rate
        return self.neighbourhoods.known(features, self.class_scores(features).argmax(1), rate)

    def predict_proba(self, images: Any) -> np.ndarray:
        """(n, classes) distributions, with columns in the order of `class_names`."""
        return self.probabilities(self.embed(images))

    def predict(self, images: Any) -> np.ndarray:
        """The best class of each image: a number if the classes are numbers, or else its name."""
        names = np.array(self.class_names)
        return (names.astype(int) if self.has_numbered_classes else names)[
            self.predict_proba(images).argmax(1)
        ]

    def _own_header(self) -> dict[str, Any]:
        return {"sharpness": self.sharpness, "known_threshold": self.known_threshold}

    def to_parts(self) -> tuple[dict[str, Any], storage.Arrays]:
        header, arrays = super().to_parts()
        own = self.neighbourhoods._asdict() if self.neighbourhoods else {}
        return header, arrays | {f"neighbourhoods/{name}": array for name, array in own.items()}


def load_model(path: str | os.PathLike[str] | None = None) -> Any:
    """A `OneShotModel` or `Classifier` from a file or run folder; by default the shipped one."""
    file = SHIPPED if path is None else Path(path)
    file = (file / FILE_NAME if file.is_dir() else file).resolve()
    return from_parts(*storage.load(file, "model"), file)


def from_parts(header: dict[str, Any], arrays: storage.Arrays, path: Path | None) -> Any:
    tree = traverse_util.unflatten_dict(arrays, sep="/")
    architecture = header["architecture"]
    header = header | {
        "architecture": Architecture(**architecture | {"layers": tuple(architecture["layers"])}),
        "preprocessing": Preprocessing(**header["preprocessing"]),
        "class_names": tuple(header["class_names"]),
        "head_arrays": tree.pop("head", {}),
        "variables": tree,
        "path": path,
    }
    if "known_threshold" in header:
        arrays = tree.pop("neighbourhoods", None)
        return Classifier(**header, neighbourhoods=Neighbourhoods(**arrays) if arrays else None)
    calibration = header.pop("calibration")
    return OneShotModel(**header, calibration=calibration and from_header(calibration))


def load_oneshot_model(model: Model | str | os.PathLike[str] | None) -> OneShotModel:
    model = model if isinstance(model, Model) else load_model(model)
    if not isinstance(model, OneShotModel):
        raise FewshotError(
            f"{model.name} is a classifier. This needs a one-shot model, from `train-siamese`."
        )
    return model
