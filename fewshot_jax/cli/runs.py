"""What the commands that fill a run's folder share."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_type_hints

from fewshot_jax import recipes
from fewshot_jax._runtime import terminal
from fewshot_jax.cli import process, short_help
from fewshot_jax.cli.parsing import parse
from fewshot_jax.cli.process import Cluster
from fewshot_jax.errors import FewshotError
from fewshot_jax.recipes.settings import Recipe
from fewshot_jax.reporting import tables
from fewshot_jax.training.settings import RunOptions

# A class of flags with its named recipes. A command has those from scratch, then on a backbone.
Family = tuple[Any, Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Training:
    dataset: str
    """mnist, digits, omniglot[-small1|-small2], tfds:NAME, an .npz, or a folder of images."""
    kind: Literal["ink", "photo"] | None = None
    """What the images are; by default judged from a sample. It changes other defaults."""
    seeds: tuple[int, ...] = ()
    """Train once for each of these, into the folders seed-N of --out."""
    run: RunOptions
    cluster: Cluster


def show(results: Any, build: Callable[[Any], list[tables.Table]]) -> None:
    if results:
        for table in build(results):
            table.print()
        terminal.note(f"Results are in {results['folder']}")


def _flags_in(arguments: list[str]) -> set[str]:
    words = (word.partition("=")[0] for word in arguments if word.startswith("--"))
    return {word.removeprefix("--no-").lstrip("-").replace("-", "_") for word in words}


def _serves(backbone: Any, given: Any, flags: set[str]) -> bool:
    """Whether this recipe on a backbone can honour every flag of the recipe that was given."""
    tuning = {"steps", "learning_rate", "batch_size"}
    usable = backbone.flat().keys() - (set() if backbone.blocks else tuning)
    losses = get_args(get_type_hints(type(backbone))["loss"])
    return flags & given.flat().keys() <= usable and given.loss in losses


def _job(
    command: str, dataset: str, arguments: list[str], families: Sequence[Family]
) -> tuple[Any, Any]:
    """The flags and the data. Flags override the defaults that recipe and data set."""
    kinds = {name: (kind, recipe) for kind, named in families for name, recipe in named.items()}
    scratch, pretrained = (next(iter(named)) for _, named in families)
    early = argparse.ArgumentParser(f"fewshot {command}", add_help=False, allow_abbrev=False)
    early.add_argument("--recipe", choices=kinds)
    asked = early.parse_known_args(arguments)[0].recipe

    def parsed(name: str, recipe: Any = None) -> Any:
        kind, usual = kinds[name]
        rest = {"dataset": dataset, "run": RunOptions(), "cluster": Cluster()}
        default = kind(recipe=name, training=recipe or usual, **rest)
        if {"-h", "--help"} & set(arguments):
            short_help.show(command, default)
        given = ["--help" if word == "--help-all" else word for word in arguments]
        return parse(kind, command, given, default=default)

    flags = _flags_in(arguments)
    own, other = (kinds[name][1].flat().keys() for name in (scratch, pretrained))
    name = asked or (pretrained if flags & (other - own) else scratch)
    given = parsed(name)
    if given.seeds and ("seed" in flags or len(set(given.seeds)) < len(given.seeds)):
        raise FewshotError("--seeds takes different numbers, in place of --seed.")
    if given.cluster != Cluster():  # Hosts must agree on their devices, whatever their cores.
        process.split_the_cpu(given.training.batch_size, room_for=2)
    process.join(given.cluster)

    from fewshot_jax.data.sources import open_source
    from fewshot_jax.recipes.stages import initial_model
    from fewshot_jax.recipes.upgrade import began_from_scratch

    source = open_source(given.dataset, given.kind, "unlabelled" in kinds)
    if not asked and name == scratch and (source.unlabelled or "unlabelled" in flags):
        given = parsed(name := "unlabelled")
    free = (
        not asked
        and recipes.suits_a_backbone(source)
        and _serves(kinds[pretrained][1], given.training, flags)
    )
    if free and not began_from_scratch(command, given.run):
        given = parsed(name := pretrained)
    if name == pretrained and source.unlabelled:
        given = parsed(name, kinds[name][1].updated(loss="hscore"))
    if name in families[0][1]:
        init = initial_model(given.training.init) if given.training.init else None
        if (fitted := recipes.adapted(kinds[name][1], source, init)) != kinds[name][1]:
            given = parsed(name, fitted)
    if isinstance(given.training, Recipe) and given.cluster == Cluster():
        process.split_for(given.training)
    return given, source


def training(
    command: str,
    dataset: str,
    arguments: list[str],
    families: Sequence[Family],
    build: Callable[[Any], list[tables.Table]],
) -> None:
    """Run a training command once, or once for each of its --seeds."""
    given, source = _job(command, dataset, arguments, families)
    from fewshot_jax.recipes import jobs

    if not given.seeds:
        return show(jobs.run(given.training, source, given.run), build)
    folders = []
    for results in jobs.for_seeds(command, given.training, source, given.run, given.seeds):
        show(results, build)
        folders += [Path(results["folder"])] if results else []
    if folders:
        from fewshot_jax.reporting import comparison

        comparison.results(comparison.grouped(folders)).print()
        terminal.note(f"`fewshot compare {folders[0].parent}` also draws their curves.")
