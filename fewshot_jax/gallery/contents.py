"""All that a gallery holds, as one value; the rule that follows from it; and its file."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np

from fewshot_jax._runtime import storage
from fewshot_jax.errors import FewshotError
from fewshot_jax.gallery import reading
from fewshot_jax.gallery.examples import DIGEST_BYTES, NO_CLASS, Examples
from fewshot_jax.open_set import rule
from fewshot_jax.open_set.rule import ModelTraits, Rule


class StoredRule(NamedTuple):
    fitted_to: str  # `Contents.identity` at the time
    arrays: storage.Arrays


@dataclass(frozen=True, eq=False)
class Contents:
    """Nothing in it changes, so its rule always fits its examples."""

    model: Any  # None for plain vectors
    model_name: str
    examples: Examples
    calibration: Examples
    stored_rule: StoredRule | None = None

    @property
    def width(self) -> int:
        return self.examples.columns["embeddings"].shape[1]

    @property
    def identity(self) -> str:
        """A digest of what the rule is fitted to. A few columns stand for the embeddings."""
        parts = self.examples, self.calibration
        columns = {str(n): part.columns["embeddings"][:, :8] for n, part in enumerate(parts)}
        return storage.digest([rule.REVISION, *(part.labels for part in parts)], columns)

    def numbered(self) -> tuple[np.ndarray, np.ndarray, ModelTraits]:
        """The embeddings, their class numbers, and what the rule may know of the model."""
        if not len(self.examples):
            raise FewshotError("The gallery is empty: enrol some classes first.")
        traits = ModelTraits.of(self.model) if reading.keeps_images(self.model) else ModelTraits()
        return self.examples.columns["embeddings"], self.examples.class_numbers, traits

    def _evidence(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The calibration examples that are not enrolled, with class numbers; −1 for no class.

        A class that shares an example with an enrolled class is that class.
        """
        if not len(given := self.calibration):
            return None
        numbers = {str(label): number for number, label in enumerate(self.examples.classes)}
        enrolled = dict(zip(self.examples.contents, self.examples.class_numbers, strict=True))
        labels, count, rows = list(map(str, given.labels)), len(numbers), []
        for row, content in enumerate(given.contents):
            if content in enrolled:
                numbers[labels[row]] = enrolled[content]
            else:
                rows.append(row)
        numbers[NO_CLASS] = -1
        others = [label for label in dict.fromkeys(labels) if label not in numbers]
        numbers |= {label: count + place for place, label in enumerate(others)}
        classes = np.array([numbers[labels[row]] for row in rows])
        return (given.columns["embeddings"][rows], classes) if rows else None

    @cached_property
    def rule(self) -> Rule:
        crops = self.examples.columns.get("views")
        if self.stored_rule and self.stored_rule.fitted_to == self.identity:
            return Rule.restore(*self.numbered(), self.stored_rule.arrays, crops)
        return Rule.fit(*self.numbered(), self._evidence(), crops)


def lock(path: Path) -> filelock.BaseFileLock:
    """Open to all who can enter the folder, so that one user's lock never shuts out the next."""
    path = path.resolve()
    file = path.with_name(f".{path.name}.shared-lock")
    return filelock.FileLock(file, mode=0o666, is_singleton=True)


def _under(prefix: str, arrays: storage.Arrays) -> storage.Arrays:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def _inside(prefix: str, arrays: storage.Arrays) -> storage.Arrays:
    return {k.partition("/")[2]: v for k, v in arrays.items() if k.startswith(f"{prefix}/")}


def write(path: Path, contents: Contents) -> str:
    """Returns the file's checksum."""
    header: dict[str, Any] = {"model": None, "model_name": contents.model_name}
    header["rule"] = contents.identity
    arrays = _under("rule", contents.rule.arrays()) if len(contents.examples) else {}
    if contents.model:
        from fewshot_jax.embedding.model_file import to_parts

        header["model"], weights = to_parts(contents.model)
        arrays |= _under("model", weights)
    for name in ("examples", "calibration"):
        examples = getattr(contents, name)
        header[name] = {"labels": examples.labels, "names": examples.names}
        arrays |= _under(name, examples.columns)
    return storage.save(path, "gallery", header, arrays)


def _from_format_1(header: dict[str, Any], arrays: storage.Arrays) -> None:
    """It had no names, no calibration examples and no fitted rule."""
    labels = header.pop("labels")
    names = [f"{label}/{row}" for row, label in enumerate(labels)]
    header["examples"] = {"labels": labels, "names": names}
    header["calibration"] = {"labels": [], "names": []}
    for name in ("embeddings", "images"):
        column = arrays.pop(name)
        arrays |= {f"examples/{name}": column, f"calibration/{name}": column[:0]}


def _from_format_2(header: dict[str, Any], arrays: storage.Arrays) -> None:
    """It had no sources, did not say what its rule was fitted to, and let 3 and "3" differ."""
    header["rule"] = None
    for name in ("examples", "calibration"):
        labels, spellings = header[name]["labels"], dict[str, Any]()
        labels[:] = [spellings.setdefault(str(label), label) for label in labels]
        arrays[f"{name}/sources"] = np.zeros((len(labels), DIGEST_BYTES), np.uint8)


def read(path: Path) -> tuple[Contents, str]:
    """The contents and the file's checksum. The model is still the arguments of `from_parts`."""
    header, arrays, version, checksum = storage.load_whole(path, "gallery")
    for upgrade in (_from_format_1, _from_format_2)[version - 1 :]:
        upgrade(header, arrays)
    examples, calibration = (
        Examples(**header[name], columns=_inside(name, arrays))
        for name in ("examples", "calibration")
    )
    model = (header["model"], _inside("model", arrays), version) if header["model"] else None
    stored = StoredRule(header["rule"], _inside("rule", arrays))
    return Contents(model, header["model_name"], examples, calibration, stored), checksum
