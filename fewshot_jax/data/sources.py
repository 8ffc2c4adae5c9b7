"""What `--dataset` can name: a built-in set, `tfds:NAME`, a folder or an `.npz`."""

import functools
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fewshot_jax.data import images, ink
from fewshot_jax.data.archives import OMNIGLOT
from fewshot_jax.data.cache import cached
from fewshot_jax.data.dataset import Dataset, LazyImages
from fewshot_jax.errors import FewshotError
from fewshot_jax.settings import Preprocessing

Kind = Literal["ink", "photo"]
BUILT_IN = ("mnist", "digits", "omniglot", "omniglot-small1", "omniglot-small2")
_MAX_BYTES_IN_MEMORY = 1 << 30
_SAMPLE = 48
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

    @property
    def is_omniglot(self) -> bool:
        return "runs" in self.splits and self.name in BUILT_IN

    def load(self, split: str, preprocessing: Preprocessing, stream: bool = False) -> Dataset:
        data = self.read(split, preprocessing)
        size = len(data) * preprocessing.size**2 * preprocessing.channels
        return data if stream or size > _MAX_BYTES_IN_MEMORY else data.in_memory()


def open_source(name: str | Path, kind: Kind | None = None) -> Source:
    """Open a data set. Whether it is ink or photographs is judged from a sample, unless given."""
    name = str(name)
    if name == "mnist":
        source = Source(name, "ink", 28, 1, 60_000, 10, ("train", "test"), _mnist)
    elif name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        pixels = np.round(digits.images * (255 / 16)).astype(np.uint8)
        source = replace(_listed(name, pixels, digits.target), kind="ink")
    elif name in BUILT_IN:
        background = name.partition("-")[2] or "background"
        count = OMNIGLOT[background].images
        read = functools.partial(_omniglot, background)
        splits = ("train", "evaluation", "runs")
        source = Source(name, "ink", 105, 1, count, count // _DRAWERS, splits, read)
    elif name.startswith("tfds:"):
        source = _tfds(name)
    elif Path(name).is_dir():
        files, classes = zip(*images.labelled_files(Path(name)), strict=True)
        source = _listed(str(Path(name).resolve()), np.array(files, object), classes)
    elif Path(name).is_file():
        source = _listed(str(Path(name).resolve()), *_read_npz(Path(name)))
    else:
        raise FewshotError(
            f"--dataset {name} is no file or folder, and not one of {', '.join(BUILT_IN)} "
            "or tfds:NAME."
        )
    return replace(source, kind=kind or source.kind)


def _mnist(split: str, preprocessing: Preprocessing) -> Dataset:
    return cached(
        f"mnist-{split}",
        preprocessing,
        lambda: _tfds("tfds:fewshot_mnist").load(split, preprocessing),
    )


def _omniglot(background: str, split: str, preprocessing: Preprocessing) -> Dataset:
    config = background if split == "train" else split

    def build() -> Dataset:
        from fewshot_jax.data.tfds_source import Records

        pixels, names, drawers = [], [], []
        records = Records(f"fewshot_omniglot/{config}")
        for image, drawer, *name in records.scan(
            "train", "image", "drawer", "alphabet", "character"
        ):
            pixels.append(images.prepare_one(image, preprocessing))
            names.append(b"/".join(name).decode())
            drawers.append(drawer)
        data = Dataset.named(np.stack(pixels), names, drawers=np.array(drawers, np.int32))
        return replace(data, alphabets=tuple(name.split("/")[0] for name in data.class_names))

    return cached(f"omniglot-{config}", preprocessing, build)


def _inspect(item: images.ImageLike) -> tuple[int, bool, bool]:
    """An image's longer side, whether it has colour, and whether it is a line drawing."""
    with images.naming(item):
        image = images.decode(item)
    colourful = np.ptp(np.atleast_3d(np.asarray(image)), axis=2).max() > 24
    return max(image.size), colourful, ink.is_line_drawing(images.ink_in_grey(image))


def _described(
    name: str,
    count: int,
    classes: int,
    splits: tuple[str, ...],
    fetch: Callable[[str, np.ndarray], Any],
    label: Callable[[str], Dataset],
) -> Source:
    """A source from a way to fetch raw images by row, and a way to label a split."""
    sample = fetch("train", np.linspace(0, count - 1, min(count, _SAMPLE)).astype(int))
    sides, colourful, drawings = zip(*map(_inspect, sample), strict=True)

    def read(split: str, preprocessing: Preprocessing) -> Dataset:
        def pixels(rows: np.ndarray) -> np.ndarray:
            return images.prepare(fetch(split, rows), preprocessing, numbers=rows)

        data = label(split)
        return replace(data, images=LazyImages(pixels, np.arange(len(data))))

    kind: Kind = "ink" if np.mean(drawings) > 0.6 else "photo"
    side = int(np.median(sides))
    return Source(name, kind, side, 3 if any(colourful) else 1, count, classes, splits, read)


def _listed(name: str, items: np.ndarray, classes: Sequence[Any] | np.ndarray) -> Source:
    data = Dataset.named(items, classes)
    sizes = len(items), len(data.class_names)
    return _described(name, *sizes, ("train",), lambda _, rows: items[rows], lambda _: data)


def _read_npz(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            if missing := {"images", "labels"} - set(arrays):
                raise ValueError(f"it holds {list(arrays)}, without {sorted(missing)}")
            pixels, labels = arrays["images"], arrays["labels"]
    except (ValueError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise FewshotError(
            f"{path} is not an .npz of plain arrays `images` and `labels`: {error}"
        ) from error
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if pixels.ndim < 3 or not pixels.size or labels.shape != pixels.shape[:1]:
        raise FewshotError(
            f"{path} has images of shape {pixels.shape} and labels of shape {labels.shape}; "
            "they must be (n, height, width[, channels]) and (n,)."
        )
    if pixels.dtype != np.uint8:
        if pixels.dtype.kind not in "biuf" or not 0 <= pixels.min() <= pixels.max() <= 255:
            raise FewshotError(f"{path}: `images` must be numbers from 0 to 1, or from 0 to 255.")
        pixels = np.round(pixels * np.float32(255 if pixels.max() <= 1 else 1)).astype(np.uint8)
    if labels.dtype.kind == "f":
        if not np.isfinite(labels).all() or (labels % 1).any():
            raise FewshotError(f"{path}: `labels` must be whole numbers or text.")
        labels = labels.astype(int)
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "replace")
    return np.asarray(images.as_sequence(pixels)), labels


def _tfds(name: str) -> Source:
    from fewshot_jax.data.tfds_source import Records

    records = Records(name.removeprefix("tfds:"))
    names = getattr(dict(records.features).get("label"), "names", None)
    if "image" not in records.features or not names or "train" not in records.splits:
        raise FewshotError(f"{name} needs a train split, an `image` feature and a class `label`.")

    def label(split: str) -> Dataset:
        labels = np.fromiter((label for [label] in records.scan(split, "label")), np.int32)
        return Dataset(np.empty(0), labels, tuple(names))

    def fetch(split: str, rows: np.ndarray) -> Any:
        found = [image for [image] in records.read(split, rows, "image")]
        return np.stack(found) if len({image.shape for image in found}) == 1 else found

    # Some test splits withhold their labels.
    splits = tuple(
        split
        for split in ("train", "test", "validation")
        if split in records.splits and records.read(split, np.arange(1), "label")[0][0] >= 0
    )
    return _described(name, len(records.splits["train"]), len(names), splits, fetch, label)
