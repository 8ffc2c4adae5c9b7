"""From a caller's images, arrays or vectors to examples."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fewshot_jax.data import images
from fewshot_jax.data.images import folders, photos
from fewshot_jax.data.settings import Preprocessing
from fewshot_jax.embedding.answers import Label
from fewshot_jax.errors import FewshotError
from fewshot_jax.gallery.examples import DIGEST_BYTES, Columns, Examples, digest
from fewshot_jax.open_set.class_scores import chunks
from fewshot_jax.open_set.crops import EXAMPLES_WITH_CROPS

if TYPE_CHECKING:
    from fewshot_jax.embedding.model import Model

_CROPPED_AT_ONCE, _MAX_NAMED = 32, 10


def keeps_images(model: "Model | None") -> bool:
    """A gallery of plain vectors, or of a module from `train`, holds only embeddings."""
    return model is not None and isinstance(model.inputs, Preprocessing)


def unit_vectors(given: Any, width: int | None) -> np.ndarray:
    """A float32 copy, (n, width), with rows of unit length. One vector alone is one row."""
    try:
        x = np.atleast_2d(np.asarray(given))
    except (TypeError, ValueError, RuntimeError) as error:
        raise FewshotError(f"The vectors cannot be made into one NumPy array: {error}") from error
    if not np.can_cast(x.dtype, np.float64):
        raise FewshotError(f"This gallery takes vectors of real numbers, not {x.dtype}.")
    x = x.reshape(0, width) if width and not x.size else x
    if x.ndim != 2 or x.shape[1] != (width or x.shape[1]) or x.shape[1] < 2:
        raise FewshotError(f"The vectors have shape {x.shape}, not (n, {width or 'width ≥ 2'}).")
    units = np.empty(x.shape, np.float32)
    for chunk in chunks(len(x), 8 * x.shape[1]):
        part = x[chunk].astype(np.float64)
        lengths = np.sqrt(np.vecdot(part, part))
        if len(bad := np.flatnonzero(~np.isfinite(lengths) | (lengths == 0))):
            cause = "is all zeros" if lengths[bad[0]] == 0 else "holds NaN or infinity"
            raise FewshotError(f"Vector {chunk.start + bad[0]} {cause}.")
        units[chunk] = part / lengths[:, None]
    return units


def listed(model: "Model | None", given: Any) -> Any:
    """Images as a sequence that can be read more than once. Other inputs stay as they are."""
    if not keeps_images(model) and not (model and images.are_files(given)):
        return given
    if isinstance(items := images.as_sequence(given), np.ndarray):
        return items
    return [item.read() if _is_pipe(item) else item for item in items]  # type: ignore[union-attr]


def _is_pipe(item: Any) -> bool:
    return hasattr(item, "read") and not (hasattr(item, "seekable") and item.seekable())


def source_of(item: Any) -> bytes:
    """A digest of a file's full path. The path itself would show others the owner's folders."""
    if not images.is_path(item):
        return bytes(DIGEST_BYTES)
    return digest(os.fsencode(folders.normal_name(os.path.realpath(item))))


def _crops(model: "Model", items: Any, rows: Sequence[int], width: int) -> np.ndarray:
    """The embeddings of these rows' crops, and zeros for all other rows."""
    from fewshot_jax.embedding import cache

    style, crops = model.preprocessing, np.zeros((len(items), photos.CROPS, width), np.float16)
    for start in range(0, len(rows), _CROPPED_AT_ONCE):
        some = rows[start : start + _CROPPED_AT_ONCE]
        entries = cache.Entries(model.cache_key, [items[row] for row in some])
        if todo := entries.lacking("crops"):
            decoded = (images.decode_photo(entries.files[row], style) for row in todo)
            made = model.embed_prepared(np.concatenate([photos.crops(x, style) for x in decoded]))
            entries.add(todo, {"crops": made.reshape(len(todo), -1, width).astype(crops.dtype)})
        crops[some] = [each["crops"] for each in entries.arrays]
    return crops


def _first_of_their_class(labels: Sequence[Label], enrolled: Mapping[str, int]) -> list[int]:
    added: Counter[str] = Counter()
    rows = []
    for row, label in enumerate(map(str, labels)):
        if enrolled.get(label, 0) + added[label] < EXAMPLES_WITH_CROPS:
            rows.append(row)
        added[label] += 1
    return rows


def _image_columns(model: "Model", items: Any, cropped_rows: Sequence[int]) -> Columns:
    """Of all the images, or an error that names each one that cannot be used."""
    keep = photos.thumbnail if model.backbone else np.copy
    read = model.embed_readable(items, keep, progress=True)
    causes = list(read.problems.values())
    if len(rows := np.flatnonzero(read.photographs).tolist()):
        names = (str(items[row]) if images.is_path(items[row]) else f"image {row}" for row in rows)
        causes.append(
            f"{model.name} reads only drawings, and {len(rows):,} of these look like photographs: "
            f"{', '.join(list(names)[:_MAX_NAMED])}. Leave them out, or start a new gallery with "
            "the model facebook/dinov2-small, which reads both."
        )
    if causes:
        raise FewshotError("\n".join([*causes, "The gallery is unchanged."]))
    columns = {"embeddings": read.embeddings, "images": np.array(read.pictures, np.uint8)}
    if model.backbone:
        columns["views"] = _crops(model, items, cropped_rows, read.embeddings.shape[1])
    return columns


def examples(
    model: "Model | None",
    items: Any,
    labels: Label | Sequence[Label],
    width: int | None = None,
    enrolled: Mapping[str, int] | None = None,
) -> Examples:
    """`listed` items, under one label or one each, named by their files where they have any.

    With the counts of the classes that are `enrolled`, a class's first photographs get crops.
    """

    def each_label(count: int) -> list[Label]:
        return [labels] * count if isinstance(labels, str | int) else list(labels)

    if model and keeps_images(model):
        rows = [] if enrolled is None else _first_of_their_class(each_label(len(items)), enrolled)
        columns = _image_columns(model, items, rows)
    else:
        columns = {"embeddings": unit_vectors(model.embed(items) if model else items, width)}
    count = len(columns["embeddings"])
    files = items if model and isinstance(items, list) and len(items) == count else [None] * count
    return with_origins(Examples(each_label(count), [], columns), list(map(origin, files)))


def origin(item: Any) -> tuple[str, bytes]:
    """The file's name and its `source_of`; an empty name for what is no file."""
    return folders.normal_name(Path(item).name) if images.is_path(item) else "", source_of(item)


def with_origins(found: Examples, origins: Sequence[tuple[str, bytes]]) -> Examples:
    sources = np.frombuffer(b"".join(source for _, source in origins), np.uint8)
    columns = found.columns | {"sources": sources.reshape(-1, DIGEST_BYTES)}
    return Examples(found.labels, [name for name, _ in origins], columns)


def no_examples(model: "Model") -> Examples:
    """Empty columns. A model of images is not asked its width, which would load and trace it."""
    if isinstance(model.inputs, Preprocessing):
        columns: Columns = {"embeddings": np.empty((0, 0), "f"), "images": np.empty(0, np.uint8)}
        return with_origins(Examples([], [], columns), [])
    nothing = model.embed(model.inputs.empty())
    if not isinstance(nothing, np.ndarray) or nothing.ndim != 2:
        raise FewshotError(f"A gallery needs one vector a row, which {model.name} does not give.")
    return examples(None, nothing, [], nothing.shape[1])
