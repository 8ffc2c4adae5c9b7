"""`fewshot train-mcr` and `fewshot train-siamese`"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass, make_dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, TypedDict, Union

from tyro.conf import arg

from fewshot_jax import recipes
from fewshot_jax._runtime import terminal
from fewshot_jax._runtime.settings import Settings, flag
from fewshot_jax.cli import process
from fewshot_jax.cli.console import parse, print_tables
from fewshot_jax.cli.process import Cluster
from fewshot_jax.errors import FewshotError
from fewshot_jax.recipes.settings import BackboneRecipe, Recipe
from fewshot_jax.reporting import tables
from fewshot_jax.training.settings import RunOptions

# For each command: its default data set, its summary, and the tables of its results.
_COMMANDS = {
    "train-mcr": (
        "mnist",
        "Train an H-score classifier and its log-loss baseline.",
        tables.classifier_tables,
    ),
    "train-siamese": ("omniglot", "Train a one-shot encoder.", tables.oneshot_tables),
}
_ON_A_BACKBONE = (
    "Train on a pretrained backbone. `--recipe fast --help-all` shows training from scratch."
)
_RECIPE_HELP = "Sets the default of every other flag. The data may choose another."
# What `--help` shows: the flags that most runs need.
_COMMON = {
    "dataset": ("DATA", "a folder, a .csv, an .npz, tfds:NAME, mnist, digits or omniglot"),
    "recipe": ("NAME", "sets every other default: {}. The data may choose another"),
    "out": ("FOLDER", "the run's folder; by default a new one under runs/"),
    "resume": ("", "go on with the run in --out, or with the latest"),
    "epochs": ("N", "passes over the training images"),
    "steps": ("N", "training steps"),
    "batch_size": ("N", "images a step"),
    "learning_rate": ("RATE", "the peak rate"),
    "loss": ("NAME", "what to train on; --help-all lists them"),
    "size": ("PIXELS", "the side of the network's input"),
    "init": ("MODEL", "a saved model to fine-tune, or 'shipped'"),
    "seed": ("N", "of the weights, batches and augmentation"),
    "seeds": ("N [N ...]", "train once for each, and print the mean"),
}


@dataclass(frozen=True)
class Job(Settings):
    """The flags that belong to no recipe."""

    dataset: str
    """mnist, digits, omniglot[-small1|-small2], tfds:NAME, an .npz, or a folder of images."""
    kind: Literal["ink", "photo"] | None = None
    """What the images are; by default judged from a sample. It changes other defaults."""
    seeds: tuple[int, ...] = ()
    """Train once for each of these, into the folders seed-N of --out."""
    run: RunOptions = field(default_factory=RunOptions)
    cluster: Cluster = field(default_factory=Cluster)


def _flags_of(settings: Any) -> Iterator[Any]:
    for each in fields(settings):
        yield from _flags_of(each.type) if is_dataclass(each.type) else [each]


def _given_flags(command: str, arguments: list[str]) -> dict[str, Any]:
    """The flags that were given, of those that any of the command's recipes takes.

    The parser has no defaults, because they depend on the data, which a flag names.
    """
    named = recipes.BY_COMMAND[command]
    types: dict[str, list[Any]] = defaultdict(list, recipe=[Literal[*named]])
    for settings in (Job, *dict.fromkeys(map(type, named.values()))):
        for each in _flags_of(settings):
            types[each.name].append(each.type)
    types |= {"help": [Annotated[bool, arg(aliases=["-h"])]], "help_all": [bool]}
    flags = {name: Union[*each] for name, each in types.items()}
    optional = TypedDict("optional", flags, total=False)  # type: ignore[misc]
    return dict(parse(optional, command, arguments, add_help=False))


def _show_help(command: str, name: str, every_flag: bool) -> NoReturn:
    """Print the flags of this recipe with its defaults, and exit."""
    named = recipes.BY_COMMAND[command]
    recipe, (dataset, summary, _) = named[name], _COMMANDS[command]
    summary = _ON_A_BACKBONE if isinstance(recipe, BackboneRecipe) else summary
    if every_flag:
        choice = Annotated[Literal[*named], arg(help=_RECIPE_HELP)]  # type: ignore[valid-type]
        own = [("recipe", choice, name), ("training", type(recipe), field(default=recipe))]
        flags = make_dataclass("Flags", own, bases=(Job,), frozen=True)
        parse(flags, command, ["--help"], default=flags(dataset), description=summary)
    defaults = Job(dataset).flat() | recipe.flat() | {"recipe": name}
    parser = argparse.ArgumentParser(
        f"fewshot {command}", "%(prog)s [FLAGS]", summary, add_help=False
    )
    for each, (metavar, text) in _COMMON.items():
        if each in defaults:
            text = text.format(", ".join(named))
            if defaults[each] or each == "seed":
                text += f" (default: {defaults[each]})"
            form: Any = {"metavar": metavar} if metavar else {"action": "store_true"}
            parser.add_argument(flag(each), help=text, **form)
    parser.add_argument("--help-all", action="store_true", help="show every flag of the recipe")
    parser.print_help()
    parser.exit()


def _train(command: str, arguments: list[str]) -> None:
    given, (dataset, _, tables_of) = _given_flags(command, arguments), _COMMANDS[command]
    asked = given.pop("recipe", None)
    if "help" in given or "help_all" in given:
        _show_help(command, asked or recipes.default_name(command, given), "help" not in given)
    own = {each.name: given.pop(each.name) for each in _flags_of(Job) if each.name in given}
    flags = Job(dataset).updated(**own)
    if flags.seeds and ("seed" in given or len(set(flags.seeds)) < len(flags.seeds)):
        raise FewshotError("--seeds takes different numbers, in place of --seed.")
    process.join(flags.cluster)

    from fewshot_jax.data.sources import open_source
    from fewshot_jax.recipes import job, starting
    from fewshot_jax.reporting import comparison

    source = open_source(flags.dataset, flags.kind, may_lack_labels=command == "train-siamese")
    init = starting.initial_model(given["init"]) if given.get("init") else None
    earlier_defaults = starting.earlier_defaults(command, flags.run)
    recipe = recipes.resolve(command, asked, given, source, init, earlier_defaults)
    if isinstance(recipe, Recipe) and flags.cluster == Cluster():
        process.split_for(recipe)

    if flags.seeds:
        finished: Any = job.for_seeds(recipe, source, flags.run, flags.seeds)
    else:
        finished = [job.run(recipe, source, flags.run)]
    folders = []
    for results in filter(None, finished):  # Only the first host has results.
        print_tables(tables_of(results))
        terminal.note(f"Results are in {results['folder']}")
        folders.append(Path(results["folder"]))
    if flags.seeds and folders:
        print_tables([comparison.results(comparison.grouped(folders))])
        terminal.note(f"`fewshot compare {folders[0].parent}` also draws their curves.")


run_train_mcr = partial(_train, "train-mcr")
run_train_siamese = partial(_train, "train-siamese")
