"""The one kind of model: a network, its variables, how it reads inputs, and an optional head."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fewshot_jax._runtime import backend, storage
from fewshot_jax._runtime.arrays import namespace, unit_rows
from fewshot_jax.data import images, rows
from fewshot_jax.data.dataset import Images, LazyImages
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.embedding import answers, batches, cache, classifier, exporting, files
from fewshot_jax.embedding.classifier import ClassCalibration
from fewshot_jax.embedding.files import Embedded
from fewshot_jax.embedding.inputs import ArrayInputs, ImageReader, Inputs
from fewshot_jax.embedding.pretrained import Reference
from fewshot_jax.errors import FewshotError
from fewshot_jax.models import modes, networks
from fewshot_jax.models.from_nnx import FromNNX
from fewshot_jax.open_set.class_scores import best_classes

SHIPPED = Path(__file__).resolve().with_name("omniglot.safetensors")
FILE_NAME = "model.safetensors"
PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Model:
    """A network with its weights, as `load_model` and `train` return it.

    Its `head` compares two embeddings ("cosine", "l1" or "l2"), or names a class ("hscore" or
    "logloss"). A model from `train` has none, and its embeddings are the module's own outputs.
    """

    network: Any  # a Flax module
    variables: dict[str, Any]
    inputs: Inputs
    head: str | None = None
    head_arrays: dict[str, np.ndarray] = field(default_factory=dict)
    calibration: Any = None  # what the head's scores mean; a classifier's is a `ClassCalibration`
    class_names: tuple[str, ...] = ()  # those that it was trained on
    views: int = 1  # how many rotations and mirror images of a drawing are embedded and joined
    backbone: Reference | None = None  # the pretrained weights, which its file does not repeat
    training: dict[str, Any] = field(default_factory=dict)  # the settings that made it
    path: Path | None = None
    # `train` fills in these three, and no file holds them.
    loss_variables: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)
    infer: Any = None  # the jitted module, which a run's models share so that it compiles once

    def __repr__(self) -> str:
        return f"<Model {self.name}, {self.head or 'no'} head>"

    @property
    def name(self) -> str:
        if self.path:
            return "the shipped encoder" if self.path == SHIPPED else str(self.path)
        return self.backbone.name if self.backbone else f"an unsaved {type(self.network).__name__}"

    @property
    def is_classifier(self) -> bool:
        return self.head in classifier.HEADS

    @property
    def has_numbered_classes(self) -> bool:
        return all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in self.class_names)

    @property
    def preprocessing(self) -> Preprocessing:
        """How a data set should prepare its images for `embed_prepared`."""
        if isinstance(self.inputs, Preprocessing):
            return self.inputs
        *sides, channels = self.inputs.image_shape()
        return Preprocessing(max(sides), 3 if channels == 3 else 1)

    def stored_arrays(self) -> storage.Arrays:
        """The weights by name, without those of a pretrained backbone."""
        tree = networks.flattened({**self.variables, "head": self.head_arrays})
        own = ("head/", "params/tuned") if self.backbone else ""
        return {name: array for name, array in tree.items() if name.startswith(own)}

    @cached_property
    def fingerprint(self) -> str:
        """Equal for models that embed and score alike, whatever their calibration and precision."""
        network = self.network.clone(precision="float32") if self.backbone else self.network
        style = asdict(self.inputs) if isinstance(self.inputs, Preprocessing) else None
        about = [networks.describe(network), style, self.head, self.views]
        weights = self.backbone.sha256 if self.backbone else None
        return storage.digest([about, weights], self.stored_arrays())

    @cached_property
    def cache_key(self) -> str | None:
        """All that its embeddings depend on. None for your own module, whose code is unknown."""
        network = networks.describe(self.network)
        if network["name"] is None:
            return None
        settings = self.backbone and self.backbone.config_sha256
        arithmetic = backend.is_cpu(), backend.fastest_type()
        return json.dumps([self.fingerprint, network, settings, arithmetic])

    @cached_property
    def program(self) -> Callable[[Any, Any], Any]:
        """The jitted function from `(variables, whitening)` and a prepared batch to embeddings."""
        if isinstance(self.inputs, Preprocessing):
            return partial(batches.embed_pixels, self.network, self.views, self.head == "cosine")
        infer = self.infer or jax.jit(partial(modes.infer, self.network))
        return lambda weights, batch: infer(weights[0], batch)

    @cached_property
    def weights_on(self) -> Callable[[Any], Any]:
        variables = getattr(self.network, "for_inference", dict)(self.variables)
        return batches.on_each_device((variables, self.head_arrays.get("whitening")))

    def _run(self, prepared: Any, progress: bool = False) -> Any:
        if isinstance(self.inputs, Preprocessing):
            sizes = batches.sizes_for_images(self.inputs.size, self.views)
        else:
            sizes = batches.sizes_for_arrays(self.inputs.empty())
        return batches.in_batches(self.program, self.weights_on, prepared, sizes, progress)

    def _reader(self, inputs: Any, **options: Any) -> Any:
        if isinstance(self.inputs, ArrayInputs) and not self.inputs.are_images(inputs):
            return self.inputs.checked(inputs)
        return ImageReader(inputs, self.inputs, **options)

    def prepare(self, inputs: Any) -> Any:
        """The inputs as the network takes them: uint8 images, or rows like those of `train`."""
        return rows.take(self._reader(inputs), slice(None))

    def embed(self, inputs: Any) -> Any:
        """(n, width) embeddings of image files or uint8 arrays, or of rows like `train`'s."""
        return self._run(self._reader(inputs))

    def embed_readable(self, inputs: Any, keep: Any = None, progress: bool = False) -> Embedded:
        """`embed` that goes on past unusable images, and keeps `keep(pixels)` of each."""
        reader = self._reader(inputs, lenient=True, keep=keep)
        if not isinstance(reader, ImageReader):
            return Embedded(self._run(reader, progress), [], {}, np.zeros(rows.count(reader), bool))
        are_paths = len(reader) and all(map(images.is_path, reader.items))
        if are_paths and isinstance(self.inputs, Preprocessing):
            return files.embed(self, reader.items, keep, progress)
        embeddings = self._run(reader, progress)
        digests = list(map(cache.file_digest, reader.items)) if are_paths else ()
        return Embedded(embeddings, reader.pictures, reader.problems, reader.photographs, digests)

    def embed_prepared(self, images: Images, progress: bool = False) -> Any:
        """`embed` for a data set's images, which `preprocessing` has been applied to."""
        if isinstance(self.inputs, Preprocessing):
            return self._run(images, progress)
        as_rows = LazyImages(
            lambda numbers: ImageReader(images[numbers], self.inputs)[:], np.arange(len(images))
        )
        return self._run(as_rows, progress)

    def compare(self, queries: np.ndarray, support: np.ndarray) -> np.ndarray:
        """Scores (e, n, m) between embeddings (e, n, width) and (e, m, width), for e episodes."""
        if self.head == "cosine":  # The embeddings have unit length already.
            return queries @ support.mT
        if self.head in ("l1", "l2"):
            scores = batches.compare_episodes(self.head, self.head_arrays, queries, support)
            return namespace(queries).asarray(scores)
        return unit_rows(queries) @ unit_rows(support).mT

    def scores(self, queries: Any, support: Any) -> np.ndarray:
        """(queries, support) scores between two sets of inputs; higher is more alike."""
        return self.compare(self.embed(queries)[None], self.embed(support)[None])[0]

    def _class_head(self) -> tuple[str, storage.Arrays, ClassCalibration]:
        if not self.is_classifier:
            raise FewshotError(
                f"{self.name} is an encoder, and has no classes. Give it some in a gallery first: "
                "`Gallery(model)`, or `fewshot enroll FOLDER --model MODEL --out GALLERY`."
            )
        return str(self.head), self.head_arrays, self.calibration or ClassCalibration()

    def class_scores(self, features: np.ndarray) -> np.ndarray:
        """A classifier's (n, classes) scores of embeddings, before calibration."""
        return classifier.class_scores(*self._class_head()[:2], features)

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        """A classifier's (n, classes) distributions, from embeddings."""
        return classifier.probabilities(*self._class_head(), features)

    def known(self, features: np.ndarray, false_accept_rate: float | None = None) -> np.ndarray:
        """For each embedding, whether it is of a trained class. The rate is 0.05 by default."""
        chances = self.probabilities(features)
        return classifier.known(self._class_head()[2], features, chances, false_accept_rate)

    def predict_proba(self, images: Any) -> np.ndarray:
        """A classifier's (n, classes) distributions, in the order of `class_names`."""
        return classifier.probabilities(*self._class_head(), self.embed(images))

    def predict(self, images: Any) -> np.ndarray:
        """The best class of each image: a number if the classes are numbers, or else its name."""
        best = np.array(self.class_names)[self.predict_proba(images).argmax(1)]
        return best.astype(int) if self.has_numbered_classes else best

    def match(
        self, embeddings: np.ndarray, false_accept_rate: float | None, runners_up: int
    ) -> list[answers.Prediction]:
        """A classifier's answers, in the form that a gallery gives them."""
        count = min(1 + runners_up, len(self.class_names))
        best, chances = best_classes(self.probabilities(embeddings), count)
        known = self.known(embeddings, false_accept_rate)
        return answers.predictions(self.class_names, best, chances, known, best[:, :0])

    def to_nnx(self) -> Any:
        """A copy of the NNX module that was trained, with these weights, in inference mode."""
        if not isinstance(self.network, FromNNX):
            raise FewshotError(f"{self.name} was not made from an instance of an NNX module.")
        return self.network.copy_with(self.variables)

    def save(self, path: PathLike) -> None:
        """Write the file that `load_model` opens. Your own module is not in it: pass that again."""
        from fewshot_jax.embedding.model_file import to_parts

        storage.save(Path(path), "model", *to_parts(self))

    def export(self, path: PathLike) -> None:
        """Write the encoder with its weights as a `jax.export` file, for any batch size."""
        exporting.write(path, exporting.of_model(self))

    def export_answers(self, path: PathLike, *, false_accept_rate: float | None = None) -> None:
        """Write a classifier's answers as a `jax.export` file, which runs without this package."""

        def answer(features: Any) -> Any:
            chances = self.probabilities(features)
            known = self.known(features, false_accept_rate)
            return chances, chances.argmax(1), chances.max(1), known

        encoder = exporting.of_model(self)
        exporting.write(path, exporting.answering(encoder, answer, self.class_names))
