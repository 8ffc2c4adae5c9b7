"""The commands that make, change, show and audit a gallery."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import Positional, arg

from fewshot_jax._runtime import terminal
from fewshot_jax.cli.console import parse, print_tables
from fewshot_jax.errors import FewshotError
from fewshot_jax.reporting.tables import Table

if TYPE_CHECKING:
    from fewshot_jax.embedding.model import Model
    from fewshot_jax.gallery.changes import Changes
    from fewshot_jax.gallery.gallery import Gallery


@dataclass(frozen=True)
class OnGallery:
    gallery: Annotated[Positional[Path], arg(metavar="GALLERY")]
    """The gallery file."""


def _describe(path: object, gallery: Any) -> str:
    counts = f"{len(gallery.classes):,} classes, {len(gallery.labels):,} examples"
    return f"{path}: {counts}; made with {gallery.model_name}"


@contextlib.contextmanager
def _updating(path: Path) -> "Iterator[Gallery]":
    """An existing gallery, which is saved and described afterwards."""
    from fewshot_jax.gallery.gallery import Gallery

    if not path.exists():
        raise FewshotError(f"There is no gallery file at {path}.")
    with Gallery.updating(path) as gallery:
        yield gallery
    terminal.note(_describe(path, gallery))


def open_for_answers(path: Path, encoder: Path | None, precision: str) -> "Gallery | Model":
    """With `encoder`, refuse a gallery that another made."""
    from fewshot_jax._runtime import storage
    from fewshot_jax.embedding.model_file import for_galleries, load_model
    from fewshot_jax.gallery.gallery import Gallery

    if not path.is_dir() and storage.metadata(path).get("kind") != "model":
        return Gallery.load(path, encoder, precision=precision)
    model = load_model(path)
    if not model.is_classifier:
        raise FewshotError(
            f"{path} is a one-shot encoder, and has no classes. Give it some first: "
            f"fewshot enroll FOLDER --model {path} --out GALLERY"
        )
    if encoder:
        raise FewshotError(f"--model is for galleries; {path} is a classifier.")
    return for_galleries(model, precision)


@dataclass(frozen=True)
class Enroll:
    """Start a gallery, or add classes and examples to one."""

    sources: Annotated[Positional[list[Path]], arg(metavar="FOLDER_OR_CSV")]
    """A subfolder a class, loose files named for their class, or a table of paths and labels."""
    out: Annotated[Path, arg(metavar="GALLERY")]
    """The gallery file."""
    model: Path | None = None
    """A model file, a run's folder, a hub id or `shipped`; by default chosen from the images."""
    label: Annotated[str | None, arg(metavar="NAME")] = None
    """Enrol any number of image files and folders as this one class."""
    sync: bool = False
    """Make the gallery match the source: also rename, move, replace and remove examples."""

    def __post_init__(self) -> None:
        if self.label is not None and self.sync:
            raise FewshotError("--sync matches a whole gallery to its source, so takes no --label.")
        if not self.sources or (self.label is None and len(self.sources) > 1):
            raise FewshotError("Name one folder or CSV, or the images of one class with --label.")


def _print_changes(changes: "Changes") -> None:
    lines = [f"renamed the class {old} to {new}" for old, new in changes.renamed.items()]
    lines += [f"moved {old} to {new}" for old, new in changes.moved.items()]
    for verb in ("changed", "added", "removed"):
        lines += [f"{verb} {name}" for name in getattr(changes, verb)]
    print("\n".join(map(terminal.printable, lines)) or "Nothing has changed.")


def run_enroll(arguments: list[str]) -> None:
    given = parse(Enroll, "enroll", arguments)
    from fewshot_jax.data.images.folders import image_files
    from fewshot_jax.gallery.gallery import Gallery

    with Gallery.updating(given.out, given.model) as gallery:
        if given.sync:
            changes = gallery.sync(*given.sources)
        elif given.label is None:
            gallery.add_folder(*given.sources)
        else:
            gallery.add(given.label, [file for each in given.sources for file in image_files(each)])
    if given.sync:
        _print_changes(changes)
    terminal.note(_describe(given.out, gallery))


@dataclass(frozen=True)
class List(OnGallery):
    """Show a gallery's classes."""

    examples: bool = False
    """Show each example's name instead."""


def run_list(arguments: list[str]) -> None:
    given = parse(List, "list", arguments)
    from fewshot_jax.gallery.gallery import Gallery

    gallery = Gallery.load(given.gallery)
    header, rows = ["class", "examples"], [list(map(str, row)) for row in gallery.classes.items()]
    if given.examples:
        header, rows = ["example"], [[name] for name in sorted(gallery.names)]
    print_tables([Table(_describe(given.gallery, gallery), header, rows)])


@dataclass(frozen=True)
class Remove(OnGallery):
    """Remove classes or single examples from a gallery."""

    names: Annotated[Positional[list[str]], arg(metavar="NAME...")]
    """Of classes or examples, as `fewshot list` shows them; or the files that they came from."""


def run_remove(arguments: list[str]) -> None:
    given = parse(Remove, "remove", arguments)
    if not given.names:
        raise FewshotError("Name at least one class or example to remove.")
    with _updating(given.gallery) as gallery:
        gallery.remove(*given.names)


@dataclass(frozen=True)
class Rename(OnGallery):
    """Give a class another name."""

    old: Annotated[Positional[str], arg(metavar="OLD")]
    """The class, as `fewshot list` shows it."""
    new: Annotated[Positional[str], arg(metavar="NEW")]
    """A name that no other class has."""


def run_rename(arguments: list[str]) -> None:
    given = parse(Rename, "rename", arguments)
    with _updating(given.gallery) as gallery:
        gallery.rename(given.old, given.new)


@dataclass(frozen=True)
class Audit(OnGallery):
    """Test each example against the others, and list what looks wrong."""

    sheet: Path | None = None
    """Also write an .html page, with the pictures."""
    rows: int = 20
    """The most rows in each printed table."""


def run_audit(arguments: list[str]) -> None:
    given = parse(Audit, "audit", arguments)
    from fewshot_jax.gallery.gallery import Gallery
    from fewshot_jax.reporting import audit as report
    from fewshot_jax.reporting import page

    if given.sheet:
        page.require_free(given.sheet, report.TITLE)
    gallery = Gallery.load(given.gallery)
    found = gallery.audit()
    print(report.summary(found), end="\n\n", flush=True)
    print_tables(report.tables(found, max(given.rows, 0)))
    if given.sheet:
        report.write(given.sheet, given.gallery.name, found, gallery.names)


@dataclass(frozen=True)
class Calibrate(OnGallery):
    """Show a gallery more images like its queries, to refine its confidence and `known`."""

    folder: Annotated[Positional[Path | None], arg(metavar="FOLDER")] = None
    """A subfolder a class: five or more, of two or more images. Or loose images of no class."""
    reset: bool = False
    """Forget all earlier calibration first."""


def run_calibrate(arguments: list[str]) -> None:
    given = parse(Calibrate, "calibrate", arguments)
    if not given.folder and not given.reset:
        raise FewshotError("Name a folder to calibrate on, or pass --reset.")
    with _updating(given.gallery) as gallery:
        if given.reset:
            gallery.calibrate(None)
        if given.folder:
            gallery.calibrate(given.folder)
