"""`fewshot export`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import Positional, arg

from fewshot_jax._runtime import terminal
from fewshot_jax._runtime.settings import Settings, bounded
from fewshot_jax.cli import galleries
from fewshot_jax.cli.console import parse
from fewshot_jax.errors import FewshotError


@dataclass(frozen=True)
class Export(Settings):
    """Write a gallery, a classifier or an encoder as one file, which runs without this package."""

    out: Path
    """The file to write: NAME.onnx for ONNX Runtime, or NAME.jax for JAX."""
    source: Annotated[Positional[Path | None], arg(metavar="[GALLERY_OR_MODEL]")] = None
    """A gallery or a classifier, whose answers the file gives."""
    false_accept_rate: float | None = bounded(None, 1e-6, 0.99)
    """How often an image of no class may be called known; 0.05 by default."""
    model: Path | None = None
    """Or a model or run, whose embeddings the file gives; by default the shipped encoder."""


def run_export(arguments: list[str]) -> None:
    given = parse(Export, "export", arguments)
    if given.out.exists():
        raise FewshotError(f"{given.out} exists already. Choose another --out.")
    from fewshot_jax._runtime import storage
    from fewshot_jax.embedding.model_file import load_model

    if given.model and not given.source and storage.metadata(given.model).get("kind") == "gallery":
        raise FewshotError(f"{given.model} is a gallery: name it without --model.")
    model: Any
    if given.source:
        known = galleries.open_for_answers(given.source, given.model, "float32")
        known.export_answers(given.out, false_accept_rate=given.false_accept_rate)
        model, gives = getattr(known, "model", known), "scores, label, confidence, known and names"
    elif given.false_accept_rate:
        raise FewshotError("--false-accept-rate needs a gallery or a classifier, before the flags.")
    else:
        model, gives = load_model(given.model), "embeddings"
        model.export(given.out)
    terminal.note(f"Wrote {given.out}, which gives {gives}.")
    if model and getattr(model.inputs, "framing", "") in ("whole", "pixels"):
        side = model.inputs.size
        terminal.note(f"It takes images of any size, and is fastest if given {side} × {side}.")
