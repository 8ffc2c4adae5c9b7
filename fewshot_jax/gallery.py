"""Named examples, to recognise new images by without retraining."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import filelock
import numpy as np

from fewshot_jax import storage
from fewshot_jax.calibration import DEFAULT_FALSE_ACCEPT_RATE
from fewshot_jax.data import images as image_io
from fewshot_jax.data.dataset import Dataset
from fewshot_jax.errors import FewshotError
from fewshot_jax.evaluation import open_set
from fewshot_jax.model import Model, from_parts, load_oneshot_model
from fewshot_jax.prediction import Prediction, prediction, ranked

PathLike = str | os.PathLike[str]
_QUERIES_AT_ONCE = 512
_MIN_CALIBRATION_CLASSES = 5


def _lock(path: Path) -> filelock.BaseFileLock:
    path = path.resolve()
    return filelock.FileLock(path.with_name(f".{path.name}.lock"), is_singleton=True)


class Gallery:
    """A few examples of each class, with the model that embedded them.

    The saved file holds that model too, so it keeps working when the model moves or changes.

    >>> import numpy as np
    >>> bar, cross = np.zeros((2, 40, 40), np.uint8)
    >>> bar[5:35, 19:21] = cross[5:35, 19:21] = cross[19:21, 5:35] = 255
    >>> gallery = Gallery().add("bar", [bar]).add("cross", [cross])
    >>> gallery.predict([255 - cross])[0].label
    'cross'
    """

    def __init__(self, model: Model | PathLike | None = None) -> None:
        self.model = load_oneshot_model(model)
        self.model_name = self.model.name
        self.labels: list[str] = []  # one an example, sorted
        self.images, self.embeddings = self.model.prepare([]), self.model.embed([])
        self._seen: dict[Path, str] = {}  # what each file held when this gallery last touched it

    @property
    def classes(self) -> dict[str, int]:
        """The number of examples of each class."""
        return dict(Counter(self.labels))

    def add(self, label: str, images: Any) -> Self:
        """Add a class, or more examples of one. An example that it has already is not repeated."""
        items = image_io.as_sequence(images)
        if not isinstance(label, str) or not label or not len(items):
            raise FewshotError(
                f"A class needs a name and an image; got {label!r} and {len(items)}."
            )
        return self._add([image_io.normal_name(label)] * len(items), items)

    def add_folder(self, folder: PathLike) -> Self:
        """Add a subfolder a class, or loose files named for their class: all of them, or none."""
        files, labels = zip(*image_io.labelled_files(Path(folder)), strict=True)
        return self._add(labels, files)

    def _embed_all(self, images: Any) -> tuple[np.ndarray, np.ndarray]:
        embeddings, prepared, problems = self.model.embed_readable(images)
        if problems:
            raise FewshotError("\n".join([*problems.values(), "The gallery is unchanged."]))
        return embeddings, prepared

    def _add(self, labels: Sequence[str], images: Any) -> Self:
        embeddings, prepared = self._embed_all(images)
        self.labels += labels
        self.embeddings = np.concatenate([self.embeddings, embeddings])
        self.images = np.concatenate([self.images, prepared])
        examples = zip(self.labels, map(np.ndarray.tobytes, self.images), strict=True)
        rows = {example: row for row, example in enumerate(examples)}
        return self._keep([rows[example] for example in sorted(rows)])

    def _keep(self, rows: list[int]) -> Self:
        self.labels = [self.labels[row] for row in rows]
        self.embeddings, self.images = self.embeddings[rows], self.images[rows]
        return self

    def remove(self, *labels: str) -> Self:
        """Remove whole classes."""
        unwanted = set(map(image_io.normal_name, labels))
        if missing := unwanted - set(self.labels):
            raise FewshotError(f"The gallery has no class named {min(missing)!r}.")
        return self._keep([row for row, label in enumerate(self.labels) if label not in unwanted])

    def calibrate(self, folder: PathLike) -> Self:
        """Fit the confidence and the `known` threshold to a labelled folder like your data."""
        files, labels = zip(*image_io.labelled_files(Path(folder)), strict=True)
        embeddings, prepared = self._embed_all(files)
        data = Dataset.named(prepared, labels)
        usable = data.counts >= 2
        if usable.sum() < _MIN_CALIBRATION_CLASSES:
            raise FewshotError(
                f"Calibration needs {_MIN_CALIBRATION_CLASSES} classes of two or more images; "
                f"{folder} has {usable.sum()}."
            )
        embeddings, data = embeddings[usable[data.labels]], data.only(usable)
        fitted = open_set.calibrate(self.model.compare, embeddings, data)
        self.model = replace(self.model, calibration=fitted)
        return self

    def predict(
        self,
        images: Any,
        *,
        false_accept_rate: float = DEFAULT_FALSE_ACCEPT_RATE,
        runners_up: int = 2,
    ) -> list[Prediction]:
        """Name each image. `false_accept_rate` is how often one of no class may be called known."""
        return self.match(self.model.embed(images), false_accept_rate, runners_up)

    def match(
        self, embeddings: np.ndarray, false_accept_rate: float, runners_up: int
    ) -> list[Prediction]:
        """`predict` from embeddings. A class scores as its nearest example does."""
        if not self.labels:
            raise FewshotError("The gallery is empty: enrol some classes first.")
        calibration = self.model.calibration
        assert calibration is not None
        threshold = calibration.threshold(len(self.labels), false_accept_rate)
        names, counts = zip(*self.classes.items(), strict=True)
        bounds = np.cumsum([0, *counts])
        answers = []
        for start in range(0, len(embeddings), _QUERIES_AT_ONCE):
            queries = embeddings[None, start : start + _QUERIES_AT_ONCE]
            by_example = self.model.compare(queries, self.embeddings[None])[0]
            scores = np.maximum.reduceat(by_example, bounds[:-1], axis=1)
            probabilities = calibration.probabilities(scores)
            for row, order in enumerate(ranked(scores, 1 + runners_up)):
                nearest = [
                    int(bounds[c] + by_example[row, bounds[c] : bounds[c + 1]].argmax())
                    for c in order
                ]
                known = scores[row, order[0]] > threshold
                answers.append(prediction(names, order, probabilities[row], known, nearest))
        return answers

    def save(self, path: PathLike) -> None:
        """Write the gallery, unless that would undo a change to the file since it was loaded."""
        path = Path(path).resolve()
        model_header, model_arrays = self.model.to_parts()
        header = {"labels": self.labels, "model": model_header, "model_name": self.model_name}
        arrays = {f"model/{name}": array for name, array in model_arrays.items()}
        with _lock(path):
            if path.exists():
                found = storage.metadata(path)
                if found.get("kind") != "gallery":
                    raise FewshotError(f"{path} exists and is not a gallery. Choose another name.")
                if self._seen.get(path, found["sha256"]) != found["sha256"]:
                    raise FewshotError(
                        f"{path} has changed since it was loaded: use Gallery.updating."
                    )
            examples = {"embeddings": self.embeddings, "images": self.images}
            self._seen[path] = storage.save(path, "gallery", header, arrays | examples)

    @classmethod
    def load(cls, path: PathLike, model: Model | PathLike | None = None) -> Self:
        """Open a gallery. With `model`, refuse one that a different model made."""
        path = Path(path)
        header, arrays = storage.load(path, "gallery")
        own = {k.removeprefix("model/"): v for k, v in arrays.items() if k.startswith("model/")}
        gallery = cls(from_parts(header["model"], own, None))
        gallery.model_name, gallery.labels = header["model_name"], header["labels"]
        gallery.embeddings, gallery.images = arrays["embeddings"], arrays["images"]
        gallery._seen[path.resolve()] = storage.digest(header, arrays)
        asked = gallery.model if model is None else load_oneshot_model(model)
        if model is not None and asked.fingerprint != gallery.model.fingerprint:
            raise FewshotError(
                f"{path} was made with {gallery.model_name} ({gallery.model.fingerprint[:8]}), not "
                f"{asked.name} ({asked.fingerprint[:8]}). Leave the model out, or start a "
                "new gallery."
            )
        return gallery

    @classmethod
    @contextlib.contextmanager
    def updating(cls, path: PathLike, model: Model | PathLike | None = None) -> Iterator[Self]:
        """Open or start a gallery, and save it unless the block fails. Other updates wait."""
        with _lock(Path(path)):
            gallery = cls.load(path, model) if Path(path).exists() else cls(model)
            yield gallery
            gallery.save(path)
