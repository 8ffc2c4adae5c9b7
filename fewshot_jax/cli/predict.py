"""`predict`: answers for any number of files, a chunk at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from tyro.conf import Positional, arg

from fewshot_jax._runtime import terminal
from fewshot_jax._runtime.settings import Settings, bounded
from fewshot_jax.cli import galleries
from fewshot_jax.cli.console import parse
from fewshot_jax.errors import FewshotError

_CHUNK = 512
_SHEET_TITLE = "Predictions from"
_MAX_SHEET_IMAGES = 1000


@dataclass(frozen=True)
class Answers(Settings):
    """What `predict` says of each image."""

    format: Literal["table", "json", "csv"] = "table"
    """json is one object a line."""
    false_accept_rate: float | None = bounded(None, 1e-6, 0.99)
    """How often an image of no class may be called known; 0.05 by default."""
    runners_up: int = bounded(2, 0)
    """How many other classes to list."""
    sheet: Path | None = None
    """Also write an .html contact sheet of each image beside its nearest examples."""
    model: Path | None = None
    """Refuse a gallery that this model did not make."""
    precision: Literal["fastest", "float32", "bfloat16", "int8"] = "fastest"
    """Of a pretrained backbone's products. The fastest depends on the hardware and on JAX."""


@dataclass(frozen=True)
class Predict:
    """Name images, and say whether each is of a known class."""

    source: Annotated[Positional[Path], arg(metavar="GALLERY_OR_MODEL")]
    """A gallery, or a classifier from train-mcr."""
    images: Annotated[Positional[list[Path]], arg(metavar="IMAGE_OR_FOLDER...")]
    """Folders are searched to any depth."""
    answers: Answers


def _predict(source: Path, inputs: Sequence[Path], options: Answers) -> int:
    """Print an answer for each usable image, and name the others. Returns how many those were."""
    from fewshot_jax.data.images import photos
    from fewshot_jax.data.images.folders import image_files
    from fewshot_jax.embedding.answers import without_photographs
    from fewshot_jax.gallery.gallery import Gallery
    from fewshot_jax.reporting import answers
    from fewshot_jax.reporting.page import Pictures, Tile, require_free, write_page

    if options.sheet:
        require_free(options.sheet, _SHEET_TITLE)
    known = galleries.open_for_answers(source, options.model, options.precision)
    if isinstance(known, Gallery):
        if known.model is None:
            raise FewshotError(f"{source} holds vectors, not images: predict with it in Python.")
        model, names = known.model, list(map(str, known.classes))
        examples: Any = known.images, known.names
    else:
        model, names, examples = known, list(known.class_names), (None, ())

    paths, failures = [], 0
    for given in inputs:
        if not (found := [str(path) for path in image_files(given)]):
            terminal.note(f"{given} holds no images.")
            failures += 1
        paths += found
    form = {"json": answers.JSON, "csv": answers.CSV}.get(options.format)
    form = form or answers.table(paths, names)
    if form.header:
        print(form.header)
    sheet: list[list[Tile]] = []
    keep = photos.small if options.sheet else None
    for start in range(0, len(paths), _CHUNK):
        chunk = paths[start : start + _CHUNK]
        embeddings, pictures, problems, photographs, _ = model.embed_readable(chunk, keep)
        failures += len(problems)
        matches = known.match(embeddings, options.false_accept_rate, options.runners_up)
        results = without_photographs(matches, photographs)
        for row, (path, result) in enumerate(zip(chunk, results, strict=True)):
            if row in problems:
                terminal.note(problems[row])
                continue
            print(form.line(path, result))
            if result.reason:
                terminal.note(f"{path} is not known: {result.reason}.")
            if options.sheet and len(sheet) < _MAX_SHEET_IMAGES:
                sheet.append(answers.tiles(path, pictures[row], result, *examples))
    if options.sheet:
        note = f"{len(sheet):,} of {len(paths):,} images, as the model sees them."
        title = "Each image, then its nearest examples" if isinstance(known, Gallery) else "Answers"
        write_page(options.sheet, f"{_SHEET_TITLE} {source.name}", [note], [Pictures(title, sheet)])
    return failures


def run_predict(arguments: list[str]) -> int:
    given = parse(Predict, "predict", arguments)
    if not given.images:
        raise FewshotError("Name at least one image or folder after the gallery or model.")
    return 1 if _predict(given.source, given.images, given.answers) else 0
