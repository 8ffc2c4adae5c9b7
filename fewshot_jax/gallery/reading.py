"""From a caller's images, arrays or vectors to a gallery's columns."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fewshot_jax._runtime import terminal
from fewshot_jax.data import images as image_io
from fewshot_jax.data.images import folders, photos
from fewshot_jax.errors import FewshotError
from fewshot_jax.gallery.examples import Columns

_PHOTOS_AT_ONCE = 64


def names(items: Any) -> list[str | None]:
    """Each item's file name, if it has one."""
    return [
        folders.normal_name(Path(item).name) if image_io.is_path(item) else None for item in items
    ]


def _require_usable(problems: list[str]) -> None:
    if problems:
        raise FewshotError("\n".join([*problems, "The gallery is unchanged."]))


def photographs(model: Any, items: Any, with_views: Sequence[bool]) -> Columns:
    """Embeddings, thumbnails and further views, a few images at a time."""
    style, count, width = model.preprocessing, len(items), model.embed([]).shape[1]
    image_io.require_scale(items, style.white)
    embeddings = np.zeros((count, 1 + photos.VIEWS, width), np.float32)
    thumbnails, problems = np.zeros((count, photos.THUMBNAIL_BYTES), np.uint8), []
    decode = partial(image_io.decode_photo, preprocessing=style)
    with terminal.progress(
        "embedding", count, shown=None if count > _PHOTOS_AT_ONCE else False
    ) as show:
        for start in range(0, count, _PHOTOS_AT_ONCE):
            frames, places = [], []
            rows = range(count)[start : start + _PHOTOS_AT_ONCE]
            decoded = image_io.attempts(decode, items[rows.start : rows.stop], True, rows)
            for row, image in zip(rows, decoded, strict=True):
                if isinstance(image, FewshotError):
                    problems.append(str(image))
                    continue
                own = [photos.centred(image, style.size)]
                if with_views[row] and min(image.size) >= photos.MIN_SIDE_FOR_VIEWS:
                    own.extend(photos.views(image, style.size))
                thumbnails[row] = photos.thumbnail(own[0])
                frames += own
                places += [(row, view) for view in range(len(own))]
            if not problems:
                embeddings[tuple(np.transpose(places))] = model.embed_prepared(np.stack(frames))
            show(min(start + _PHOTOS_AT_ONCE, count), "")
    _require_usable(problems)
    views = embeddings[:, 1:].astype(np.float16)
    return {"embeddings": embeddings[:, 0].copy(), "images": thumbnails, "views": views}


def images(model: Any, items: Any, with_views: Sequence[bool]) -> Columns:
    """Of all the images, or of none."""
    if model.backbone:
        return photographs(model, items, with_views)
    read = model.embed_readable(items, np.copy)
    _require_usable(list(read.problems.values()))
    if 2 * read.photographs.sum() > len(items):
        raise FewshotError(
            f"These are photographs, and {model.name} reads only drawings. Enrol them in a new "
            "gallery and name no model: it will choose one that can read them."
        )
    return {
        "embeddings": read.embeddings,
        "images": np.array(read.pictures, np.uint8).reshape(-1, *model.prepare([]).shape[1:]),
    }
