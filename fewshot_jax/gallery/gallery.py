"""Named examples, to recognise new images or vectors by without retraining."""

import contextlib
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fewshot_jax._runtime import storage
from fewshot_jax._runtime.arrays import namespace
from fewshot_jax._runtime.terminal import log
from fewshot_jax.data import images as image_io
from fewshot_jax.data.images import folders
from fewshot_jax.embedding.answers import Prediction, without_photographs
from fewshot_jax.errors import FewshotError
from fewshot_jax.evaluation.calibration import DEFAULT_FALSE_ACCEPT_RATE, rate_or_default
from fewshot_jax.gallery import choosing, gallery_file, reading
from fewshot_jax.gallery.arguments import checked_label, checked_labels, unit_vectors
from fewshot_jax.gallery.examples import Columns, Examples, Label
from fewshot_jax.open_set.rule import Encoder, Rule

if TYPE_CHECKING:
    from fewshot_jax.embedding.model import Model
    from fewshot_jax.gallery.audit import Audit

PathLike = str | os.PathLike[str]
_MIN_CALIBRATION_CLASSES = 5
_ROUNDING = 2e-3  # between two embeddings of one image, in bfloat16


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

    def __init__(
        self, model: "Model | PathLike | None" = None, *, precision: str = "fastest"
    ) -> None:
        """Without a `model`, the examples choose one. `precision` is a pretrained backbone's."""
        self._precision = precision
        self._use(model)
        # While the choice is open: each example's source, to read again if the backbone is chosen.
        self._sources: list[Any] | None = [] if model is None else None

    def _use(self, model: Any) -> None:
        from fewshot_jax.embedding.model_file import load_encoder

        model = load_encoder(model, self._precision)
        own = hasattr(model.inputs, "leaves")
        self._begin(
            model,
            model.name,
            {"embeddings": model.embed(model.inputs.empty())}
            if own
            else reading.images(model, [], []),
        )

    def _begin(self, model: Any, name: str, empty: Columns) -> Self:
        self.model, self.model_name = model, name
        self._examples, self._calibration = Examples([], [], empty), Examples([], [], empty)
        self._fitted: Rule | None = None
        self._sources, self._said = None, False
        # What each file held when this gallery last touched it.
        self._seen: dict[Path, str] = getattr(self, "_seen", {})
        return self

    @cached_property
    def _backbone(self) -> Any:
        from fewshot_jax.embedding.model_file import load_encoder
        from fewshot_jax.embedding.pretrained import DEFAULT

        return load_encoder(DEFAULT, self._precision)

    def _switch(self, reason: str) -> None:
        """From ink to the backbone, with every example read again."""
        log.info(f"Using {self._backbone.name}: {reason}.")
        labels, names = (
            self.labels,
            [name[len(f"{label}/") :] for label, name in zip(self.labels, self.names, strict=True)],
        )
        columns = reading.images(
            self._backbone, self._sources, Examples([], [], {}).want_views(labels)
        )
        self._use(self._backbone)
        self._add(labels, names, columns)

    def _settle(self) -> None:
        """Decide between ink and the backbone, by the examples so far."""
        if not self._sources or self._fitted:
            return
        x, classes, _ = self._numbered()
        if reason := choosing.on_reflection(self._sources, classes, x, lambda: self._backbone):
            self._switch(reason)
        elif not self._said:
            log.info(f"Using {self.model_name}: these are drawings.")
            self._said = True

    @classmethod
    def from_embeddings(cls, vectors: Any, labels: Any) -> Self:
        """A gallery of (n, width) vectors from any model. Its methods then take vectors.

        Labels are text or integers. Only a vector's direction counts.

        >>> x = np.eye(3).repeat(4, 0) + np.random.default_rng(0).normal(0, 0.05, (12, 3))
        >>> Gallery.from_embeddings(x, list("aaaabbbbcccc")).predict([[0, 1, 0]])[0].label
        'b'
        """
        x = unit_vectors(vectors, None)
        gallery = cls.__new__(cls)._begin(None, "your own vectors", {"embeddings": x[:0].copy()})
        gallery._add(checked_labels(x, labels), [None] * len(x), {"embeddings": x})
        return gallery

    @property
    def labels(self) -> list[Label]:
        """Each example's class, in the order of enrolment."""
        return self._examples.labels

    @property
    def names(self) -> list[str]:
        """Each example's name: CLASS/FILE, or CLASS/ROW where it came from no file."""
        return self._examples.names

    @property
    def embeddings(self) -> np.ndarray:
        """(examples, width), in the order of `labels`."""
        return self._examples["embeddings"]

    @property
    def images(self) -> np.ndarray | None:
        """Each example as the model sees it; a photograph as the bytes of a small JPEG."""
        return self._examples.columns.get("images")

    @property
    def classes(self) -> dict[Label, int]:
        """The number of examples of each class, in order of name."""
        counts = Counter(self.labels).items()
        return dict(sorted(counts, key=lambda item: (isinstance(item[0], str), item[0])))

    def _vectors(self, inputs: Any) -> np.ndarray:
        """For a gallery without pictures: of plain vectors, or of a module from `train`."""
        return unit_vectors(
            self.model.embed(inputs) if self.model else inputs, self._examples.width
        )

    def _listed(self, inputs: Any) -> Any:
        files = "images" in self._examples or (self.model and image_io.are_files(inputs))
        return image_io.as_sequence(inputs) if files else inputs

    def _read(self, items: Any, labels: Sequence[Label] | None) -> tuple[list[Any], Columns]:
        """The file names and columns of new examples; with `labels`, of ones to enrol."""
        if "images" in self._examples:
            wanted = self._examples.want_views(labels) if labels else [False] * len(items)
            return reading.names(items), reading.images(self.model, items, wanted)
        x = self._vectors(items)
        return reading.names(items if image_io.are_files(items) else x), {"embeddings": x}

    def _add(self, labels: Sequence[Label], names: list[Any], columns: Columns) -> list[int]:
        self._fitted = None
        return self._examples.extend(labels, names, columns)

    def _enrol(self, labels: Sequence[Label], items: Any) -> Self:
        if self._sources is None:
            self._add(labels, *self._read(items, labels))
        elif reason := choosing.at_first_sight(items):
            self._switch(reason)
            self._enrol(labels, items)
        else:
            names, columns = self._read(items, labels)
            sources = [choosing.kept(item) for item in items]
            self._sources += [sources[row] for row in self._add(labels, names, columns)]
        return self

    def add(self, label: Label, images: Any) -> Self:
        """Add a class, or more examples of one. An example that it has already is not repeated."""
        label, items = checked_label(label), self._listed(images)
        if "images" in self._examples and len(items):
            return self._enrol([label] * len(items), items)
        names, columns = self._read(items, None)
        if not names:
            raise FewshotError(f"A class needs a name and an image; got {label!r} and 0.")
        self._add([label] * len(names), names, columns)
        return self

    def add_folder(self, folder: PathLike) -> Self:
        """Add a subfolder a class, or loose files named for their class: all of them, or none."""
        files, labels = zip(*folders.labelled_files(Path(folder)), strict=True)
        return self._enrol(labels, files)

    def remove(self, *names: Label) -> Self:
        """Remove whole classes, or single examples by their `names` or the paths they came from."""
        classes, examples = set(map(str, self.labels)), set(self.names)
        unwanted = set()
        for name in (folders.normal_name(str(each)) for each in names):
            ending = "/".join(Path(name).parts[-2:])
            if not (found := {name} & classes or {name} & examples or {ending} & examples):
                raise FewshotError(f"The gallery has no class named {name!r}, and no such example.")
            unwanted |= found
        single, pairs = unwanted - classes, enumerate(zip(self.labels, self.names, strict=True))
        kept = [row for row, (a, b) in pairs if str(a) not in unwanted and b not in single]
        self._sources = self._sources and [self._sources[row] for row in kept]
        self._examples, self._fitted = self._examples.take(kept), None
        return self

    def calibrate(self, examples: Any, labels: Any = None) -> Self:
        """Show the gallery more labelled data like your queries, without enrolling it.

        Give a folder with a subfolder a class, or images or vectors with their `labels`. This adds
        to earlier evidence; `calibrate(None)` forgets all of it.
        """
        if examples is None:
            self._calibration, self._fitted = self._calibration.take([]), None
            return self
        source = examples if labels is None else "the data"
        if labels is None:
            if not isinstance(examples, str | os.PathLike):
                raise FewshotError("Calibration needs a folder, or examples with their labels.")
            examples, labels = zip(*folders.labelled_files(Path(examples)), strict=True)
        self._settle()
        names, columns = self._read(self._listed(examples), None)
        labels = checked_labels(columns["embeddings"], labels)
        usable = sum(count >= 2 for count in Counter(labels).values())
        if usable < _MIN_CALIBRATION_CLASSES:
            raise FewshotError(
                f"Calibration needs {_MIN_CALIBRATION_CLASSES} classes of two or more images; "
                f"{source} has {usable}."
            )
        self._calibration.extend(labels, names, columns)
        self._fitted = self._sources = None
        return self

    def _numbered(self) -> tuple[np.ndarray, np.ndarray, Encoder]:
        """What a rule is fitted to."""
        if not self.labels:
            raise FewshotError("The gallery is empty: enrol some classes first.")
        numbers = {label: number for number, label in enumerate(self.classes)}
        classes = np.array([numbers[label] for label in self.labels])
        return (
            self.embeddings,
            classes,
            Encoder.of(self.model) if "images" in self._examples else Encoder(),
        )

    def _others(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Calibration data that is not enrolled. A class that shares an example is that one."""
        if not len(given := self._calibration):
            return None
        enrolled = dict(zip(self._examples.contents, self.labels, strict=True))
        pairs = list(zip(given.labels, given.contents, strict=True))
        aliases = {label: enrolled[content] for label, content in pairs if content in enrolled}
        numbers = {label: number for number, label in enumerate(self.classes)}
        rows = [row for row, (_, content) in enumerate(pairs) if content not in enrolled]
        labels = [aliases.get(given.labels[row], given.labels[row]) for row in rows]
        classes = np.array([numbers.setdefault(label, len(numbers)) for label in labels])
        return (given["embeddings"][rows], classes) if rows else None

    @property
    def _rule(self) -> Rule:
        if self._fitted is None:
            views = self._examples.columns.get("views")
            self._fitted = Rule.fit(*self._numbered(), self._others(), views)
        return self._fitted

    def predict(
        self,
        images: Any,
        *,
        false_accept_rate: float = DEFAULT_FALSE_ACCEPT_RATE,
        runners_up: int = 2,
    ) -> list[Prediction]:
        """Name each image. `false_accept_rate` is how often one of no class may be called known."""
        self._settle()
        if "images" not in self._examples:
            return self.match(self._vectors(images), false_accept_rate, runners_up)
        if not self.model.preprocessing.redraws:
            return self.match(self.model.embed(images), false_accept_rate, runners_up)
        read = self.model.embed_readable(images)
        if read.problems:
            raise FewshotError(next(iter(read.problems.values())))
        answers = self.match(read.embeddings, false_accept_rate, runners_up)
        return without_photographs(answers, read.photographs)

    def match(
        self, embeddings: np.ndarray, false_accept_rate: float, runners_up: int
    ) -> list[Prediction]:
        """`predict` from the gallery's own kind of embeddings."""
        if doubt := self._rule.decision.doubt:
            warnings.warn(doubt, stacklevel=3)
        count = 1 + max(runners_up, 0)
        found = self._rule.match(embeddings, false_accept_rate, max(count, 2))
        passes = found.known | self._are_examples(
            embeddings, found.nearest[:, 0], found.confidences
        )
        answers = []
        for nearest, confidences, known in zip(
            found.nearest[:, :count].tolist(),
            found.confidences[:, :count].tolist(),
            passes.tolist(),
            strict=True,
        ):
            best, *others = zip((self.labels[row] for row in nearest), confidences, strict=True)
            answers.append(Prediction(*best, known, others, nearest))
        return answers

    def _are_examples(self, embeddings: Any, nearest: Any, confidences: Any) -> Any:
        """However strict the threshold, an enrolled image is no stranger."""
        if "images" not in self._examples:
            return False
        examples = namespace(nearest).take(self.embeddings, nearest, axis=0)
        gaps = abs(embeddings - examples).max(1, initial=0)
        return (gaps < _ROUNDING) & (confidences[:, 1:2].sum(1) < 0.99 * confidences[:, 0])

    def export_answers(self, path: PathLike, *, false_accept_rate: float | None = None) -> None:
        """Write `predict` as a `jax.export` file, which runs without this package."""
        from fewshot_jax.embedding import exporting

        self._settle()
        rule, rate = self._rule, rate_or_default(false_accept_rate)
        if rule.decision.doubt:
            warnings.warn(rule.decision.doubt, stacklevel=2)

        def answer(embeddings: Any) -> Any:
            similarities = rule.scorer.similarities(embeddings)
            scores, best, known, confidences, _ = rule.judge(similarities, rate)
            own = best[:, :1] == rule.scorer.layout.classes
            nearest = namespace(own).where(own, similarities, -np.inf).argmax(1)
            known |= self._are_examples(embeddings, nearest, confidences)
            return scores, best[:, 0], confidences[:, 0], known

        vectors = exporting.of_vectors(self._examples.width)
        encoder = exporting.of_model(self.model) if self.model else vectors
        exporting.write(path, exporting.answering(encoder, answer, list(self.classes)))

    def audit(self) -> "Audit":
        """How well the examples recognise one another, and which of them look wrong."""
        from fewshot_jax.gallery.audit import audit

        self._settle()
        return audit(self._examples, list(self.classes), *self._numbered())

    def _require_no_loss(self, path: Path, checksum: str) -> None:
        if path in self._seen:
            if self._seen[path] != checksum:
                raise FewshotError(f"{path} has changed since it was loaded: use Gallery.updating.")
            return
        there, _ = gallery_file.read(path)
        lost = there.examples.held - self._examples.held
        if lost := lost | there.calibration.held - self._calibration.held:
            raise FewshotError(
                f"{path} holds {len(lost):,} examples that this gallery lacks. Add to it with "
                "Gallery.updating, choose another name, or pass overwrite=True."
            )

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the gallery. Without `overwrite`, refuse to drop examples that it never had."""
        path = Path(path).resolve()
        self._settle()
        from fewshot_jax.embedding.model_file import to_parts

        model, rule = (
            to_parts(self.model) if self.model else None,
            self._rule.arrays() if self.labels else {},
        )
        contents = gallery_file.Contents(
            model, self.model_name, self._examples, self._calibration, rule
        )
        with gallery_file.lock(path):
            if path.exists():
                found = storage.metadata(path)
                if found.get("kind") != "gallery":
                    raise FewshotError(f"{path} exists and is not a gallery. Choose another name.")
                if not overwrite:
                    self._require_no_loss(path, found["sha256"])
            self._seen[path] = gallery_file.write(path, contents)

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
        contents, checksum = gallery_file.read(Path(path))
        own = None
        if contents.model or model is not None:  # Vectors alone need no JAX.
            from fewshot_jax.embedding.model_file import from_parts, load_encoder

            asked = None if model is None else load_encoder(model)
            module = module or getattr(asked, "network", None)
            if contents.model:
                own = from_parts(*contents.model, module, None, getattr(asked, "backbone", None))
                own = load_encoder(own, precision)
            if asked and asked.fingerprint != (found := own.fingerprint if own else "no model"):
                raise FewshotError(
                    f"{path} was made with {contents.model_name} ({found[:8]}), not {asked.name} "
                    f"({asked.fingerprint[:8]}). Leave the model out, or start a new gallery."
                )
        gallery = cls.__new__(cls)._begin(own, contents.model_name, {})
        gallery._examples, gallery._calibration = contents.examples, contents.calibration
        gallery._seen[Path(path).resolve()] = checksum
        if contents.rule:
            gallery._fitted = Rule.restore(
                *gallery._numbered(), contents.rule, contents.examples.columns.get("views")
            )
        return gallery

    @classmethod
    @contextlib.contextmanager
    def updating(cls, path: PathLike, model: "Model | PathLike | None" = None) -> Iterator[Self]:
        """Open or start a gallery, and save it unless the block fails. Other updates wait."""
        with gallery_file.lock(Path(path)):
            gallery = cls.load(path, model) if Path(path).exists() else cls(model)
            yield gallery
            gallery.save(path)
