"""Embedding image files: from the cache where it can, and going on past unusable ones."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fewshot_jax._runtime import terminal
from fewshot_jax.embedding import cache
from fewshot_jax.embedding.inputs import ImageReader

_AT_ONCE = 1024  # A kill loses the work on at most so many.
_MIN_FOR_PROGRESS = 64


class Embedded(NamedTuple):
    embeddings: np.ndarray
    pictures: list[np.ndarray]  # what was kept of each image's prepared pixels
    problems: dict[int, str]  # the cause for each unusable image, whose rows mean nothing
    photographs: np.ndarray  # which images are photographs, shown to a model of ink
    digests: Sequence[bytes | None] = ()  # of the files' contents, where all inputs are paths


def _is_usable(model: Any, file: Any) -> bool:
    reader = ImageReader([file], model.inputs, lenient=True)
    reader[:]
    return not reader.problems


def _fill(
    model: Any, entries: cache.Entries, keep: Any, show_left: Callable[[int], None]
) -> dict[int, str]:
    """Make and store what the entries lack. Returns the cause for each unusable file."""
    problems: dict[int, str] = {}
    hits = [each["embedding"] for each in entries.arrays if "embedding" in each]
    for wanted in ("embedding", keep.__name__) if keep else ("embedding",):
        if not (todo := entries.lacking(wanted)):
            continue
        files = [entries.files[row] for row in todo]
        reader = ImageReader(files, model.inputs, True, keep, show_left)
        made: dict[str, Any] = {keep.__name__: reader.pictures} if keep else {}
        if wanted == "embedding" and (not hits or any(map(partial(_is_usable, model), files))):
            made["embedding"] = model.embed_prepared(reader)
        else:  # The network need not start for pictures, or for files that are still unusable.
            for start in range(len(files)):
                reader[start : start + 1]
            if wanted == "embedding":
                made["embedding"] = [hits[0]] * len(files)
        entries.add(todo, made | {"is photograph": reader.photographs}, reader.problems)
        problems |= {todo[place]: cause for place, cause in reader.problems.items()}
    return problems


def embed(model: Any, files: Any, keep: Any, progress: bool) -> Embedded:
    """In the cache, pictures go by the name of the function `keep`."""
    found: list[dict[str, np.ndarray]] = []
    digests, problems = [], dict[int, str]()
    shown = None if progress and len(files) > _MIN_FOR_PROGRESS else False
    with terminal.progress("embedding", len(files), shown=shown) as show:

        def show_left(count: int) -> None:
            show(len(found) - count, "")

        for start in range(0, len(files), _AT_ONCE):
            entries = cache.Entries(model.cache_key, files[start : start + _AT_ONCE])
            digests += entries.digests
            found += entries.arrays
            causes = _fill(model, entries, keep, show_left)
            problems |= {start + row: causes[row] for row in sorted(causes)}
    embeddings = np.array([each["embedding"] for each in found])
    photographs = np.array([each["is photograph"] for each in found])
    pictures = [each[keep.__name__] for each in found] if keep else []
    return Embedded(embeddings, pictures, problems, photographs, digests)
