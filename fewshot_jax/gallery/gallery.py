"""`Gallery`: named examples, to recognise new images or vectors by without training."""

import contextlib
import copy
import os
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fewshot_jax._runtime import storage
from fewshot_jax.data.images import folders
from fewshot_jax.embedding.answers import Label, Prediction, predictions, without_photographs
from fewshot_jax.errors import FewshotError
from fewshot_jax.evaluation.calibration import DEFAULT_FALSE_ACCEPT_RATE, rate_or_default
from fewshot_jax.gallery import calibrating, contents, reading, selecting
from fewshot_jax.gallery.changes import Changes
from fewshot_jax.gallery.contents import Contents
from fewshot_jax.gallery.draft import Draft
from fewshot_jax.gallery.examples import NO_CLASS, Enrolment, checked_label, checked_labels

if TYPE_CHECKING:
    from fewshot_jax.embedding.model import Model
    from fewshot_jax.gallery.audit import Audit

PathLike = str | os.PathLike[str]


class Gallery:
    """A few examples of each class, with the model that embedded them.

    The saved file holds that model too, so it keeps working when the model moves or changes.
    Threads may share a gallery: each call answers from the examples as they were when it began.

    >>> import numpy as np
    >>> bar, cross = np.zeros((2, 40, 40), np.uint8)
    >>> bar[5:35, 19:21] = cross[5:35, 19:21] = cross[19:21, 5:35] = 255
    >>> gallery = Gallery().add("bar", [bar]).add("cross", [cross])
    >>> gallery.predict([255 - cross])[0].label
    'cross'
    """

    def __init__(
        self, model: "Model | PathLike | None" = None, *, precision: str = "fastest"
    ) -> None:
        """Without a `model`, the examples choose one. `precision` is a pretrained backbone's."""
        self.__setstate__({"_draft": Draft.empty(model, precision), "_checksums": {}})

    @classmethod
    def _holding(cls, held: Contents, checksums: dict[Path, str]) -> Self:
        """`checksums` says what each file held when this gallery last read or wrote it."""
        gallery = cls.__new__(cls)
        gallery.__setstate__({"_draft": Draft(held), "_checksums": checksums})
        return gallery

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._draft: Draft = state["_draft"]
        self._checksums: dict[Path, str] = state["_checksums"]
        self._lock = threading.RLock()

    @property
    def _contents(self) -> Contents:
        with self._lock:
            return self._draft.finished()

    @classmethod
    def from_embeddings(cls, vectors: Any, labels: Any) -> Self:
        """A gallery of (n, width) vectors from any model. Its methods then take vectors.

        Labels are text or integers. Only a vector's direction counts.

        >>> x = np.eye(3).repeat(4, 0) + np.random.default_rng(0).normal(0, 0.05, (12, 3))
        >>> Gallery.from_embeddings(x, list("aaaabbbbcccc")).predict([[0, 1, 0]])[0].label
        'b'
        """
        found = reading.examples(None, vectors, NO_CLASS)
        enrolment = Enrolment(nothing := found.take([]))
        enrolment.add(replace(found, labels=checked_labels(labels, len(found))))
        return cls._holding(Contents(None, "your own vectors", enrolment.examples(), nothing), {})

    @property
    def model(self) -> Any:
        """The model that embeds the examples and the queries; None for plain vectors."""
        return self._contents.model

    @property
    def model_name(self) -> str:
        """What that model was called when the gallery was made."""
        return self._contents.model_name

    @property
    def labels(self) -> list[Label]:
        """Each example's class, in the order of enrolment."""
        return self._contents.examples.labels

    @property
    def names(self) -> list[str]:
        """Each example's name: CLASS/FILE, or CLASS/ROW where it came from no file."""
        return self._contents.examples.names

    @property
    def embeddings(self) -> np.ndarray:
        """(examples, width), in the order of `labels`."""
        return self._contents.examples.columns["embeddings"]

    @property
    def images(self) -> np.ndarray | None:
        """Each example as the model sees it; a photograph as the bytes of a small JPEG."""
        return self._contents.examples.columns.get("images")

    @property
    def classes(self) -> dict[Label, int]:
        """The number of examples of each class, in order of name."""
        return dict(self._contents.examples.classes)

    def add(self, label: Label, images: Any) -> Self:
        """Add a class, or more examples of one. An example that it has already is not repeated."""
        with self._lock:
            self._draft.add(images, checked_label(label))
        return self

    def add_folder(self, folder: PathLike) -> Self:
        """Add a subfolder a class, loose files named for their class, or a CSV of paths and labels.

        It adds all of them, or none.
        """
        files, labels = zip(*folders.labelled_files(Path(folder)), strict=True)
        with self._lock:
            self._draft.add(list(files), labels)
        return self

    def sync(self, folder: PathLike) -> Changes:
        """Hold just what `add_folder` would enrol from this folder or CSV, and say what changed.

        A source that is empty, or that shares no image and no class with the gallery, is refused.
        """
        files, labels = zip(*folders.labelled_files(Path(folder)), strict=True)
        with self._lock:
            before, draft = self._contents.examples, copy.copy(self._draft)
            spellings = {str(label): label for label in before.classes}
            draft.remove(set(range(len(before))))
            draft.add(list(files), [spellings.get(label, label) for label in labels])
            changes = Changes.between(before, draft.finished().examples)
            if 0 < len(before) == len(changes.removed) and spellings.keys().isdisjoint(labels):
                raise FewshotError(
                    f"{folder} shares no image and no class with the gallery, so all of its "
                    f"{len(before):,} examples would go. If that is meant, start a new gallery."
                )
            draft.rename(changes.renamed)
            self._draft = draft
        return changes

    def rename(self, old: Label, new: Label) -> Self:
        """Give a class a name that no other class has."""
        old, new = checked_label(old), checked_label(new)
        with self._lock:
            taken = set(map(str, self.classes))
            if str(old) not in taken:
                raise FewshotError(f"The gallery has no class named {old!r}.")
            if str(new) in taken - {str(old)}:
                raise FewshotError(f"The gallery has a class named {new!r} already.")
            self._draft.rename({old: new})
        return self

    def remove(self, *names: Label | PathLike) -> Self:
        """Remove whole classes, or single examples by their `names` or the paths they came from."""
        with self._lock:
            now = self._contents
            self._draft.remove(selecting.rows_named(now.examples, now.model, names))
        return self

    def calibrate(self, examples: Any, labels: Any = None) -> Self:
        """Show the gallery more data like your queries, without enrolling it.

        Give a folder with a subfolder a class, or images or vectors with their `labels`. Without
        labels, or lying loose in a folder, they are of no enrolled class. This adds to earlier
        evidence; `calibrate(None)` forgets all of it.
        """
        with self._lock:
            now = self._contents
            if examples is None:
                evidence = now.calibration.take([])
            else:
                evidence = calibrating.extended(now, examples, labels)
            self._draft = Draft(replace(now, calibration=evidence))
        return self

    def predict(
        self,
        images: Any,
        *,
        false_accept_rate: float = DEFAULT_FALSE_ACCEPT_RATE,
        runners_up: int = 2,
        strict: bool = True,
    ) -> list[Prediction]:
        """Name each image. `false_accept_rate` is how often one of no class may be called known.

        Unless `strict`, an unusable image is no error: its `label` is empty, and `reason` says why.
        """
        now = self._contents
        if not now.model:
            return _match(now, images, false_accept_rate, runners_up)
        read = now.model.embed_readable(images)
        if read.problems and strict:
            raise FewshotError(next(iter(read.problems.values())))
        usable = np.delete(np.arange(len(read.embeddings)), list(read.problems))
        answers = _match(now, read.embeddings[usable], false_accept_rate, runners_up)
        answers = without_photographs(answers, read.photographs[usable])
        for row, cause in read.problems.items():
            answers.insert(row, Prediction(NO_CLASS, 0.0, False, [], [], cause))
        return answers

    def match(
        self, embeddings: np.ndarray, false_accept_rate: float | None, runners_up: int
    ) -> list[Prediction]:
        """`predict` from the embeddings that the gallery's model gives."""
        return _match(self._contents, embeddings, rate_or_default(false_accept_rate), runners_up)

    def export_answers(self, path: PathLike, *, false_accept_rate: float | None = None) -> None:
        """Write `predict` as a `jax.export` file, which runs without this package."""
        from fewshot_jax import losses
        from fewshot_jax.embedding import exporting

        now, rate = self._contents, rate_or_default(false_accept_rate)
        rule = now.rule

        def answer(embeddings: Any) -> Any:
            if not reading.keeps_images(now.model):
                embeddings = losses.normalize(embeddings)
            scores, found = rule.judge(embeddings, rate)
            return scores, found.classes[:, 0], found.confidences[:, 0], found.known

        encoder = exporting.of_model(now.model) if now.model else exporting.of_vectors(now.width)
        exporting.write(path, exporting.answering(encoder, answer, list(now.examples.classes)))

    def audit(self) -> "Audit":
        """How well the examples recognise one another, and which of them look wrong."""
        from fewshot_jax.gallery.audit import audit

        now = self._contents
        return audit(now.examples, list(now.examples.classes), *now.numbered())

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the gallery. Without `overwrite`, refuse to drop examples that it never had."""
        path = Path(path).resolve()
        storage.require_replaceable(path, "gallery")
        with contents.lock(path):
            now, checksum = self._contents, storage.metadata(path).get("sha256")
            if checksum and not overwrite and self._checksums.get(path) != checksum:
                if path in self._checksums:
                    raise FewshotError(
                        f"{path} has changed since it was loaded: use Gallery.updating."
                    )
                _require_no_loss(path, now)
            self._checksums[path] = contents.write(path, now)

    @classmethod
    def load(
        cls,
        path: PathLike,
        model: "Model | PathLike | None" = None,
        *,
        module: Any = None,
        precision: str = "fastest",
    ) -> Self:
        """Open a gallery. With `model`, refuse one that a different model made.

        One that was made with your own Flax module needs that `module`, or its `model`.
        """
        held, checksum = contents.read(Path(path))
        if held.model or model is not None:  # Vectors alone need no JAX.
            from fewshot_jax.embedding.model_file import from_parts, load_encoder

            asked = None if model is None else load_encoder(model)
            if held.model:
                module, backbone = (
                    (module or asked.network, asked.backbone) if asked else (module, None)
                )
                stored = from_parts(*held.model, module=module, backbone=backbone)  # type: ignore[misc]
                held = replace(held, model=load_encoder(stored, precision))
            found = held.model.fingerprint if held.model and asked else "no model"
            if asked and asked.fingerprint != found:
                raise FewshotError(
                    f"{path} was made with {held.model_name} ({found[:8]}), not {asked.name} "
                    f"({asked.fingerprint[:8]}). Leave the model out, or start a new gallery."
                )
        return cls._holding(held, {Path(path).resolve(): checksum})

    @classmethod
    @contextlib.contextmanager
    def updating(cls, path: PathLike, model: "Model | PathLike | None" = None) -> Iterator[Self]:
        """Open or start a gallery, and save it unless the block fails. Other updates wait."""
        with contents.lock(file := Path(path)):
            gallery = cls.load(path, model) if file.exists() and file.stat().st_size else cls(model)
            yield gallery
            gallery.save(path)


def _match(now: Contents, embeddings: np.ndarray, rate: float, runners_up: int) -> list[Prediction]:
    if not reading.keeps_images(now.model):
        embeddings = reading.unit_vectors(embeddings, now.width)
    best, confidences, nearest, known = now.rule.match(embeddings, rate, 1 + max(runners_up, 0))
    return predictions(list(now.examples.classes), best, confidences, known, nearest)


def _require_no_loss(path: Path, now: Contents) -> None:
    there, _ = contents.read(path)
    lost = there.examples.held - now.examples.held
    if lost := lost | (there.calibration.held - now.calibration.held):
        raise FewshotError(
            f"{path} holds {len(lost):,} examples that this gallery lacks. Add to it with "
            "Gallery.updating, choose another name, or pass overwrite=True."
        )
