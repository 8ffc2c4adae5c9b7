"""What `--dataset` can name: a built-in set, `tfds:NAME`, a folder, a table or an `.npz`."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fewshot_jax.data import built_in, copies, images, npz
from fewshot_jax.data.dataset import Dataset, LazyImages
from fewshot_jax.data.images import folders, kinds, levels, spreadsheets
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.data.tfds.archives import OMNIGLOT
from fewshot_jax.errors import FewshotError

Kind = Literal["ink", "photo"]
Fetch = Callable[[str, np.ndarray], Any]  # from a split and row numbers to undecoded images
BUILT_IN = ("mnist", "digits", "omniglot", "omniglot-small1", "omniglot-small2")
_MAX_BYTES_IN_MEMORY = 1 << 30
_SAMPLE = 48
_CHUNK = 256
_DRAWERS = 20


@dataclass(frozen=True)
class Source:
    """A data set that is open but not yet decoded, with what a recipe needs to know of it."""

    name: str
    kind: Kind
    side: int
    channels: Literal[1, 3]
    count: int
    classes: int
    splits: tuple[str, ...]
    read: Callable[[str, Preprocessing], Dataset]
    white: float | None = None  # the stored value that is white, unless the images are 8-bit
    unlabelled: str = ""  # why all its images count as one class, if they do

    @property
    def is_omniglot(self) -> bool:
        return "runs" in self.splits and self.name in BUILT_IN

    def load(self, split: str, preprocessing: Preprocessing, stream: bool = False) -> Dataset:
        data = self.read(split, preprocessing)
        size = len(data) * preprocessing.size**2 * preprocessing.channels
        return data if stream or size > _MAX_BYTES_IN_MEMORY else data.in_memory()


def open_source(
    name: str | Path, kind: Kind | None = None, may_lack_labels: bool = False
) -> Source:
    """Open a data set. Whether it is ink or photographs is judged from a sample, unless given."""
    name = str(name)
    if name == "mnist":
        source = Source(name, "ink", 28, 1, 60_000, 10, ("train", "test"), built_in.mnist)
    elif name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        pixels = np.round(digits.images * (255 / 16)).astype(np.uint8)
        source = replace(_listed_source(name, {"train": (pixels, digits.target)}), kind="ink")
    elif name in BUILT_IN:
        background = name.partition("-")[2] or "background"
        count = OMNIGLOT[background].images
        read = functools.partial(built_in.omniglot, background)
        splits = ("train", "evaluation", "runs")
        source = Source(name, "ink", 105, 1, count, count // _DRAWERS, splits, read)
    elif name.startswith("tfds:"):
        source = _tfds(name)
    elif Path(name).is_dir() or spreadsheets.is_table(Path(name)):
        source = _folder(Path(name), may_lack_labels)
    elif Path(name).is_file():
        arrays, why = npz.read(Path(name), may_lack_labels)
        source = replace(_listed_source(str(Path(name).resolve()), arrays), unlabelled=why)
    else:
        raise FewshotError(
            f"--dataset {name} is no file or folder, and not one of {', '.join(BUILT_IN)} "
            "or tfds:NAME."
        )
    return replace(source, kind=kind or source.kind)


def _inspect(item: images.ImageLike, white: float | None) -> tuple[int, bool, kinds.Look]:
    """An image's longer side, whether it has colour, and what it looks like."""
    image = images.decode(item, white=white)
    return max(image.size), kinds.has_colour(image), kinds.look(image)


def _stored_values(fetch: Fetch, rows: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(rows), _CHUNK):
        chunk = rows[start : start + _CHUNK]
        for row, item in zip(chunk, fetch("train", chunk), strict=True):
            with images.naming(item, row):
                values = images.stored_values(item)
            yield values


def _sampled_source(
    name: str,
    count: int,
    classes: int,
    splits: tuple[str, ...],
    fetch: Fetch,
    label: Callable[[], dict[str, Dataset]],
) -> Source:
    """A source whose kind, size, channels and white are judged from a sample of its images.

    `label` gives each split's labels and identities, with row numbers in place of images. It reads
    every image, so it is not called until a split is loaded.
    """
    sampled = np.linspace(0, count - 1, min(count, _SAMPLE)).astype(int)
    sample = [
        (x.dtype == np.uint8, x.max() > levels.FEW_LEVELS, _inspect(x, None))
        for x in _stored_values(fetch, sampled)
    ]
    (eight_bit, bright, looks), white = zip(*sample, strict=True), None
    if not (all(eight_bit) and any(bright)):  # Then every training image has a say.
        white = levels.white_of(_stored_values(fetch, np.arange(count)), name)
        looks = tuple(_inspect(x, white) for x in _stored_values(fetch, sampled))
    sides, colourful, looks = zip(*looks, strict=True)

    def describe(split: str, row: int) -> object:
        [item] = fetch(split, np.array([row]))
        return item if isinstance(item, Path) else f"{split} image {row}"

    @functools.cache
    def labelled() -> dict[str, Dataset]:
        parts = label()
        copies.warn_of_conflicting_labels(parts, describe)
        return parts

    def read(split: str, preprocessing: Preprocessing) -> Dataset:
        style = replace(preprocessing, white=preprocessing.white or white)

        def pixels(rows: np.ndarray) -> np.ndarray:
            return images.prepare(fetch(split, rows), style, rows)

        data = labelled()[split]
        return replace(data, images=LazyImages(pixels, np.asarray(data.images)))

    kind: Kind = "ink" if "drawing" in looks and kinds.are_drawings(looks) else "photo"
    channels: Literal[1, 3] = 3 if any(colourful) else 1
    return Source(name, kind, int(np.median(sides)), channels, count, classes, splits, read, white)


def _listed_source(name: str, splits: Mapping[str, tuple[np.ndarray, Any]]) -> Source:
    """A source from each split's images, as pixels or as paths, and their class names."""

    def label() -> dict[str, Dataset]:
        found = copies.of_splits([items for items, _ in splits.values()])
        return {
            split: Dataset.named(np.arange(len(items)), names, identities=identities)
            for (split, (items, names)), identities in zip(splits.items(), found, strict=True)
        }

    def fetch(split: str, rows: np.ndarray) -> np.ndarray:
        return splits[split][0][rows]

    items, names = splits["train"]
    return _sampled_source(name, len(items), len(np.unique(names)), tuple(splits), fetch, label)


def _why_unlabelled(files: Mapping[str, list[tuple[Path, str]]]) -> str:
    """Why this folder has no classes to train on; empty if it has."""
    names = {name for _, name in files["train"]}
    loose = all(folders.normal_name(file.stem) == name for file, name in files["train"])
    if loose and len(files) == 1 and 2 * len(names) > len(files["train"]):
        return (
            "its images lie loose, and their names are not read. If each file is a class of its "
            "own, use `fewshot enroll`, which needs no training; if the names give classes, sort "
            "the files into a subfolder a class"
        )
    return "all its images are in one subfolder" if len(names) == 1 else ""


def _folder(folder: Path, may_lack_labels: bool) -> Source:
    files = folders.split_files(folder)
    why = _why_unlabelled(files) if may_lack_labels else ""
    splits = {
        split: (np.array([file for file, _ in found], object), ["" if why else n for _, n in found])
        for split, found in files.items()
    }
    return replace(_listed_source(str(folder.resolve()), splits), unlabelled=why)


def _tfds(name: str) -> Source:
    from fewshot_jax.data.tfds.records import Records

    records = Records(name.removeprefix("tfds:"))
    image_key, label_key = records.image_and_label()
    if not (names := records.features[label_key].names):
        raise FewshotError(f"{name} does not say how many classes `{label_key}` has.")
    own: dict[str, str] = {}  # from our name for a split to the data set's
    for split in sorted(records.splits, key=len):
        first = records.read(split, np.arange(len(records.splits[split]))[:1], label_key)
        labelled = any(label >= 0 for [label] in first)  # Some test splits withhold their labels.
        if labelled and (role := folders.split_named(split)):
            own.setdefault(role, split)
    if "train" not in own:
        raise FewshotError(f"{name} needs a train split with labels.")

    def label(split: str) -> Dataset:
        rows = (
            (label, copies.identity(image if isinstance(image, bytes) else image.tobytes()))
            for label, image in records.scan(split, label_key, image_key)
        )
        labels, identities = np.fromiter(rows, (np.int64, 2)).T
        numbers = np.arange(len(labels))
        data = Dataset(numbers, labels.astype(np.int32), tuple(names), identities=identities)
        return data.where(labels >= 0)

    def fetch(split: str, rows: np.ndarray) -> Any:
        found = [image for [image] in records.read(own[split], rows, image_key)]
        alike = isinstance(found[0], np.ndarray) and len({image.shape for image in found}) == 1
        return np.stack(found) if alike else found

    sizes = len(records.splits[own["train"]]), len(names)
    return _sampled_source(name, *sizes, tuple(own), fetch, lambda: {k: label(own[k]) for k in own})
