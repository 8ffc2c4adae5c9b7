"""`Pile`: unlabelled images or vectors, sorted together from the fewest labels."""

import itertools
import os
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fewshot_jax._runtime.terminal import log
from fewshot_jax.data import images
from fewshot_jax.data.images import folders, photos
from fewshot_jax.embedding.answers import Label, Prediction, predictions
from fewshot_jax.errors import FewshotError
from fewshot_jax.gallery import choosing, reading, spreading
from fewshot_jax.gallery.examples import NO_CLASS, checked_label, digest
from fewshot_jax.gallery.spreading import MAX_EXAMPLES, UNLABELLED

if TYPE_CHECKING:
    from fewshot_jax.embedding.model import Model

PathLike = str | os.PathLike[str]
UNKNOWN = "unknown"  # the label, and the folder, of what is of no class
MAX_ROWS = 200_000


def _require_size(count: int) -> None:
    if not count:
        raise FewshotError("The pile is empty.")
    if count > MAX_ROWS:
        raise FewshotError(f"A pile holds at most {MAX_ROWS:,} rows, not {count:,}. Divide it.")


def _encoder(model: Any, precision: str, items: Any, examples: list[tuple[Path, str]]) -> "Model":
    """Without a `model`, the one that a gallery of the pile, or of the examples, would choose."""
    from fewshot_jax.embedding.model_file import load_encoder
    from fewshot_jax.embedding.pretrained import DEFAULT

    encoder = load_encoder(model, precision)
    if model is None:
        for group in filter(None, ([(item, NO_CLASS) for item in items], examples)):
            originals = [choosing.Original(label, ("", b""), item) for item, label in group]
            if reason := choosing.why_backbone(originals, encoder):
                log.info(f"Using {DEFAULT}: {reason}.")
                return load_encoder(DEFAULT, precision)
        log.info(f"Using {encoder.name}: these are drawings.")
    return encoder


class Pile:
    """Images or vectors to sort. Each answer draws on the whole pile, as well as on the labels.

    >>> x = np.eye(3).repeat(5, 0) + np.random.default_rng(0).normal(0, 0.05, (15, 3))
    >>> pile = Pile.from_embeddings(x)
    >>> rows = pile.suggest(3)
    >>> answers = pile.label(rows, ["abc"[row // 5] for row in rows]).predict()
    >>> "".join(answer.label for answer in answers)
    'aaaaabbbbbccccc'
    """

    files: list[Path | None]
    pictures: list[np.ndarray]

    def __init__(
        self,
        inputs: Any,
        examples: PathLike | None = None,
        *,
        model: "Model | PathLike | None" = None,
        precision: str = "fastest",
    ) -> None:
        """`inputs` is a folder or images; `examples` is what `Gallery.add_folder` takes."""
        items = images.as_sequence(inputs, lenient=True)
        _require_size(count := len(items))
        given = folders.labelled_files(Path(examples)) if examples else []
        encoder = _encoder(model, precision, items, given)
        every = [*items, *(file for file, _ in given)]
        read = encoder.embed_readable(every, photos.small, progress=True)
        names = [str(x) if images.is_path(x) else f"Image {row}" for row, x in enumerate(every)]
        problems = {
            row: f"{names[row]}: it is a photograph, and {encoder.name} reads only drawings."
            for row in np.flatnonzero(read.photographs).tolist()
        } | read.problems
        if causes := [cause for row, cause in problems.items() if row >= count]:
            raise FewshotError("\n".join([*causes, "Mend or remove these examples."]))
        if len(problems) == count:
            raise FewshotError(f"No image of the pile can be used. {problems[0]}")
        usable = np.delete(np.arange(len(every)), list(problems))
        vectors = reading.unit_vectors(read.embeddings[usable], None)
        self._hold(vectors, read.digests or list(map(digest, read.embeddings)), problems, count)
        self.files = [Path(x) if images.is_path(x) else None for x in every[:count]]
        self.pictures = read.pictures
        for row, (file, label) in enumerate(given, count):
            first, earlier = self._firsts[row], self._labels.get(self._firsts[row])
            self._label(row, label)
            if earlier not in (None, self._labels[first]):
                raise FewshotError(f"{file} is an example of both {earlier!r} and {label!r}.")

    @classmethod
    def from_embeddings(cls, vectors: Any) -> Self:
        """A pile of (n, width) vectors from any model. Only a vector's direction counts."""
        _require_size(len(vectors))
        pile, x = cls.__new__(cls), reading.unit_vectors(vectors, None)
        pile._hold(x, list(map(digest, x)), {}, len(x))
        return pile

    def _hold(
        self, x: np.ndarray, digests: Sequence[Hashable], problems: dict[int, str], count: int
    ) -> None:
        """`x` has the rows without `problems`. From `count` on, they are the `examples`."""
        self.files, self.pictures = [None] * count, []
        self.digests, self.problems = digests, problems
        # Copies would be one another's only neighbours, so the first stands for them all.
        firsts: dict[Hashable, int] = {}
        usable = [row for row in range(len(digests)) if row not in problems]
        self._firsts = {row: firsts.setdefault(digests[row], row) for row in usable}
        self._distinct = np.array(list(firsts.values()))
        self._x = x if len(firsts) == len(x) else x[np.searchsorted(usable, self._distinct)]
        self._labels: dict[int, Label] = {}

    def __len__(self) -> int:
        return len(self.files)

    @property
    def classes(self) -> list[Label]:
        """The classes that have been named, in order."""
        named = set(self._labels.values()) - {UNKNOWN}
        return sorted(named, key=lambda label: (isinstance(label, str), label))

    def _checked(self, rows: Iterable[int]) -> list[int]:
        rows = list(rows)
        for row in rows:
            if (
                not isinstance(row, int | np.integer)
                or isinstance(row, bool)
                or not 0 <= row < len(self)
            ):
                raise FewshotError(f"A row is a number from 0 to {len(self) - 1}, not {row!r}.")
            if row in self.problems:
                raise FewshotError(self.problems[row])
        return rows

    def _label(self, row: int, label: Label) -> None:
        self._labels[self._firsts[row]] = UNKNOWN if str(label).casefold() == UNKNOWN else label

    def label(self, rows: Iterable[int], names: Any) -> Self:
        """Name these rows, or rename them. `None` and "unknown" mean that a row is of no class."""
        rows = self._checked(rows)
        if isinstance(names, str) or len(names := list(names)) != len(rows):
            raise FewshotError(f"There are {len(rows):,} rows: give a list of as many names.")
        labels = [UNKNOWN if name is None else checked_label(name) for name in names]
        # 3 and "3" are one class, as in a gallery.
        spellings = {str(label): label for label in self.classes}
        for row, label in zip(rows, labels, strict=True):
            self._label(row, spellings.setdefault(str(label), label))
        return self

    def _numbered(self) -> np.ndarray:
        """Each distinct row's class. No class comes last."""
        numbers: dict[Any, int] = {label: n for n, label in enumerate([*self.classes, UNKNOWN])}
        labels = map(self._labels.get, self._distinct.tolist())
        return np.array([numbers.get(label, UNLABELLED) for label in labels])

    def suggest(self, count: int, *, asked: Iterable[int] = ()) -> list[int]:
        """The unlabelled rows that are most worth naming, best first; all, if they are fewer.

        Rows that were `asked` for earlier count as named, though their names are yet to come.
        """
        classes = self._numbered()
        classes[np.isin(self._distinct, [self._firsts[row] for row in self._checked(asked)])] = 0
        if (
            not isinstance(count, int | np.integer)
            or not 0 <= min(count, len(self)) <= MAX_EXAMPLES
        ):
            raise FewshotError(f"Ask for up to {MAX_EXAMPLES:,} suggestions, not {count!r}.")
        places = itertools.islice(spreading.suggestions(self._x, classes), count)
        return self._distinct[list(places)].tolist()

    def predict(self, *, runners_up: int = 2) -> list[Prediction]:
        """An answer for each row. One that is not `known` is of no class, or cannot be used."""
        if not 0 < len(classes := self.classes) < MAX_EXAMPLES:
            raise FewshotError(
                f"A pile needs from 1 to {MAX_EXAMPLES - 1:,} named classes, not {len(classes):,}."
            )
        best, chances, nearest, known = spreading.matches(
            self._x, self._numbered(), len(classes), 1 + max(runners_up, 0)
        )
        found = predictions(classes, best, chances, known, self._distinct[nearest])
        answers = dict(zip(self._distinct.tolist(), found, strict=True))
        for row, label in self._labels.items():
            answers[row] = Prediction(label, 1.0, label != UNKNOWN, [], [row])
        return [
            Prediction(NO_CLASS, 0.0, False, [], [], self.problems[row])
            if row in self.problems
            else answers[self._firsts[row]]
            for row in range(len(self))
        ]
