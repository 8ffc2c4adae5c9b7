"""`predict`: answers for any number of files, a chunk at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from fewshot_jax import storage, terminal
from fewshot_jax.calibration import DEFAULT_FALSE_ACCEPT_RATE
from fewshot_jax.data.images import image_files
from fewshot_jax.errors import FewshotError
from fewshot_jax.inference.gallery import Gallery
from fewshot_jax.model import Classifier, load_model
from fewshot_jax.prediction import Prediction, classify
from fewshot_jax.reporting import predictions
from fewshot_jax.reporting.page import Pictures, Tile, require_free, write_page
from fewshot_jax.settings import Answers

_CHUNK = 512
_SHEET_TITLE = "Predictions from"
_MAX_SHEET_IMAGES = 1000


def _open(path: Path, options: Answers) -> Gallery | Classifier:
    if not path.is_dir() and storage.metadata(path).get("kind") != "model":
        return Gallery.load(path, options.model)
    model = load_model(path)
    if not isinstance(model, Classifier):
        raise FewshotError(
            f"{path} is a one-shot encoder, and has no classes. Give it some first: "
            f"fewshot enroll FOLDER --model {path} --out GALLERY"
        )
    if options.model:
        raise FewshotError(f"--model is for galleries; {path} is a classifier.")
    return model


def _tiles(
    path: str, image: np.ndarray, answer: Prediction, known: Gallery | Classifier
) -> list[Tile]:
    verdict = f"{answer.label} ({answer.confidence:.0%})" + ("" if answer.known else ", unknown")
    tiles = [Tile(image, f"{Path(path).name}: {verdict}", "query")]
    if isinstance(known, Gallery) and known.images is not None:
        marks = ["right" if answer.known else "", *[""] * len(answer.runners_up)]
        for row, mark in zip(answer.nearest, marks, strict=True):
            tiles.append(Tile(known.images[row], known.names[row], mark))
    return tiles


def predict(source: Path, inputs: Sequence[Path], options: Answers) -> int:
    """Print an answer for each usable image, and name the others. Returns how many those were."""
    if options.sheet:
        require_free(options.sheet, _SHEET_TITLE)
    known = _open(source, options)
    if isinstance(known, Gallery):
        rate = options.false_accept_rate or DEFAULT_FALSE_ACCEPT_RATE
        if not known.model:
            raise FewshotError(f"{source} holds vectors, not images: predict with it in Python.")
        model, names = known.model, list(map(str, known.classes))
        answer = partial(known.match, false_accept_rate=rate, runners_up=options.runners_up)
    else:
        model, names = known, list(known.class_names)  # type: ignore[assignment]
        answer = partial(
            classify,
            known,
            runners_up=options.runners_up,
            false_accept_rate=options.false_accept_rate,
        )

    paths, failures = [], 0
    for given in inputs:
        if not (found := [str(path) for path in image_files(given)]):
            terminal.note(f"{given} holds no images.")
            failures += 1
        paths += found
    writers: dict[str, Callable[[], predictions.Writer]] = {
        "table": partial(predictions.table_writer, paths, names),
        "json": predictions.json_writer,
        "csv": predictions.csv_writer,
    }
    write, sheet = writers[options.format](), list[list[Tile]]()
    for start in range(0, len(paths), _CHUNK):
        chunk = paths[start : start + _CHUNK]
        embeddings, prepared, problems = model.embed_readable(chunk)
        failures += len(problems)
        for row, (path, result) in enumerate(zip(chunk, answer(embeddings), strict=True)):
            if row in problems:
                terminal.note(problems[row])
                continue
            write(path, result)
            if options.sheet and len(sheet) < _MAX_SHEET_IMAGES:
                sheet.append(_tiles(path, prepared[row], result, known))
    if options.sheet:
        note = f"{len(sheet):,} of {len(paths):,} images, as the model sees them."
        title = "Each image, then its nearest examples" if isinstance(known, Gallery) else "Answers"
        write_page(options.sheet, f"{_SHEET_TITLE} {source.name}", [note], [Pictures(title, sheet)])
    return failures
