"""Each command's arguments. The docstrings are the `--help` text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

from fewshot_jax.settings import Answers, Cluster, Evaluation, MCRRecipe, RunOptions, SiameseRecipe


@dataclass(frozen=True, kw_only=True)
class Training:
    dataset: str
    """mnist, digits, omniglot[-small1|-small2], tfds:NAME, an .npz, or a folder of classes."""
    kind: Literal["ink", "photo"] | None = None
    """What the images are; by default judged from a sample. It changes other defaults."""
    run: RunOptions
    cluster: Cluster


@dataclass(frozen=True, kw_only=True)
class TrainMCR(Training):
    """Train an H-score classifier and its log-loss baseline."""

    recipe: Literal["fast", "sprint", "best", "paper"]
    """Sets the default of every other flag."""
    training: MCRRecipe


@dataclass(frozen=True, kw_only=True)
class TrainSiamese(Training):
    """Train a one-shot encoder."""

    recipe: Literal["fast", "best", "koch"]
    """Sets the default of every other flag."""
    training: SiameseRecipe


@dataclass(frozen=True)
class Demo:
    """Train MCR on scikit-learn's digits, then run one-shot trials on them."""

    out: Path | None = None
    """A folder for the two runs; by default they go under runs/."""


@dataclass(frozen=True)
class EvalOneshot:
    """Measure a one-shot encoder."""

    sampling: Evaluation
    model: Path | None = None
    """A model file or a run's folder; by default the shipped encoder."""
    dataset: str = "omniglot"
    """omniglot, mnist, digits, tfds:NAME, a folder with a subfolder a class, or an .npz."""
    out: Path | None = None
    """The run's folder; by default a new one under runs/."""
    report: bool = True
    """Write report.html."""


@dataclass(frozen=True)
class Enroll:
    """Start a gallery, or add classes and examples to one."""

    folder: Annotated[Positional[Path], arg(metavar="FOLDER")]
    """A subfolder a class, or loose files named for their class."""
    out: Annotated[Path, arg(metavar="GALLERY")]
    """The gallery file."""
    model: Path | None = None
    """A model file or a run's folder; by default the gallery's own, or the shipped encoder."""


@dataclass(frozen=True)
class Predict:
    """Name images, and say whether each is of a known class."""

    source: Annotated[Positional[Path], arg(metavar="GALLERY_OR_MODEL")]
    """A gallery, or a classifier from train-mcr."""
    images: Annotated[Positional[list[Path]], arg(metavar="IMAGE_OR_FOLDER...")]
    """Folders are searched to any depth."""
    answers: Answers


@dataclass(frozen=True)
class OnGallery:
    gallery: Annotated[Positional[Path], arg(metavar="GALLERY")]
    """The gallery file."""


@dataclass(frozen=True)
class List(OnGallery):
    """Show a gallery's classes."""

    examples: bool = False
    """Show each example's name instead."""


@dataclass(frozen=True)
class Remove(OnGallery):
    """Remove classes or single examples from a gallery."""

    names: Annotated[Positional[list[str]], arg(metavar="NAME...")]
    """Of classes or examples, as `fewshot list` and `fewshot audit` show them."""


@dataclass(frozen=True)
class Audit(OnGallery):
    """Test each example against the others, and list what looks wrong."""

    sheet: Path | None = None
    """Also write an .html page, with the pictures."""
    rows: int = 20
    """The most rows in each printed table."""


@dataclass(frozen=True)
class Calibrate(OnGallery):
    """Show a gallery more labelled images, to refine its confidence and `known` threshold."""

    folder: Annotated[Positional[Path | None], arg(metavar="FOLDER")] = None
    """A subfolder a class: at least five, of two or more images. They need not be enrolled."""
    reset: bool = False
    """Forget all earlier calibration first."""


@dataclass(frozen=True)
class Export:
    """Write an encoder as a jax.export file, which runs without this package."""

    out: Path
    """The file to write."""
    model: Path | None = None
    """A model file or a run's folder; by default the shipped encoder."""
