"""The commands that sort a pile of images: suggest and sort."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import Positional, arg

from fewshot_jax._runtime import terminal
from fewshot_jax._runtime.settings import Settings, bounded
from fewshot_jax.cli.console import parse, print_tables


@dataclass(frozen=True, kw_only=True)
class OnPile(Settings):
    pile: Annotated[Positional[Path], arg(metavar="PILE")]
    """A folder of images, searched to any depth. It is never changed."""
    model: Path | None = None
    """A model file, a run's folder, a hub id or `shipped`; by default chosen from the images."""


def _open(given: OnPile, examples: Path | None, *folders: Path) -> Any:
    from fewshot_jax.gallery import filing
    from fewshot_jax.gallery.pile import Pile

    pile = Pile(filing.pile_files(given.pile, *folders), examples, model=given.model)
    for problem in pile.problems.values():
        terminal.note(problem)
    return pile


def _digests(pile: Any) -> dict[int, bytes]:
    return {row: pile.digests[row] for row in range(len(pile)) if row not in pile.problems}


@dataclass(frozen=True, kw_only=True)
class Suggest(OnPile):
    """Copy the images that are most worth naming, for you to drag into a folder a class."""

    out: Annotated[Path, arg(metavar="FOLDER")]
    """Where the copies go. What you have named there is taken into account."""
    count: int = bounded(30, 1)
    """How many more images to ask for."""


def run_suggest(arguments: list[str]) -> int:
    given = parse(Suggest, "suggest", arguments)
    from fewshot_jax.embedding.cache import file_digest
    from fewshot_jax.gallery import filing

    examples = given.out if filing.has_examples(given.out) else None
    pile = _open(given, examples, given.out)
    waiting = set(map(file_digest, filing.unnamed(given.out)))
    asked = [row for row, digest in _digests(pile).items() if digest in waiting]
    rows = pile.suggest(given.count, asked=asked)
    filing.offer([pile.files[row] for row in rows], given.out)
    rest = " No others are left." * (len(rows) < given.count)
    terminal.note(
        f"Copied {len(rows):,} of {len(pile):,} images to {given.out}.{rest} Drag each into a "
        "subfolder named for its class, or into `unknown` if it has none. Then: "
        f"fewshot sort {given.pile} --examples {given.out} --out sorted"
    )
    return 1 if pile.problems else 0


@dataclass(frozen=True, kw_only=True)
class Sort(OnPile):
    """Copy a pile's images into a folder a class, and write a table and a page of them."""

    examples: Annotated[Path, arg(metavar="FOLDER_OR_CSV")]
    """A subfolder a class, or a CSV of paths and labels."""
    out: Annotated[Path, arg(metavar="FOLDER")]
    """Where the copies go. Those that you move between its folders stay, and count as examples."""


def run_sort(arguments: list[str]) -> int:
    given = parse(Sort, "sort", arguments)
    from fewshot_jax.gallery import contents, filing
    from fewshot_jax.gallery.pile import UNKNOWN
    from fewshot_jax.reporting import pile as report

    pile = _open(given, given.examples, given.out, *[given.examples] * given.examples.is_dir())
    rows = _digests(pile)
    with contents.lock(given.out / "sorting"):
        folder = filing.SortedFolder(given.out, pile.classes)
        moved = folder.corrections(rows)
        answers = pile.label(moved, moved.values()).predict()
        labels = {row: answers[row].label if answers[row].known else UNKNOWN for row in rows}
        copies = folder.fill((pile.files[row], rows[row], labels[row]) for row in rows)
        groups: dict[Any, list[report.Sorted]] = {label: [] for label in folder.folders}
        for row, copy in zip(rows, copies, strict=True):
            place = copy.relative_to(given.out)
            image = report.Sorted(pile.files[row], place, answers[row], pile.pictures[row])
            groups[labels[row]].append(image)
        for images in groups.values():
            images.sort(key=report.doubt, reverse=True)
        unusable = {pile.files[row]: answers[row] for row in pile.problems}
        title = f"{given.pile.resolve().name}, sorted"
        table = folder.write(filing.TABLE, report.table(groups, unusable))
        page = folder.write(filing.PAGE, report.page(title, groups, unusable))
    print_tables([report.summary(f"{given.out}: {len(rows):,} images", groups)])
    if moved:
        terminal.note(f"{len(moved):,} images that you placed in {given.out} count as examples.")
    tops = {copy.relative_to(given.out).parts[0] for copy in copies}
    if own := sorted(tops - set(folder.folders.values())):
        terminal.note(
            f"Left as they are, for being no class of {given.examples}: {', '.join(own)}."
        )
    terminal.note(f"Check the doubtful in {page}. Every answer is in {table}.")
    return 1 if pile.problems else 0
